"""NVIDIA vGPUs without mdevs: a VF is given a type, and the guest gets the VF.

Sysfs shows neither who set a VF's type nor, once a card is full, what the type is called. So the VFs
that we set are recorded on disk. The same ones get the same type again after a reboot.
"""

import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from accelsvc.drivers import cards, mediated
from accelsvc.drivers.base import OPEN, UNPREPARED, Host, Misconfigured, NotClean
from accelsvc.drivers.sysfs import Function, MdevType, Sysfs
from accelsvc.model import pci
from accelsvc.model.inventory import BlockedCode, Device, Occupant, Place
from accelsvc.model.rules import Rule

_NEEDS_UNMANAGED = (
    "its vGPUs use NVIDIA's vendor VFIO framework, and Nova 34 cannot attach them because it always asks "
    "libvirt for managed devices; if your Nova does not, say so with unmanaged: true and give a count"
)
_NONE = "nvidia-0"


def is_vgpu(sysfs: Sysfs, address: str) -> bool:
    return sysfs.has(address) and bool(_current(sysfs.function(address)))


class Cards:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._record = host.state_dir / "vendor-vfio.json"
        self._writing = threading.Lock()

    def creatable(self, address: str) -> dict[str, MdevType]:
        return {kind.id: kind for vf in self._vfs(address) for kind in _creatable(vf)}

    def describe(self, device: Device, rule: Rule, naming: mediated.Naming) -> Device:
        vfs, ours = self._vfs(device.address), self._ours()
        current = {vf.address: _current(vf) for vf in vfs}
        foreign = {
            address: type_id
            for address, type_id in current.items()
            if type_id not in (_NONE, ours[address].id if address in ours else None)
        }
        occupants = tuple(Occupant(address, None, type_id) for address, type_id in foreign.items())
        device = replace(device, occupants=occupants)
        if not (rule.unmanaged and rule.count):
            return cards.withheld(device, _NEEDS_UNMANAGED)
        if rule.count > len(vfs):
            raise Misconfigured(f"count is {rule.count}, but the card has {len(vfs)} VFs")
        mine = {vf.address: vf for vf in vfs if vf.address in ours and vf.address not in foreign}
        kind = self._find_type(device, rule.type, ours)
        if kind is None:
            if foreign:
                return cards.withheld(device, _in_the_way(foreign, rule.type))
            # Types that we set hide all other sizes. They have to go before the new name can be looked up.
            places = tuple(Place(address, pci.handle_fields(address), blocked=UNPREPARED) for address in mine)
            reason = f"it must be empty before it can change to {rule.type}"
            return cards.not_ready(replace(device, places=places), reason)

        spare = [vf for vf in vfs if vf.address not in mine and vf.address not in foreign]
        wanted = max(0, rule.count - len(foreign) - len(mine))
        added = [vf for vf in spare if kind.id in {its.id for its in _creatable(vf)}][:wanted]
        blocked: dict[str, str | None] = dict.fromkeys(foreign)
        for address, vf in mine.items():
            ready = current[address] == kind.id
            blocked[address] = (OPEN if vf.is_open else None) if ready else UNPREPARED
        blocked |= {vf.address: UNPREPARED for vf in added}
        places = tuple(
            Place(key, pci.handle_fields(key), blocked=why, blocked_code=BlockedCode.OPEN if why == OPEN else None)
            for key, why in blocked.items()
        )
        offer = replace(naming.offer(kind, rule.count), handle_type="PCI")
        note = None
        if wanted and not (mine or added):
            why = _in_the_way(foreign, kind.label) if foreign else f"no VF can create {kind.label}"
            offer = replace(offer, blocked=why)
        elif len(added) < wanted and UNPREPARED not in blocked.values():
            note = f"count is {rule.count}, but the card takes only {len(places)} of {kind.label}"
        return replace(device, places=places, offers=(offer,), note=note)

    def prepare(self, device: Device, held: bool) -> bool:
        sysfs, size = self._host.sysfs, device.offers[0].sizes[0] if device.offers else None
        kind = MdevType(size.type_id, size.name) if size else None
        waiting = [sysfs.function(place.key) for place in device.places if place.blocked == UNPREPARED]
        with self._writing:
            ours = self._ours()
            stale = [vf for vf in waiting if vf.address in ours and ours[vf.address] != kind]
            if stale and not held:
                for vf in stale:
                    _set_type(sysfs, vf, _NONE)
                    del ours[vf.address]
                    self._save(ours)
                return True
            changed = False
            for vf in waiting:
                # Guests of an earlier type get it back after a reboot, and no other type joins them.
                its = ours.get(vf.address, None if stale else kind)
                if its is None or _current(vf) != _NONE:
                    continue
                if its.id in {can.id for can in _creatable(vf)}:
                    ours[vf.address] = its
                    self._save(ours)
                    _set_type(sysfs, vf, its.id)
                    changed = True
                elif vf.address in ours:
                    raise OSError(f"{vf.address} can no longer create {its.label}")
            return changed

    def clean(self, sysfs: Sysfs, address: str, type_id: str) -> None:
        """Destroying the vGPU wipes the last guest's memory. One of another type than the guest's is not ours."""
        vf = sysfs.function(address)
        with self._writing:
            if _current(vf) not in (_NONE, type_id):
                return
            _set_type(sysfs, vf, _NONE)
            if its := self._ours().get(address):
                _set_type(sysfs, vf, its.id)

    def _find_type(self, device: Device, wanted: str, ours: dict[str, MdevType]) -> MdevType | None:
        """None if the card's vGPUs may be hiding it. Another card of the model may still show it."""
        known: dict[str, MdevType] = {}
        for address in self._cards_like(device):
            vfs = self._vfs(address)
            known |= {ours[vf.address].id: ours[vf.address] for vf in vfs if vf.address in ours}
            known |= self.creatable(address)
            try:
                return mediated.find_type(known, wanted)
            except Misconfigured:
                if address == device.address and all(_current(vf) == _NONE for vf in vfs):
                    raise
        return None

    def _cards_like(self, device: Device) -> Iterator[str]:
        yield device.address
        for found in cards.candidates(self._host.sysfs):
            if (found.vendor_id, found.product_id) == device.identity[1:] and not found.card:
                yield found.address

    def _vfs(self, address: str) -> list[Function]:
        sysfs = self._host.sysfs
        return [vf for vf in map(sysfs.function, sysfs.function(address).vfs) if _current(vf)]

    def _ours(self) -> dict[str, MdevType]:
        try:
            return msgspec.json.decode(self._record.read_bytes(), type=dict[str, MdevType])
        except FileNotFoundError:
            return {}
        except msgspec.DecodeError as error:
            raise OSError(f"{self._record} is damaged: {error}") from None

    def _save(self, ours: dict[str, MdevType]) -> None:
        self._record.parent.mkdir(parents=True, exist_ok=True)
        with (fresh := self._record.with_suffix(".new")).open("wb") as file:
            file.write(msgspec.json.encode(ours))
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(self._record)


