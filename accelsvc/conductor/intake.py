"""Takes an agent's report: decides whether it counts, stores it, and answers with the clean-up work."""

import logging

import sqlalchemy as sa
from oslo_config import cfg

from accelsvc.common import clock
from accelsvc.conductor import inventory as inventory_changes
from accelsvc.conductor.inventory import Change
from accelsvc.db import bindings, devices, hosts
from accelsvc.db.engine import Database, Row
from accelsvc.model.inventory import HostReport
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
        reply, changes = self._db.transact(self._news, report)
        for change in changes:
            LOG.info(
                "Host %s: device %s %s: %s", report.host, change.address, change.event, change.reason or change.health
            )
            self._notifier.notify(f"device.{change.event}", change.payload(report.host))
        if not (reply.resend or reply.refusal):
            self._notifier.wake()
        return reply

    def _heartbeat(self, conn: sa.Connection, report: Report) -> Reply:
        """It says only that nothing has changed, so it does no harm out of turn."""
        host = hosts.agent(conn, report.host)
        if host is None:
            return Reply(resend=True)
        if refusal := self._refusal(conn, host, report):
            return refusal
        if host.digest != report.digest or not hosts.take_turn(conn, host, report.boot_id):
            return Reply(host.turn, resend=True)
        return Reply(host.turn + 1, cleanups=bindings.cleanups(conn, host.id))

    def _news(self, conn: sa.Connection, report: Report) -> tuple[Reply, list[Change]]:
        host, inventory = hosts.agent(conn, report.host), report.inventory
        if host is None:
            if inventory is None:
                return Reply(resend=True), []
            host = hosts.add(conn, report.host, inventory.root_names or (report.host,))
        if refusal := self._refusal(conn, host, report):
            return refusal, []
        in_turn = report.report_generation == host.turn and (inventory is not None or report.digest == host.digest)
        if not (in_turn and hosts.take_turn(conn, host, report.boot_id, digest=report.digest)):
            return Reply(host.turn, resend=True), []

        stored = devices.of_host(conn, host.id)
        # Nova may have created the mdev between the cleaning and the scan.
        found = inventory.devices if inventory else [device.facts for device in stored]
        if cleaned := report.succeeded - {occupant.uuid for device in found for occupant in device.occupants}:
            for device in stored:
                if cleaned.intersection(hold.uuid for hold in device.holds):
                    devices.touch(conn, device.id)
            bindings.mark_clean(conn, [hold.uuid for device in stored for hold in device.holds if hold.uuid in cleaned])
        changes = []
        if inventory is not None:
            changes = inventory_changes.store(conn, _store_host(conn, host.id, report, inventory), stored, inventory)
        held = (d.facts.address for d in stored if d.bound)
        return Reply(host.turn + 1, cleanups=bindings.cleanups(conn, host.id), held=tuple(held)), changes

    def _refusal(self, conn: sa.Connection, host: Row, report: Report) -> Reply | None:
        """Another boot id is a reboot if the last one has missed a report, and else a second machine."""
        patience = min(1.5 * report.interval, self._conf.conductor.host_down_after)
        if host.machine in (None, report.boot_id) or host.last_seen_at < clock.after(-patience):
            return None
        hosts.update(conn, host.id, rival_seen_at=clock.now())
        return Reply(refusal=f"another machine, or this one before its reboot, has just reported as {report.host}")


def _store_host(conn: sa.Connection, host_id: int, report: Report, inventory: HostReport) -> Row:
    host = hosts.by_id(conn, host_id)
    assert host
    root_names = inventory.root_names or (report.host,)
    hosts.update(
        conn,
        host_id,
        deleted=False,
        root_names=root_names,
        agent_problems=inventory.problems,
        agent_version=inventory.agent_version[:64],
        file_digest=inventory.file_digest[:128],
        **({} if root_names == host.root_names and not host.deleted else {"verify_at": clock.now()}),
    )
    return host
