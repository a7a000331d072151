"""What a host's row says of its agent's reports."""

from collections.abc import Sequence

import sqlalchemy as sa
from oslo_db import exception as db_error

from accelsvc.common import clock
from accelsvc.db import hosts as host_queries
from accelsvc.db.engine import Stale
from accelsvc.db.hosts import UPDATE
from accelsvc.db.records import columns_of
from accelsvc.db.tables import devices, hosts
from accelsvc.model.host import Host, ReportState
from accelsvc.model.inventory import HostReport

c = hosts.c
_STATE = sa.select(*columns_of(ReportState, hosts)).where(c.name == sa.bindparam("name"))
_ACCEPT = UPDATE.where(c.report_generation == sa.bindparam("last_generation"))


def state(conn: sa.Connection, host_name: str) -> ReportState | None:
    row = conn.execute(_STATE, {"name": host_name}).first()
    return ReportState(*row) if row else None


def add_host(conn: sa.Connection, name: str, root_names: Sequence[str]) -> ReportState:
    """A new host, or the imported one that has this root and whose agent's name was only a guess."""
    imported = conn.scalar(sa.select(c.id).where(c.root_name.in_(root_names), c.last_seen_at.is_(None)))
    times = dict.fromkeys(("verify_at", "busy_until", "created_at"), clock.now())
    try:
        if imported:
            conn.execute(UPDATE, {"host": imported, "name": name})
        else:
            conn.execute(hosts.insert(), {"name": name, "hostname": root_names[0], "root_names": root_names} | times)
    except db_error.DBDuplicateEntry:
        raise Stale from None
    return ReportState(*conn.execute(_STATE, {"name": name}).one())


def accept(conn: sa.Connection, read: ReportState, boot_id: str, digest: str) -> bool:
    """Count a report, unless another was accepted since the state was read. This also locks the host."""
    values = {
        "host": read.id,
        "last_generation": read.report_generation,
        "report_generation": read.report_generation + 1,
        "boot_id": boot_id,
        "last_seen_at": clock.now(),
    }
    # A heartbeat is no transaction, and must not undo a request for a rescan that came since the read.
    return bool(conn.execute(_ACCEPT, values | ({"digest": digest} if digest != read.digest else {})).rowcount)


def note_duplicate_agent(conn: sa.Connection, host_id: int) -> None:
    conn.execute(UPDATE, {"host": host_id, "duplicate_agent_seen_at": clock.now()})


def store_host(conn: sa.Connection, host_id: int, report: HostReport, root_names: tuple[str, ...]) -> Host:
    """Store what a report says of the host itself, and return the host as it was."""
    host = host_queries.by_id(conn, host_id)
    assert host
    values = {
        "host": host_id,
        "deleted": False,
        "root_names": root_names,
        "agent_problems": report.problems,
        "agent_version": report.agent_version[:64],
        "file_digest": report.file_digest[:128],
    }
    is_same = root_names == host.root_names and not host.deleted
    conn.execute(UPDATE, values | ({} if is_same else {"verify_at": clock.now()}))
    return host


def lock_host_of(conn: sa.Connection, device_id: int) -> None:
    """Wait for a report that is being stored, and keep out the next.

    A report reads the host's devices once and locks only those that it changes, so whoever deletes a device or
    changes its deployables must hold this lock too.
    """
    if host_id := conn.scalar(sa.select(devices.c.host_id).where(devices.c.id == device_id)):
        # Galera finds a conflict only on a row that changes.
        conn.execute(UPDATE.values(report_generation=c.report_generation + 1), {"host": host_id})
