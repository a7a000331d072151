"""Which reported device is which stored one. A device is its hardware, and its address may change."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from accelsvc.model import pci
from accelsvc.model.inventory import Device, Health


class Evidence(Enum):
    """Why two descriptions are taken for one device, the strongest first."""

    SERIAL = auto()
    LOCATION = auto()  # the same model in the same slot
    ADDRESS = auto()  # the same model at the same address, where no slot is known


@dataclass(frozen=True, slots=True)
class Match:
    stored: int  # an index into the stored devices
    evidence: Evidence


_KEYS: dict[Evidence, Callable[[Device], Iterable[Hashable]]] = {
    # Two vendors may use one serial number. A reflash may change even the vendor's id, but not the address.
    Evidence.SERIAL: lambda d: [(serial, scope) for serial in d.serials for scope in (d.vendor_id, d.address)],
    Evidence.LOCATION: lambda d: [(d.location, d.vendor_id, d.product_id)] if d.location else [],
    Evidence.ADDRESS: lambda d: [d.identity],
}


def match(stored: Sequence[Device], reported: Sequence[Device]) -> dict[int, Match]:
    """Pair reported devices, by their indexes, with stored ones. Each is used at most once."""
    matches: dict[int, Match] = {}
    # Of two stored devices that fit equally, the one that was there at the last report, and then the newer, is taken.
    unmatched = sorted(range(len(stored)), key=lambda index: (stored[index].health is Health.MISSING, -index))
    for evidence, keys in _KEYS.items():
        candidates = defaultdict(list)
        for index in unmatched:
            for key in keys(stored[index]):
                candidates[key].append(index)
        taken = set()
        for position, device in enumerate(reported):
            if position in matches:
                continue
            fitting = (index for key in keys(device) for index in candidates[key] if index not in taken)
            believable = (index for index in fitting if _is_believable(stored[index], device, evidence))
            found = next((i for i in believable if not _may_be_one_board(stored[i], device, stored, reported)), None)
            if found is not None:
                matches[position] = Match(found, evidence)
                taken.add(found)
        unmatched = [index for index in unmatched if index not in taken]
    return matches


def could_be(gone: Device, arrived: Device) -> bool:
    """Whether a device that has appeared may be one that has gone, after a reflash or at another address."""
    if not (pci.is_address(gone.address) and pci.is_address(arrived.address)) or _serials_differ(gone, arrived):
        return False
    return gone.vendor_id == arrived.vendor_id or gone.address == arrived.address or _in_one_slot(gone, arrived)


def all_serials(old: Device, new: Device) -> tuple[str, ...]:
    """Some can be read only while the device is on its own driver, so each kind is kept until it is read again."""
    return tuple(sorted((_by_kind(old) | _by_kind(new)).values()))


def _is_believable(old: Device, new: Device, evidence: Evidence) -> bool:
    if evidence is Evidence.SERIAL:
        return not _are_two_drives(old, new)
    in_other_slot = bool(old.location and new.location) and not _in_one_slot(old, new)
    return not (in_other_slot or _serials_differ(old, new))


def _may_be_one_board(old: Device, new: Device, stored: Sequence[Device], reported: Sequence[Device]) -> bool:
    """Whether a serial number that seems to have moved may be that of a board with two devices on it.

    VPD describes a board, and cannot be read from a device that a guest has open. So its number may show on each of
    the devices in turn, while both stay where they are.
    """
    shared = set(old.serials) & set(new.serials)
    if old.address == new.address or not shared or not all(serial.startswith("vpd:") for serial in shared):
        return False
    still_there = any(other.identity == old.identity and not _serials_differ(old, other) for other in reported)
    return still_there and any(other.identity == new.identity and not _serials_differ(other, new) for other in stored)


def _in_one_slot(one: Device, other: Device) -> bool:
    return bool(one.location) and one.location == other.location


def _serials_differ(one: Device, other: Device) -> bool:
    ours, theirs = _by_kind(one), _by_kind(other)
    shared_kinds = ours.keys() & theirs.keys()
    return _are_two_drives(one, other) or (bool(shared_kinds) and all(ours[k] != theirs[k] for k in shared_kinds))


def _are_two_drives(one: Device, other: Device) -> bool:
    """A drive's own serial number outweighs the others: some models have one PCIe serial number on every unit."""
    return len({serial for serial in (*one.serials, *other.serials) if serial.startswith("nvme:")}) > 1


def _by_kind(device: Device) -> dict[str, str]:
    return {serial.partition(":")[0]: serial for serial in device.serials}
