"""Cyborg's ARQs as ours: a bound one keeps its UUID, its instance and its handle."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from uuid import NAMESPACE_URL, uuid5

from accelsvc.common import clock
from accelsvc.db import arqs
from accelsvc.db.adoption import Values
from accelsvc.db.engine import Row
from accelsvc.manage.import_cyborg.hardware import Card, Handle, Part
from accelsvc.manage.import_cyborg.report import Report
from accelsvc.model.records import HoldState


@dataclass(frozen=True, slots=True)
class Profile:
    id: int  # ours
    name: str
    groups: int


@dataclass(frozen=True, slots=True)
class Guest:
    arq: Row
    card: Card
    part: Part
    handle: Handle

    @property
    def is_allocated(self) -> bool:
        return bool(self.part.seen and self.arq.instance_uuid in self.part.seen.allocations)

    def __str__(self) -> str:
        return f"ARQ {self.arq.uuid} of server {self.arq.instance_uuid} on {self.part.row.name}"


def has_handle(arq: Row) -> bool:
    """Nova attaches whatever handle an ARQ has, and never looks at its state."""
    return bool(arq.instance_uuid and arq.attach_handle_id is not None and arq.state != arqs.UNBOUND)


def sort_out(rows: Iterable[Row], cards: Iterable[Card], report: Report) -> tuple[dict[str, list[Guest]], list[Row]]:
    """The guests of each card, by its UUID, and the ARQs that hold nothing."""
    handles = {h.row.id: (card, part, h) for card in cards for part in card.parts for h in part.handles}
    guests: dict[str, list[Guest]] = defaultdict(list)
    unbound = []
    for arq in rows:
        if has_handle(arq) and arq.attach_handle_id in handles:
            guest = Guest(arq, *handles[arq.attach_handle_id])
            guests[guest.card.uuid].append(guest)
        elif has_handle(arq) or (arq.instance_uuid and arq.state == arqs.BOUND):
            report.losses.append(f"ARQ {arq.uuid} of server {arq.instance_uuid}: its handle is missing or unreadable")
        else:
            if arq.instance_uuid:
                report.notes.append(
                    f"ARQ {arq.uuid} was {arq.state} without a handle, and is now unbound. If server "
                    f"{arq.instance_uuid} exists, it runs without that device: shelve and unshelve it"
                )
            unbound.append(arq)
    return guests, unbound


def arq_row(arq: Row, profile: Profile) -> Values:
    """As it is while not bound."""
    group_id = arq.device_profile_group_id
    return {
        "uuid": arq.uuid,
        "profile_id": profile.id,
        "group_id": group_id if group_id in range(profile.groups) else 0,
        "project_id": arq.project_id,
        "state": arqs.INITIAL if arq.state == arqs.INITIAL else arqs.UNBOUND,
        "binding_uuid": None,
        "instance_uuid": None,
        "created_at": arq.created_at or clock.now(),
        "updated_at": arq.updated_at,
    }


def seat(
    guests: list[Guest], slots: dict[str, int], used: set[str], profiles: Mapping[int, Profile], report: Report
) -> list[tuple[Values, Values]]:
    """The ARQ and the binding of each guest of one card.

    `slots` has the next free slot of each place, and `used` the UUIDs that bindings have; both are kept up to date.
    """
    seated = []
    # Of two ARQs with one handle, the likelier owner gets the handle's UUID.
    for guest in sorted(guests, key=lambda guest: (not guest.is_allocated, -guest.arq.id)):
        arq, handle, uuid = guest.arq, guest.handle, guest.handle.row.uuid
        profile = profiles.get(arq.device_profile_id)
        if profile is None:
            report.losses.append(f"{guest}: its profile no longer exists")
            continue
        if uuid in used and handle.type_id:
            is_stale = guest.part.seen and not guest.is_allocated
            (report.notes if is_stale else report.losses).append(f"{guest} is left out: another ARQ has mdev {uuid}")
            continue
        if uuid in used:
            uuid = str(uuid5(NAMESPACE_URL, f"accelsvc:binding/{arq.uuid}"))
        if handle.place in slots and not handle.type_id:
            report.notes.append(f"{guest} shares {handle.place} with another ARQ; it is withheld until both are gone")
        if arq.state != arqs.BOUND:
            report.notes.append(f"{guest} was {arq.state}, but has a handle, so it is now Bound")
        if not arq.project_id:
            report.notes.append(f"{guest} has no project, so Nova finds it only with its service token")
        slot = slots.get(handle.place, 0)
        slots[handle.place] = slot + 1
        used.add(uuid)
        bound = {"state": arqs.BOUND, "binding_uuid": uuid, "instance_uuid": arq.instance_uuid}
        seated.append((arq_row(arq, profile) | bound, _binding(guest, profile.name) | {"uuid": uuid, "slot": slot}))
    return seated


def _binding(guest: Guest, profile_name: str) -> Values:
    arq, card, handle = guest.arq, guest.card, guest.handle
    return {
        "state": HoldState.BOUND.value,
        "offer_key": "",
        "place": handle.place,
        "one_time": False,
        "needs_cleaning": card.facts.needs_cleaning,
        "arq_uuid": arq.uuid,
        "instance_uuid": arq.instance_uuid,
        "project_id": arq.project_id,
        "profile_name": profile_name,
        "hostname": arq.hostname or card.root,
        "device_uuid": card.uuid,
        "driver": card.facts.driver,
        "rp_uuid": guest.part.rp_uuid,
        "resource_class": guest.part.offer.resource_class,
        "handle_type": handle.row.attach_type,
        "handle_info": handle.info,
        "type_id": handle.type_id,
        "memory_mb": 0,
        "millicores": 0,
        "bound_at": arq.updated_at or arq.created_at or clock.now(),
        "untold": 0,
    }
