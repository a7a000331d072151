"""What a driver finds on a host. These classes are also the wire and the storage format,
so a new field needs a default, and no field may change its meaning."""

from dataclasses import dataclass, field
from enum import StrEnum

MAX_PLACES = 4096  # of one deployable
MAX_DEVICES = 1024  # of one host
OPEN = "a guest has it open"  # the one `Place.blocked` that ends when a released place is clean


class Health(StrEnum):
    OK = "ok"
    NOT_READY = "not_ready"
    UNHEALTHY = "unhealthy"
    BLOCKED = "blocked"
    # No driver reports these two.
    MISSING = "missing"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Place:
    """Where a guest attaches: a PCI function or an mdev parent."""

    key: str  # the kernel's name for it; stable, and at most 64 characters
    info: dict[str, str]  # `attach_handle_info`; the bind adds `asked_type` to an MDEV handle
    shared: bool = False  # takes many guests, as far as the offers allow; otherwise one
    blocked: str | None = None  # why it takes no new guest


@dataclass(frozen=True, slots=True)
class Size:
    """A type that an offer hands out. Only in a pool do its cost and count matter."""

    type_id: str
    name: str = ""
    memory_mb: int = 0
    millicores: int = 0
    max_count: int = 0  # on an empty device

    @property
    def label(self) -> str:
        return self.name or self.type_id


@dataclass(frozen=True, slots=True)
class Pool:
    memory_mb: int
    millicores: int = 0
    one_size: bool = False  # the first guest fixes the size until the device is empty


@dataclass(frozen=True, slots=True)
class Offer:
    """What becomes one deployable, and so one Placement provider."""

    resource_class: str
    handle_type: str  # PCI, MDEV or TEST_PCI
    capacity: int  # the most that the hardware serves, its present occupants included
    key: str = ""  # tells apart the offers of a split: the type's id
    limit: int | None = None  # the operator's `count`
    traits: tuple[str, ...] = ()  # describe the hardware and the type
    extra_traits: tuple[str, ...] = ()  # the operator's, which may change while guests run
    sizes: tuple[Size, ...] = ()  # none for a plain PCI function, one for a type, any for a pool
    pool: Pool | None = None
    blocked: str | None = None  # why it takes no new guest
    managed: bool = True  # libvirt may rebind a PCI function of this offer to vfio-pci, and back
    nova_attaches_unmanaged: bool = False  # the operator's word for a Nova without our driver

    @property
    def total(self) -> int:
        return min(self.capacity, MAX_PLACES, MAX_PLACES if self.limit is None else self.limit)

    @property
    def type_name(self) -> str:
        return "pool" if self.pool else "".join(size.label for size in self.sizes)

    def continues(self, old: "Offer") -> bool:
        """Whether all that `old` promised still gets the same thing. A pool may gain sizes."""
        same_class = (self.resource_class, self.handle_type) == (old.resource_class, old.handle_type)
        return same_class and (self._types() >= old._types() if self.pool else self._types() == old._types())

    def _types(self) -> set[object]:
        return {(s.type_id, s.memory_mb, s.millicores) if self.pool else s.type_id for s in self.sizes}


@dataclass(frozen=True, slots=True)
class Occupant:
    """An mdev or vGPU that exists now. The conductor knows by its UUID whether it is ours."""

    place: str
    uuid: str | None = None  # none: foreign for certain
    type_id: str = ""
    offer: str | None = ""  # key of the offer whose `capacity` includes it, if any does
    memory_mb: int = 0  # what it takes from a pool
    millicores: int = 0


@dataclass(frozen=True, slots=True)
class Device:
    """One physical card or mdev parent. Its VFs are places, not devices."""

    driver: str
    address: str  # a padded lower-case PCI address, or any other name of at most 64 characters
    vendor_id: str = ""  # four lower-case hex digits, where there is one
    product_id: str = ""
    type: str = "PCI"  # GPU, FPGA, NIC, MDEV, PCI ...
    model: str = ""
    numa_node: int | None = None
    health: Health = Health.OK
    reason: str | None = None  # required unless the health is OK
    places: tuple[Place, ...] = ()  # best first; all offers draw on them
    offers: tuple[Offer, ...] = ()
    occupants: tuple[Occupant, ...] = ()
    one_time_use: bool = False
    needs_cleaning: bool = True  # a released place waits for its driver's word
    note: str | None = None  # what an operator should know although the device is offered
    stateful: bool = False  # it stores a guest's data, as a disk does

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.address, self.vendor_id, self.product_id

    @property
    def is_present(self) -> bool:
        return self.health not in (Health.MISSING, Health.NOT_READY)

    def offer(self, key: str) -> Offer | None:
        return next((offer for offer in self.offers if offer.key == key), None)


class FileState(StrEnum):
    LOADED = "loaded"
    ABSENT = "absent"  # nothing is selected, but imported devices stay
    BROKEN = "broken"  # and there is no earlier good one: every device keeps its last state


@dataclass(frozen=True, slots=True)
class HostReport:
    """All that a host has to say. A stored device that it leaves out is missing, unless it is
    among those that the host cannot speak for."""

    devices: tuple[Device, ...] = ()
    problems: tuple[str, ...] = ()
    file_state: FileState = FileState.LOADED
    file_digest: str = ""
    failed_drivers: tuple[str, ...] = ()
    failed_addresses: tuple[str, ...] = ()
    # Address, vendor and product of the hardware that no rule takes, to notice a card that was swapped.
    unselected: tuple[tuple[str, str, str], ...] = ()
    root_names: tuple[str, ...] = ()  # candidates for Nova's root provider, best first
    agent_version: str = ""

    def is_silent_on(self, device: Device) -> bool:
        return (
            self.file_state is FileState.BROKEN
            or device.driver in self.failed_drivers
            or device.address in self.failed_addresses
        )


@dataclass(frozen=True, slots=True)
class Cleanup:
    """A released place that its driver has to make ready for the next guest."""

    uuid: str  # of the binding; for an MDEV handle also the mdev's
    driver: str
    address: str  # the device's
    place: str
    handle_type: str
    type_id: str = ""
    info: dict[str, str] = field(default_factory=dict)
