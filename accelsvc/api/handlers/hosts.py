"""/hosts"""

import logging
from typing import Literal

import sqlalchemy as sa
from msgspec import UNSET, Struct

from accelsvc.api.call import Call
from accelsvc.api.fields import NO_REASON, NextLinks, Paged, Reason
from accelsvc.common import clock
from accelsvc.db import hosts
from accelsvc.db.engine import Row

LOG = logging.getLogger(__name__)


class HostQuery(Paged, frozen=True):
    state: Literal["up", "down"] | None = None


class Host(Struct):
    name: str  # its agent's
    hostname: str  # its root provider's
    root_provider_uuid: str | None
    state: Literal["up", "down"]
    status: Literal["enabled", "maintaining"]
    reason: str | None
    last_seen_at: str | None
    placement_synced: bool
    problems: list[str]
    devices: int
    agent_version: str | None
    file_digest: str | None


class Hosts(Struct):
    hosts: list[Host]
    hosts_links: NextLinks = UNSET


def index(call: Call, query: HostQuery) -> Hosts:
    """List hosts."""
    rows = call.db.run(hosts.listing, call.up_since, {"state": query.state}, query.page)
    return Hosts([_view(row) for row in rows], query.next_links(call, "hosts", [row.name for row in rows]))


def show(call: Call, name: str) -> Host:
    """Show a host, by the name of its agent or of its root provider."""
    return call.db.run(find, call, name)


def rescan(call: Call, name: str) -> None:
    """Have the agent scan and report in full, and the conductor compare the host with Placement."""
    call.notifier.wake(agents=[call.db.transact(hosts.ask_for_rescan, name).name])


def disable(call: Call, name: str, body: Reason = NO_REASON) -> None:
    """Take all devices of a host out of use, also those found later. Their guests stay."""
    _announce(call, "disable", call.db.transact(hosts.set_disabled, name, body.reason or ""), body)


def enable(call: Call, name: str) -> None:
    """Put a host back in use. A device that was disabled by itself stays so."""
    _announce(call, "enable", call.db.transact(hosts.set_disabled, name, None), NO_REASON)


def delete(call: Call, name: str) -> None:
    """Forget a host, its devices and their providers. It comes back if its agent reports again."""
    _announce(call, "delete", call.db.transact(hosts.mark_deleted, name), NO_REASON)


def find(conn: sa.Connection, call: Call, name: str) -> Host:
    for row in hosts.listing(conn, call.up_since, {"name": hosts.get(conn, name).name}):
        return _view(row)
    raise hosts.not_found(name)


def _view(row: Row) -> Host:
    return Host(
        name=row.name,
        hostname=row.hostname,
        root_provider_uuid=row.root_uuid,
        state=row.state,
        status="enabled" if row.disabled is None else "maintaining",
        reason=row.disabled or None,
        last_seen_at=row.last_seen_at and clock.text(row.last_seen_at),
        placement_synced=bool(row.synced and not row.dirty),
        problems=hosts.problems(row),
        devices=row.devices,
        agent_version=row.agent_version,
        file_digest=row.file_digest,
    )


def _announce(call: Call, action: str, row: Row, body: Reason) -> None:
    call.notifier.wake()
    facts = {"host": row.name, "hostname": row.hostname, "reason": body.reason}
    call.notifier.notify(f"host.{action}", facts)
    LOG.warning("Host %s by %s: %s", action, call.who, facts)
