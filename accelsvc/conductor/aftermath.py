"""What the database learns from a look at Placement: a type may change, a provider may go, an ARQ may have leaked."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import sqlalchemy as sa

from accelsvc.clients.placement import Placement
from accelsvc.common import clock
from accelsvc.conductor.retirement import retire
from accelsvc.db import bindings, deployables, devices, hosts
from accelsvc.db.engine import Database
from accelsvc.model import providers
from accelsvc.model.inventory import Health, Offer
from accelsvc.model.records import Deployable, Provider, StoredDevice

RECHECK = timedelta(seconds=10)  # while we wait for an allocation to go, of which Nova tells nobody


@dataclass
class Aftermath:
    verify_at: datetime
    forget_after: timedelta
    forget_everything: bool  # the host is deleted, so marks and pending clean-up go too
    again: bool = False
    actual: dict[str, Provider] = field(default_factory=dict)  # by UUID; of the providers that exist
    unfinished: set[int] = field(default_factory=set)  # devices that Placement does not show rightly yet
    _notes: defaultdict[int, dict[str, object]] = field(default_factory=lambda: defaultdict(dict))

    def verify_by(self, time: datetime) -> None:
        self.verify_at = min(self.verify_at, time)

    def note(self, deployable: Deployable, **values: object) -> None:
        for name, value in values.items():
            if getattr(deployable, name) != value:
                self._notes[deployable.id][name] = value

    def settle(
        self, db: Database, placement: Placement, stored: list[StoredDevice], chosen: list[StoredDevice]
    ) -> None:
        bound = [hold for device in stored for hold in device.bound]
        busy = {hold.rp_uuid for hold in bound}
        finished = [device for device in chosen if device.id not in self.unfinished]
        for device in chosen:
            for deployable in device.deployables:
                if deployable.rp_uuid in self.actual or device.id not in self.unfinished:
                    self.note(deployable, seen=self.actual.get(deployable.rp_uuid))
        for device in finished:
            retyped = self._retyped(device)
            forgotten = [part for part in device.deployables if self._is_forgotten(device, part, busy)]
            for deployable in forgotten:
                if deployable.rp_uuid in self.actual:
                    retire(placement, deployable.rp_uuid, self.actual[deployable.rp_uuid])
            is_forgotten = len(forgotten) == len(device.deployables) and self._is_device_forgotten(device)
            if retyped or forgotten or is_forgotten:
                db.transact(_reshape, device, retyped, forgotten, is_forgotten)
                self.again = True

        looked_at = {deployable.rp_uuid for device in finished for deployable in device.deployables}
        judged = [hold for hold in bound if hold.rp_uuid in looked_at]
        unallocated = providers.unallocated(judged, self.actual)
        suspected = {hold.uuid for hold in judged if hold.unallocated}
        # One that was written to, though not marked, may have changed meanwhile and been seen to by another conductor.
        synced = [d for d in finished if d.dirty or any(part.id in self._notes for part in d.deployables)]
        if self.unfinished:
            self.verify_by(clock.now())
        if synced or self._notes or unallocated != suspected:
            db.transact(self._record, synced, unallocated - suspected, suspected - unallocated)

    def _record(self, conn: sa.Connection, synced: list[StoredDevice], suspects: set[str], cleared: set[str]) -> None:
        devices.mark_synced(conn, sorted(synced, key=lambda device: device.id))
        for deployable_id, values in self._notes.items():
            deployables.update(conn, deployable_id, values)
        bindings.suspect(conn, suspects)
        bindings.update(conn, cleared, check_at=None, orphan_since=None)

    def _retyped(self, device: StoredDevice) -> list[tuple[Deployable, Offer]]:
        ready = []
        for deployable in device.deployables:
            offer = device.facts.offer(deployable.offer.key)
            if offer is None or offer.continues(deployable.offer) or not device.facts.is_present:
                continue
            actual = self.actual.get(deployable.rp_uuid, Provider())
            if providers.may_change_type(device, deployable, actual):
                ready.append((deployable, offer))
            elif not providers.guests(device, deployable):
                self.verify_by(clock.now() + RECHECK)
        return ready

    def _is_forgotten(self, device: StoredDevice, deployable: Deployable, busy: set[str]) -> bool:
        allocated = self.actual.get(deployable.rp_uuid, Provider()).allocations
        if device.still_offers(deployable) or allocated or deployable.rp_uuid in busy:
            self.note(deployable, idle_since=None)
            if not device.still_offers(deployable) and deployable.rp_uuid not in busy:
                self.verify_by(clock.now() + RECHECK)
            return False
        idle_since = deployable.idle_since or clock.now()
        self.note(deployable, idle_since=idle_since)
        return self._has_passed(idle_since)

    def _is_device_forgotten(self, device: StoredDevice) -> bool:
        worth_keeping = (device.holds or device.disabled is not None) and not self.forget_everything
        if device.facts.health is not Health.MISSING or worth_keeping:
            return False
        return self._has_passed(device.missing_since or clock.now())

    def _has_passed(self, since: datetime) -> bool:
        if since + self.forget_after <= clock.now():
            return True
        self.verify_by(since + self.forget_after)
        return False


def _reshape(
    conn: sa.Connection,
    device: StoredDevice,
    retyped: list[tuple[Deployable, Offer]],
    forgotten: list[Deployable],
    is_forgotten: bool,
) -> None:
    """If the device has changed since it was read, the next pass decides anew."""
    hosts.hold_reports(conn, device.id)
    if not devices.lock_unchanged(conn, device):
        return
    for deployable, offer in retyped:
        deployables.set_offer(conn, deployable, offer)
    for deployable in forgotten:
        deployables.delete(conn, deployable.id)
    if is_forgotten:
        bindings.clear(conn, device.id, force=True)
        devices.delete(conn, device.id)
