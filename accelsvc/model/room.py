"""How much of a deployable is free, and why the rest is not. Binds, Placement and the API all ask here."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count

from accelsvc.model import names
from accelsvc.model.errors import NoPlace, StillCleaning
from accelsvc.model.inventory import MAX_PLACES, BlockedCode, Occupant, Offer, Place, Size
from accelsvc.model.records import Deployable, Hold, HoldState, StoredDevice

WHOLE = Size("")
WAITING = {
    HoldState.CLEANING: "being cleaned by the host",
    HoldState.SPENT: "used once and waiting for an operator to clear it",
}


@dataclass(frozen=True, slots=True)
class Room:
    total: int
    bound: int
    open: int = 0  # places that nothing withholds; in a pool, memory may run out first
    reason: str | None = None  # why any are withheld
    places: tuple[Place, ...] = ()
    fitting: tuple[tuple[Size, int], ...] = ()  # how many more of each size
    memory_mb: int = 0
    millicores: int = 0
    only_memory_mb: int | None = None  # the size that the first guest fixed

    @property
    def free(self) -> int:
        return max((number for _, number in self.fitting), default=0)

    def fits(self, size: Size) -> bool:
        return any(number and other.type_id == size.type_id for other, number in self.fitting)

    @property
    def withheld(self) -> int:
        return max(0, self.total - self.bound - self.open)


@dataclass(frozen=True, slots=True)
class Seat:
    place: Place
    slot: int
    size: Size


def room(device: StoredDevice, deployable: Deployable, cleaned: Collection[str] = ()) -> Room:
    """`cleaned` names holds to treat as gone, together with their mdevs."""
    facts, key = device.facts, deployable.offer.key
    holds = [hold for hold in device.holds if hold.uuid not in cleaned]
    # A one-time mark outlives the offer that it was made under.
    mine = [h for h in holds if h.offer_key == key or (h.state is HoldState.SPENT and not facts.offer(h.offer_key))]
    bound = sum(hold.state is HoldState.BOUND for hold in mine)
    offer = facts.offer(key)
    closed = _closed(device, deployable, holds)
    if closed or offer is None:
        return Room(deployable.total, bound, reason=closed)

    ours = {hold.uuid for hold in device.holds}
    occupants = [occupant for occupant in facts.occupants if occupant.uuid not in cleaned]
    foreign = [occupant for occupant in occupants if occupant.uuid not in ours and occupant.offer == key]
    taken = {hold.place for hold in holds} | {occupant.place for occupant in occupants}
    closing = {(hold.place, BlockedCode.OPEN) for hold in device.holds if hold.uuid in cleaned}
    usable = (p for p in facts.places if p.serves(key) and (not p.blocked or (p.key, p.blocked_code) in closing))
    places = tuple(p for p in usable if p.shared or p.key not in taken)
    seats = MAX_PLACES if any(place.shared for place in places) else len(places)
    open_ = max(0, min(seats, offer.total - len(mine), offer.capacity - len(mine) - len(foreign)))
    sizes = offer.sizes or (WHOLE,)
    result = Room(deployable.total, bound, open_, None, places, ((sizes[0], open_),))
    if offer.pool:
        result = _in_pool(result, offer, [*mine, *foreign])
    if result.withheld and not result.reason:
        result = replace(result, reason=_why_withheld(device, mine, foreign))
    return result


def seat(device: StoredDevice, deployable: Deployable, group: dict[str, str]) -> Seat:
    """Where one ARQ of this profile group goes."""
    size = _size_for(deployable, group)
    now = room(device, deployable)
    if now.fits(size):
        place = now.places[0]
        used = {hold.slot for hold in device.holds if hold.place == place.key}
        return Seat(place, next(slot for slot in count() if slot not in used), size)
    cleaning = {h.uuid for h in device.holds if h.state is HoldState.CLEANING and not h.one_time}
    if cleaning and room(device, deployable, cleaning).fits(size):
        raise StillCleaning(f"{deployable.name} has no clean place: its host has not yet cleaned a released one")
    if now.only_memory_mb not in (None, size.memory_mb):
        cause = f"its card serves only {now.only_memory_mb} MB vGPUs until it is empty, not {size.memory_mb} MB"
    else:
        cause = now.reason or ("its pool has too little left" if deployable.offer.pool else "all are bound")
    raise NoPlace(f"{deployable.name} has no free place: {cause}")


def _closed(device: StoredDevice, deployable: Deployable, holds: list[Hold]) -> str | None:
    """Why it takes no guest at all."""
    facts = device.facts
    if device.fault or device.disabled is not None:
        return device.fault or "disabled" + (f": {device.disabled}" if device.disabled else "")
    offer = facts.offer(deployable.offer.key)
    if offer is None:
        return "no longer offered by devices.yaml"
    # A guest that has the whole card rules out its VFs, though they are of the same class.
    whole_card_is_a_place = any(place.key == facts.address for place in facts.places)
    earlier = sum(
        not hold.fits(facts.offer(hold.offer_key)) or (hold.place == facts.address and not whole_card_is_a_place)
        for hold in holds
        if hold.state is not HoldState.SPENT
    )
    if earlier or not offer.continues(deployable.offer):
        guests = f" ({earlier} of the earlier type in use)" if earlier else ""
        return f"a change of type waits until the device is empty{guests}"
    return offer.blocked


def _in_pool(base: Room, offer: Offer, users: list[Hold | Occupant]) -> Room:
    assert offer.pool
    memory = max(0, offer.pool.memory_mb - sum(user.memory_mb for user in users))
    millicores = max(0, offer.pool.millicores - sum(user.millicores for user in users))
    sizes, open_, only, reason = offer.sizes, base.open, None, None
    if offer.pool.one_size and users:
        in_use = {user.memory_mb for user in users}
        only = max(in_use)
        sizes = tuple(size for size in sizes if in_use == {size.memory_mb})
        if not sizes:
            open_, reason = 0, f"a vGPU of {only} MB, which is not a size of the pool, fixes the card's size"
        elif sizes[0].max_count < offer.pool.memory_mb // only:  # the vendor's limit comes before the memory's
            open_ = max(0, min(open_, sizes[0].max_count - len(users)))

    def fitting(size: Size) -> int:
        by_millicores = millicores // size.millicores if size.millicores else open_
        return min(open_, memory // size.memory_mb, by_millicores, size.max_count)

    counts = tuple((size, fitting(size)) for size in sizes)
    return Room(base.total, base.bound, open_, reason, base.places, counts, memory, millicores, only)


def _why_withheld(device: StoredDevice, holds: list[Hold], foreign: list[Occupant]) -> str:
    causes = Counter(WAITING[hold.state] for hold in holds if hold.state in WAITING)
    causes["taken by an mdev or vGPU that this service did not issue"] = len(foreign)
    parts = [f"{number} {cause}" for cause, number in causes.items() if number]
    parts += [f"{place.key}: {place.blocked}" for place in device.facts.places if place.blocked][:3]
    return "; ".join(parts) or "the device has no room for more"


def _size_for(deployable: Deployable, group: dict[str, str]) -> Size:
    offer = deployable.offer
    if not offer.pool:
        return offer.sizes[0] if offer.sizes else WHOLE
    cost = tuple(int(group.get(f"resources:{name}", 0)) for name in names.CAPACITY_CLASSES)
    for size in offer.sizes:
        if (size.memory_mb, size.millicores) == cost:
            return size
    raise NoPlace(f"{deployable.name} has no type of {cost[0]} MB" + (f" and {cost[1]} millicores" * bool(cost[1])))
