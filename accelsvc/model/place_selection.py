"""Which place of a device an ARQ gets."""

from dataclasses import dataclass

from accelsvc.model import names
from accelsvc.model.binding import BindingState, free_slot
from accelsvc.model.devices import Deployable, DeviceState
from accelsvc.model.errors import NoPlace, StillCleaning
from accelsvc.model.free_capacity import WHOLE, free_capacity
from accelsvc.model.inventory import Place, Size
from accelsvc.model.profiles import Group


@dataclass(frozen=True, slots=True)
class Selection:
    place: Place
    slot: int
    size: Size


def select_place(device: DeviceState, deployable: Deployable, group: Group) -> Selection:
    """The best free place for one ARQ of this profile group.

    Raises `StillCleaning` if a pending clean-up would free one, and otherwise `NoPlace` with the cause.
    """
    size, free = _size_for(deployable, group), free_capacity(device, deployable)
    if free.has_room_for(size):
        place = free.places[0]
        return Selection(place, free_slot(place.key, device.bindings), size)
    cleaning = {b.uuid for b in device.bindings if b.state is BindingState.CLEANING and not b.one_time}
    if cleaning and free_capacity(device, deployable, cleaning).has_room_for(size):
        raise StillCleaning(f"{deployable.name} has no clean place: its host has not yet cleaned a released one")
    if free.only_memory_mb not in (None, size.memory_mb):
        cause = f"its card serves only {free.only_memory_mb} MB vGPUs until it is empty, not {size.memory_mb} MB"
    else:
        cause = free.reason or ("its pool has too little left" if deployable.offer.pool else "all are bound")
    raise NoPlace(f"{deployable.name} has no free place: {cause}")


def _size_for(deployable: Deployable, group: Group) -> Size:
    """A pool hands out the type whose cost is exactly what the group asks for."""
    offer = deployable.offer
    if not offer.pool:
        return offer.sizes[0] if offer.sizes else WHOLE
    memory_mb, millicores = (int(group.get(f"resources:{name}", 0)) for name in (names.MEMORY, names.MILLICORES))
    for size in offer.sizes:
        if size.memory_mb == memory_mb and size.millicores == millicores:
            return size
    compute = f" and {millicores} millicores" if millicores else ""
    raise NoPlace(f"{deployable.name} has no type of {memory_mb} MB{compute}")
