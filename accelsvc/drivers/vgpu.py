"""Counting on a card whose limits hold for the card as a whole, be its mdevs on the PF or on VFs.

Without MIG the first vGPU fixes the size, and all series of that size share the same places.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from accelsvc.drivers import mediated, mig
from accelsvc.drivers.base import Misconfigured
from accelsvc.drivers.mediated import Naming, Reading
from accelsvc.drivers.sysfs import Mdev, MdevType, Parent
from accelsvc.model.inventory import Device, Occupant, Offer, Place, Pool, Size
from accelsvc.model.rules import Cost, PoolRule, Rule


class Card:
    def __init__(self, device: Device, parents: list[Parent], naming: Naming) -> None:
        self._device, self._parents, self._naming = device, parents, naming
        self._on_vfs = parents[0].name != device.address
        self._types = next(parent.types for parent in parents if parent.types)

    def describe(self, rule: Rule) -> Device:
        if rule.pool:
            return self._pool(rule.pool)
        if rule.split:
            words = mediated.find_types(self._types, rule.split)
            return self._instances({kind: rule.split[word] for kind, word in words.items()}, rule)
        kind = mediated.find_type(self._types, rule.type)
        if mig.is_backed(kind):
            return self._instances({kind: rule.count}, rule) if rule.count else self._one_at_a_time(kind)
        if self._on_vfs and not kind.max_instance:
            if not rule.count:
                return self._one_at_a_time(kind)
            kind = replace(kind, max_instance=rule.count)
        return self._one_size(kind)

    def _one_size(self, kind: MdevType) -> Device:
        reading = Reading.of(self._parents, [kind])
        alike = [mdev for mdev in reading.mdevs if self._is_of_size(mdev, kind)]
        room = reading.room(kind)
        capacity = self._most(kind) or room + len(alike)
        blocked = None
        if others := [mdev for mdev in reading.mdevs if mdev not in alike]:
            blocked = self._in_the_way(others[0], kind.label)
        elif not room and len(alike) < max(capacity, 1):
            blocked = _refuses(kind)
        elif not self._on_vfs:
            capacity = min(capacity, room + len(alike))
        offer = self._naming.offer(kind, capacity, blocked=blocked)
        occupants = [self._occupant(mdev, "" if mdev in alike else None) for mdev in reading.mdevs]
        return self._with(reading, [offer], occupants)

    def _one_at_a_time(self, kind: MdevType) -> Device:
        """Sysfs proves only that one more can be created."""
        reading = Reading.of(self._parents, [kind])
        occupants = [self._occupant(mdev, "" if mdev.type_id == kind.id else None) for mdev in reading.mdevs]
        capacity = sum(occupant.offer == "" for occupant in occupants) + min(1, reading.room(kind))
        offer = self._naming.offer(kind, capacity, blocked=None if capacity else _refuses(kind))
        note = (
            f"sysfs does not show how many of {kind.label} the card takes, so they are offered "
            "one at a time; declare the number with count"
        )
        return replace(self._with(reading, [offer], occupants), note=note)

    def _instances(self, counts: dict[MdevType, int], rule: Rule) -> Device:
        mig.check(counts, rule.geometry)
        if self._on_vfs and sum(counts.values()) > len(self._parents):
            raise Misconfigured(f"{sum(counts.values())} vGPUs need as many VFs, not {len(self._parents)}")
        reading = Reading.of(self._parents, counts)
        keys = {kind.id: kind.id if rule.split else "" for kind in counts}
        in_use = Counter(self._types[mdev.type_id] for mdev in reading.mdevs if mdev.type_id in self._types)
        conflict = mig.conflict(counts, in_use, rule.geometry)
        offers = []
        for kind, count in counts.items():
            # One that is coming or going may be of this type.
            existing = sum(mdev.type_id in (kind.id, "") for mdev in reading.mdevs)
            blocked = conflict
            if existing < count and not reading.room(kind):
                blocked = (
                    f"the rule declares {count} GPU instances for {kind.label}, but the card has {existing}; "
                    "create the others with nvidia-smi mig"
                )
            offers.append(self._naming.offer(kind, count, keys[kind.id], blocked))
        return self._with(reading, offers, [self._occupant(m, keys.get(m.type_id)) for m in reading.mdevs])

    def _pool(self, pool: PoolRule) -> Device:
        if pool.memory_mb or pool.millicores or any(cost != Cost() for cost in pool.types.values()):
            raise Misconfigured("pool: the sizes of this card come from sysfs, so list only its types")
        kinds = list(mediated.find_types(self._types, pool.types))
        for kind in kinds:
            if mig.is_backed(kind):
                raise Misconfigured(f"pool: {kind.label} is backed by MIG, whose instances are fixed; use split")
            if not (kind.memory_mb and kind.max_instance):
                raise Misconfigured(f"pool: sysfs gives no framebuffer and max_instance for {kind.label}")
        reading = Reading.of(self._parents, kinds)
        possible = [kind for kind in kinds if all(self._is_of_size(mdev, kind) for mdev in reading.mdevs)]
        typeless = [mdev for mdev in reading.mdevs if not mdev.type_id]
        if typeless:  # the counts may still show their size
            possible = [kind for kind in possible if reading.room(kind)] or possible
        refused = [k for k in possible if not reading.room(k) and len(reading.mdevs) < self._most(k)]
        blocked = None
        if not possible:
            blocked = self._in_the_way(next(m for m in reading.mdevs if m.type_id), "every size of the pool")
        elif refused:
            blocked = _refuses(refused[0])
        memory_mb = max(kind.memory_mb * kind.max_instance for kind in kinds)
        sizes = [Size(kind.id, kind.name, kind.memory_mb, max_count=self._most(kind)) for kind in kinds]
        offer = self._naming.pool_offer(Pool(memory_mb, one_size=True), sizes, blocked)
        assumed = max((kind.memory_mb for kind in possible), default=0)
        return self._with(reading, [offer], [self._occupant(mdev, "", assumed) for mdev in reading.mdevs])

    def _most(self, kind: MdevType) -> int:
        return min(kind.max_instance, len(self._parents)) if self._on_vfs else kind.max_instance

    def _is_of_size(self, mdev: Mdev, kind: MdevType) -> bool:
        if mdev.type_id in (kind.id, ""):
            return True
        its = self._types.get(mdev.type_id)
        return its is not None and not mig.is_backed(its) and 0 < its.memory_mb == kind.memory_mb

    def _in_the_way(self, mdev: Mdev, wanted: str) -> str:
        its = self._types.get(mdev.type_id, MdevType(mdev.type_id))
        return f"the card serves one size at a time, and {its.label} ({mdev.uuid}) rules out {wanted}"

    def _occupant(self, mdev: Mdev, offer: str | None, assumed_mb: int = 0) -> Occupant:
        its = self._types.get(mdev.type_id)
        return Occupant(mdev.parent, mdev.uuid, mdev.type_id, offer, its.memory_mb if its else assumed_mb)

    def _with(self, reading: Reading, offers: Iterable[Offer], occupants: Iterable[Occupant]) -> Device:
        places = self._vf_places(reading) if self._on_vfs else [mediated.place(self._parents[0], shared=True)]
        return replace(self._device, places=tuple(places), offers=tuple(offers), occupants=tuple(occupants))

    def _vf_places(self, reading: Reading) -> Iterable[Place]:
        used = {mdev.parent for mdev in reading.mdevs}
        creatable = [by_parent for by_parent in reading.available.values() if any(by_parent.values())]
        for vf in self._parents:
            lags = vf.name not in used and not (vf.has_types and all(room[vf.name] for room in creatable))
            yield mediated.place(vf, False, "it cannot create what the card's other VFs can" if lags else None)


def _refuses(kind: MdevType) -> str:
    hint = "it has no unused GPU instance of that size" if mig.is_backed(kind) else "it may be in MIG mode"
    return f"available_instances of {kind.label} is 0" + (f"; {hint}" if kind.memory_mb else "")
