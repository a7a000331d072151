"""What is stored about a device, as the rules read it."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from accelsvc.model.inventory import Device, Health, Offer


class HoldState(StrEnum):
    """A bind goes BOUND, CLEANING, SPENT, DONE, and skips what its device does not need."""

    BOUND = "bound"
    CLEANING = "cleaning"
    SPENT = "spent"  # clean, but `one_time_use`: it waits for an operator
    DONE = "done"
    FORCED = "forced"  # an operator gave up on cleaning it


@dataclass(frozen=True, slots=True)
class Hold:
    """A bind that still has its place."""

    uuid: str
    state: HoldState
    offer_key: str
    place: str
    slot: int
    instance_uuid: str
    rp_uuid: str
    resource_class: str
    handle_type: str
    type_id: str = ""
    memory_mb: int = 0
    millicores: int = 0
    one_time: bool = False
    released_at: datetime | None = None
    unallocated: bool = False  # when last looked at, its instance had no allocation on the provider

    def fits(self, offer: Offer | None) -> bool:
        return (
            offer is not None
            and (self.resource_class, self.handle_type) == (offer.resource_class, offer.handle_type)
            and self.type_id in ([size.type_id for size in offer.sizes] or [""])
        )


@dataclass(frozen=True, slots=True)
class Inventory:
    """Placement's inventory of one class."""

    total: int
    reserved: int = 0
    min_unit: int = 1
    max_unit: int = 1
    step_size: int = 1
    allocation_ratio: float = 1.0


@dataclass(frozen=True, slots=True)
class Allocation:
    resources: dict[str, int]
    consumer_generation: int | None = None


@dataclass(frozen=True, slots=True)
class Provider:
    """What Placement holds for a provider at one generation."""

    generation: int = 0
    inventories: dict[str, Inventory] = field(default_factory=dict)
    traits: frozenset[str] = frozenset()
    allocations: dict[str, Allocation] = field(default_factory=dict)

    @property
    def fully_reserved(self) -> bool:
        return all(stock.reserved == stock.total for stock in self.inventories.values())


@dataclass(frozen=True, slots=True)
class Deployable:
    id: int
    uuid: str
    name: str
    rp_uuid: str
    offer: Offer  # what Placement shows; the device's own offer differs while a change of type waits
    total: int  # the last that was above 0
    adopted: bool = False  # from Cyborg, so its name stays
    adopted_traits: frozenset[str] = frozenset()  # kept until its type changes
    operator_traits: frozenset[str] = frozenset()
    published_traits: frozenset[str] = frozenset()  # that we put on the provider, and so may take off
    seen: Provider | None = None
    idle_since: datetime | None = None  # absent, with no guest


@dataclass(frozen=True, slots=True)
class StoredDevice:
    id: int
    uuid: str
    revision: int
    facts: Device
    disabled: str | None = None  # the reason, its own or its host's
    blocked: str | None = None  # by what Placement shows of its host
    replaced: bool = False  # other hardware is at its address
    adopted: bool = False  # imported, and not yet confirmed by its host
    dirty: bool = False
    missing_since: datetime | None = None
    request_id: str | None = None  # of the request that changed it last
    deployables: tuple[Deployable, ...] = ()
    holds: tuple[Hold, ...] = ()

    def still_offers(self, deployable: Deployable) -> bool:
        """Whether the provider still stands for something."""
        return self.facts.is_present and self.facts.offer(deployable.offer.key) is not None

    @property
    def bound(self) -> list[Hold]:
        return [hold for hold in self.holds if hold.state is HoldState.BOUND]

    @property
    def fault(self) -> str | None:
        if self.facts.health is Health.OK:
            return self.blocked
        return self.facts.reason or self.facts.health.value


@dataclass(frozen=True, slots=True)
class Usage:
    """Who held which place, from when to when."""

    uuid: str
    arq_uuid: str
    instance_uuid: str
    project_id: str | None
    device_profile_name: str
    hostname: str
    device_uuid: str
    device_rp_uuid: str
    place: str
    resource_class: str
    type: str
    memory_mb: int
    bound_at: str
    released_at: str | None
    seconds: float  # of the whole bind, up to now if it lasts
