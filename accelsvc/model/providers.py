"""What Placement should show for a deployable, given what is stored and what it shows now."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from accelsvc.model import names
from accelsvc.model.inventory import Device
from accelsvc.model.records import Deployable, Hold, HoldState, Inventory, Provider, StoredDevice
from accelsvc.model.room import room

# After the root's name: libvirt's name for an mdev parent, such as pci_0000_3b_00_0 or mtty_mtty.
_NOVA_MDEV_PARENT = re.compile(r"pci(_[0-9a-f]+){4}|css_.+|ap_matrix|(?P<virtual>[a-z0-9]+)_(?P=virtual)")


def name(root: str, device: StoredDevice, deployable: Deployable) -> str:
    if deployable.adopted:
        return deployable.name
    mark = deployable.rp_uuid[:8]
    # The card that took its slot takes its name too.
    full = names.provider_name(
        root, device.facts.address, deployable.offer.key, f"replaced_{mark}" if device.replaced else ""
    )
    return full if len(full) <= names.MAX_PROVIDER_NAME else full[: names.MAX_PROVIDER_NAME - len(mark)] + mark


def guests(device: StoredDevice, deployable: Deployable) -> list[Hold]:
    return [hold for hold in device.bound if hold.rp_uuid == deployable.rp_uuid]


def in_use(device: StoredDevice, deployable: Deployable, actual: Provider) -> bool:
    return bool(actual.allocations or guests(device, deployable))


def own_traits(device: StoredDevice, deployable: Deployable, actual: Provider) -> frozenset[str]:
    offer = deployable.offer
    traits = {names.OWNER_TRAIT, *offer.traits, *(device.facts.offer(offer.key) or offer).extra_traits}
    if in_use(device, deployable, actual):
        traits |= {trait for trait in deployable.published_traits if trait.startswith(names.DRIVER_TRAIT_PREFIXES)}
    return deployable.adopted_traits | deployable.operator_traits | traits


def traits(device: StoredDevice, deployable: Deployable, actual: Provider) -> frozenset[str]:
    """Ours, and those that an operator set in Placement itself."""
    others = actual.traits - deployable.published_traits
    return own_traits(device, deployable, actual) | {
        trait for trait in others if not trait.startswith(names.DRIVER_TRAIT_PREFIXES)
    }


def inventories(
    device: StoredDevice, deployable: Deployable, actual: Provider, cleaned: Collection[str] = ()
) -> dict[str, Inventory]:
    """Whatever is neither free nor covered by an allocation is reserved."""
    offer, space = deployable.offer, room(device, deployable, cleaned)
    bound = guests(device, deployable)
    used_up = deployable.total == 1 and any(hold.one_time for hold in bound)
    shut = not space.fitting or used_up

    def stock(resource_class: str, total: int, free: int, costs: Iterable[int]) -> Inventory:
        needed: defaultdict[str, int] = defaultdict(int)
        for hold, cost in zip(bound, costs, strict=True):
            needed[hold.instance_uuid] += cost
        covered = sum(min(cost, _allocated(actual, instance, resource_class)) for instance, cost in needed.items())
        return Inventory(total, total if shut else min(total, max(0, total - free - covered)), max_unit=total)

    places = stock(offer.resource_class, deployable.total, space.open, (1 for _ in bound))
    wanted = {offer.resource_class: places}
    if offer.pool:
        sizes = [size.memory_mb for size, _ in space.fitting] or [size.memory_mb for size in offer.sizes]
        memory = stock(names.MEMORY, offer.pool.memory_mb, space.memory_mb, (hold.memory_mb for hold in bound))
        wanted = {
            offer.resource_class: replace(places, max_unit=1),
            names.MEMORY: replace(memory, min_unit=min(sizes), max_unit=max(sizes)),
        }
        if offer.pool.millicores:
            costs = (hold.millicores for hold in bound)
            wanted[names.MILLICORES] = stock(names.MILLICORES, offer.pool.millicores, space.millicores, costs)
    elif (before := actual.inventories.get(offer.resource_class)) and in_use(device, deployable, actual):
        # Nova writes a server's whole allocation again when it moves or changes, and max_unit is checked then.
        wanted[offer.resource_class] = replace(places, max_unit=max(places.max_unit, before.max_unit))

    allocated = {name for allocation in actual.allocations.values() for name in allocation.resources}
    kept = {name: replace(old, reserved=old.total) for name, old in actual.inventories.items() if name in allocated}
    return kept | wanted


def may_change_type(device: StoredDevice, deployable: Deployable, actual: Provider) -> bool:
    """Nothing uses the old type, and nothing can start to."""
    # A guest that was handed over from another provider never had this one's type.
    its = (
        hold for hold in device.holds if (hold.offer_key, hold.rp_uuid) == (deployable.offer.key, deployable.rp_uuid)
    )
    return (
        actual.fully_reserved
        and not in_use(device, deployable, actual)
        and all(hold.state is HoldState.SPENT for hold in its)
    )


def unallocated(holds: Iterable[Hold], providers: Mapping[str, Provider]) -> set[str]:
    """The bound holds whose instance has no allocation on their provider."""
    return {
        hold.uuid
        for hold in holds
        if hold.state is HoldState.BOUND
        and hold.instance_uuid not in providers.get(hold.rp_uuid, Provider()).allocations
    }


def is_novas_mdev_parent(root: str, provider_name: str) -> bool:
    return provider_name.startswith(f"{root}_") and bool(_NOVA_MDEV_PARENT.fullmatch(provider_name[len(root) + 1 :]))


def rivalry(root: str, device: Device, others: Mapping[str, Collection[str]]) -> str | None:
    """Why Nova's own providers rule out this device. `others` gives the mdev classes of each, by name."""
    spellings: set[str] = set()
    for key in (device.address, *(place.key for place in device.places)) if others else ():
        spellings.update(f"{root}_{form}".lower() for form in (key, "pci_" + re.sub("[:.]", "_", key), f"{key}_{key}"))
    for other, classes in others.items():
        if other.lower() in spellings:
            return f"also published as provider {other}: take it out of nova.conf or out of devices.yaml"
        for offer in device.offers:
            if offer.resource_class in classes:
                return (
                    f"Nova's own mdevs use {offer.resource_class} on this host (provider {other}): "
                    "set another resource_class in devices.yaml"
                )
    return None


def _allocated(actual: Provider, instance: str, resource_class: str) -> int:
    allocation = actual.allocations.get(instance)
    return allocation.resources.get(resource_class, 0) if allocation else 0
