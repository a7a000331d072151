"""Takes an agent's report: decides whether it counts, stores it, and answers with the host's tasks."""

import logging
from collections.abc import Sequence

import sqlalchemy as sa
from oslo_config import cfg

from accelsvc.common import clock
from accelsvc.conductor import reported_devices
from accelsvc.conductor.reported_devices import DeviceEvent
from accelsvc.db import bindings, devices, reports
from accelsvc.db.engine import Database
from accelsvc.model import obstacles, report_changes
from accelsvc.model.devices import StoredDevice
from accelsvc.model.host import ReportState, is_recent
from accelsvc.rpc.notifier import Notifier
from accelsvc.rpc.wire import Reply, Report

LOG = logging.getLogger(__name__)


class Intake:
    def __init__(self, conf: cfg.ConfigOpts, db: Database, notifier: Notifier) -> None:
        self._conf, self._db, self._notifier = conf, db, notifier

    def report(self, report: Report) -> Reply:
        for result in report.results:
            if result.error:
                LOG.warning("Host %s has not finished the task %s: %s", report.host, result.uuid, result.error)
        if report.inventory is None and not report.succeeded:
            return self._db.run(self._heartbeat, report)
        reply, events = self._db.transact(self._store, report)
        for event in events:
            self._announce(report.host, event)
        if not (reply.resend or reply.refusal):
            self._notifier.wake()
        return reply

    def _heartbeat(self, conn: sa.Connection, report: Report) -> Reply:
        """It says only that nothing has changed, so it counts whatever its generation."""
        host = reports.state(conn, report.host)
        if host is None:
            return Reply(resend=True)
        if refusal := self._refuse_duplicate(conn, host, report):
            return refusal
        if host.digest != report.digest or not reports.accept(conn, host, report.boot_id, report.digest):
            return Reply(host.report_generation, resend=True)
        return _accepted(conn, host)

    def _store(self, conn: sa.Connection, report: Report) -> tuple[Reply, list[DeviceEvent]]:
        """Store a report that has an inventory or finished tasks, unless a newer one was accepted before it."""
        inventory = report.inventory and report_changes.without_defects(report.inventory)
        root_names = (inventory.root_names if inventory else ()) or (report.host,)
        host = reports.state(conn, report.host)
        if host is None:
            if inventory is None:
                return Reply(resend=True), []
            host = reports.add_host(conn, report.host, root_names)
        if refusal := self._refuse_duplicate(conn, host, report):
            return refusal, []
        is_next = report.report_generation == host.report_generation
        is_whole = inventory is not None or report.digest == host.digest
        if not (is_next and is_whole and reports.accept(conn, host, report.boot_id, report.digest)):
            return Reply(host.report_generation, resend=True), []

        stored = devices.of_host(conn, host.id)
        scanned = inventory.devices if inventory else [device.facts for device in stored]
        cleaned, events = reported_devices.really_clean(stored, report.succeeded, scanned), []
        if inventory is None:
            reported_devices.mark_clean(conn, cleaned)
        else:
            before = reports.store_host(conn, host.id, inventory, root_names)
            events = reported_devices.store(conn, before, report_changes.compare(stored, inventory), cleaned)
        return _accepted(conn, host, stored), events

    def _refuse_duplicate(self, conn: sa.Connection, host: ReportState, report: Report) -> Reply | None:
        """Another boot id is a reboot if the last one has missed a report, and otherwise a second machine."""
        patience = min(1.5 * report.interval, self._conf.conductor.host_down_after)
        if host.boot_id in (None, report.boot_id) or not is_recent(host.last_seen_at, patience, clock.now()):
            return None
        reports.note_duplicate_agent(conn, host.id)
        return Reply(refusal=f"another machine, or this one before its reboot, has just reported as {report.host}")

    def _announce(self, host: str, event: DeviceEvent) -> None:
        facts = event.facts
        LOG.info("Host %s: device %s %s: %s", host, facts.address, event.action, facts.reason or facts.health)
        payload = {"uuid": event.uuid, "address": facts.address, "health": facts.health, "reason": facts.reason}
        self._notifier.notify(f"device.{event.action}", payload | {"host": host})


def _accepted(conn: sa.Connection, host: ReportState, stored: Sequence[StoredDevice] = ()) -> Reply:
    return Reply(
        host.report_generation + 1,
        cleanups=bindings.cleanups(conn, host.id),
        held=tuple(device.facts.address for device in stored if device.has_guests),
        held_places=tuple({b.place: None for device in stored for b in device.bindings if b.state.may_have_guest}),
        nova_attaches_unmanaged=obstacles.has_our_driver(host.root_traits),
    )