def _current(vf: Function) -> str:
    """Empty for a VF that is not in this framework."""
    number = vf.attribute("nvidia/current_vgpu_type")
    return number and f"nvidia-{number}"


def _creatable(vf: Function) -> tuple[MdevType, ...]:
    return _rows(vf.attribute("nvidia/creatable_vgpu_types"))


@functools.lru_cache(maxsize=64)  # all free VFs of a card show the same table
def _rows(table: str) -> tuple[MdevType, ...]:
    cells = (line.partition(":") for line in table.splitlines())
    return tuple(MdevType(f"nvidia-{n.strip()}", name.strip()) for n, _, name in cells if n.strip().isdigit())


def _in_the_way(foreign: dict[str, str], wanted: str) -> str:
    address, type_id = next(iter(foreign.items()))
    return f"no VF lists {wanted} while {address} has a vGPU of type {type_id} that is not ours"


def _set_type(sysfs: Sysfs, vf: Function, type_id: str) -> None:
    if _current(vf) == type_id:
        return
    number = int(type_id.removeprefix("nvidia-"))
    if sysfs.is_live:
        from accelsvc.drivers import privileged  # slow to import, and most hosts never need it

        if privileged.run(privileged.is_group_open, vf.group):
            raise NotClean(OPEN)
        privileged.run(privileged.set_vgpu_type, vf.address, number)
    elif vf.is_open:
        raise NotClean(OPEN)
    else:
        with open(f"{vf.path}/nvidia/current_vgpu_type", "w") as file:
            file.write(f"{number}\n")
    if _current(vf) != type_id:
        raise NotClean(f"{vf.address} did not take the vGPU type {number}")
