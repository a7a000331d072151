"""/hosts"""

import logging
from typing import Literal

from msgspec import UNSET, Struct

from accelsvc.api.call import Call
from accelsvc.api.fields import NO_REASON, NextLinks, Paged, Reason
from accelsvc.common import clock
from accelsvc.db import hosts
from accelsvc.model import host as records

LOG = logging.getLogger(__name__)


class HostQuery(Paged, frozen=True):
    state: Literal["up", "down"] | None = None


class Host(Struct):
    name: str  # its agent's
    hostname: str  # its root provider's
    machine_id: str | None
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
    found = list(map(view, call.db.run(hosts.statuses, call.host_down_after, {"state": query.state}, query.page)))
    return Hosts(found, query.next_links(call, "hosts", [host.name for host in found]))


def show(call: Call, name: str) -> Host:
    """Show a host, by the name of its agent or of its root provider."""
    return view(call.db.run(hosts.status, call.host_down_after, name))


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


def view(status: records.HostStatus) -> Host:
    host = status.host
    return Host(
        name=host.name,
        hostname=host.hostname,
        machine_id=host.machine_id,
        root_provider_uuid=host.root_uuid,
        state="up" if status.is_up else "down",
        status="enabled" if host.disabled is None else "maintaining",
        reason=host.disabled or None,
        last_seen_at=clock.text(host.last_seen_at) if host.last_seen_at else None,
        placement_synced=host.synced and not status.has_dirty_devices,
        problems=status.problems,
        devices=status.devices,
        agent_version=host.agent_version,
        file_digest=host.file_digest,
    )


def _announce(call: Call, action: str, host: records.Host, body: Reason) -> None:
    call.notifier.wake()
    facts = {"host": host.name, "hostname": host.hostname, "reason": body.reason}
    call.notifier.notify(f"host.{action}", facts)
    LOG.warning("Host %s by %s: %s", action, call.who, facts)
