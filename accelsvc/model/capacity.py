"""Places added up by model and type."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from accelsvc.model.records import Deployable, StoredDevice
from accelsvc.model.room import Room, room


@dataclass(frozen=True, slots=True)
class Places:
    """`total` is the sum of the others. In a pool, `free` counts guests of the smallest size that fits."""

    total: int
    bound: int
    withheld: int
    free: int

    @classmethod
    def of(cls, *rooms: Room) -> "Places":
        bound, withheld = sum(r.bound for r in rooms), sum(r.withheld for r in rooms)
        free = sum(r.free for r in rooms)
        return cls(bound + withheld + free, bound, withheld, free)


@dataclass(frozen=True, slots=True)
class Line:
    model: str
    type: str
    resource_class: str
    devices: int
    total: int
    bound: int
    withheld: int
    free: int
    free_by_size: dict[str, int]  # pools only. The sizes draw on the same room, so these do not add up


@dataclass(frozen=True, slots=True)
class Stats:
    capacity: list[Line]
    devices_by_health: Mapping[str, int]
    hosts_by_state: Mapping[str, int]
    hosts_with_problems: int
    hosts_out_of_sync: int
    reconcile_lag: float
    counters: Mapping[str, float]


def rooms(device: StoredDevice) -> list[tuple[Deployable, Room]]:
    """One for each deployable, but for an unused one that another has replaced."""
    spaces = [(deployable, room(device, deployable)) for deployable in device.deployables]
    return [(d, r) for d, r in spaces if r.bound or not device.facts.offers or device.facts.offer(d.offer.key)]


class Tally:
    def __init__(self) -> None:
        self._places: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        self._sizes: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)

    def add(self, device: StoredDevice) -> None:
        facts = device.facts
        for deployable, space in rooms(device):
            offer = deployable.offer
            key = (facts.model or f"{facts.vendor_id}:{facts.product_id}", offer.type_name, offer.resource_class)
            self._places[key].update(devices=1, bound=space.bound, withheld=space.withheld, free=space.free)
            if offer.pool:
                self._sizes[key].update({size.label: 0 for size in offer.sizes})
                self._sizes[key].update({size.label: number for size, number in space.fitting})

    def lines(self) -> list[Line]:
        return [
            Line(
                *key,
                devices=n["devices"],
                total=n["bound"] + n["withheld"] + n["free"],
                bound=n["bound"],
                withheld=n["withheld"],
                free=n["free"],
                free_by_size=dict(self._sizes[key]),
            )
            for key, n in sorted(self._places.items())
        ]
