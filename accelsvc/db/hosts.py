"""Hosts: what their agents last said, and what operators ask of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from oslo_db import exception as db_error

from accelsvc.common import clock
from accelsvc.db import devices as device_queries
from accelsvc.db import paging
from accelsvc.db.engine import Row, Stale
from accelsvc.db.tables import devices, hosts
from accelsvc.model.errors import Conflict, NotFound
from accelsvc.model.inventory import Health

c = hosts.c
_NAMED = hosts.select().where(c.name == sa.bindparam("name"))
_AGENT = sa.select(c.id, c.machine, c.turn, c.digest, c.last_seen_at).where(c.name == sa.bindparam("name"))
_ONE = c.id == sa.bindparam("host")
_GET, _UPDATE = hosts.select().where(_ONE), hosts.update().where(_ONE)
_TAKE_TURN = _UPDATE.where(c.turn == sa.bindparam("last_turn"))


def agent(conn: sa.Connection, name: str) -> Row | None:
    return conn.execute(_AGENT, {"name": name}).first()


def take_turn(conn: sa.Connection, host: Row, machine: str, **values: Any) -> bool:
    """Accept a report, unless another was accepted since `host` was read. This also locks the host."""
    accepted = {"turn": host.turn + 1, "machine": machine, "last_seen_at": clock.now()}
    return bool(conn.execute(_TAKE_TURN, {"host": host.id, "last_turn": host.turn} | accepted | values).rowcount)


def hold_reports(conn: sa.Connection, device_id: int) -> None:
    """Lock a device's host, as a report does before it reads the devices that it will not look at again."""
    if host_id := conn.scalar(sa.select(devices.c.host_id).where(devices.c.id == device_id)):
        conn.execute(_UPDATE.values(turn=c.turn + 1), {"host": host_id})  # Galera sees only a row that changes


def add(conn: sa.Connection, name: str, root_names: Sequence[str]) -> Row:
    """A new host, or the imported one that has this root and whose agent's name was only a guess."""
    imported = conn.scalar(sa.select(c.id).where(c.root_name.in_(root_names), c.last_seen_at.is_(None)))
    now = clock.now()
    row = {
        "name": name,
        "hostname": root_names[0],
        "root_names": root_names,
        "verify_at": now,
        "busy_until": now,
        "created_at": now,
    }
    try:
        if imported:
            update(conn, imported, name=name)
        else:
            conn.execute(hosts.insert(), row)
    except db_error.DBDuplicateEntry:
        raise Stale from None
    return conn.execute(_NAMED, {"name": name}).one()


def by_id(conn: sa.Connection, host_id: int) -> Row | None:
    return conn.execute(_GET, {"host": host_id}).first()


def update(conn: sa.Connection, /, host_id: int, **values: Any) -> None:
    conn.execute(_UPDATE, {"host": host_id} | values)


def listing(
    conn: sa.Connection, up_since: datetime, filters: Mapping[str, object], page: paging.Page = paging.ALL
) -> Sequence[Row]:
    own = devices.c.host_id == c.id
    state = sa.case((c.last_seen_at >= up_since, "up"), else_="down")
    select = sa.select(
        hosts,
        state.label("state"),
        (c.rival_seen_at >= up_since).label("has_rival"),
        sa.exists().where(own, devices.c.dirty_since.is_not(None)).label("dirty"),
        sa.select(sa.func.count()).where(own).scalar_subquery().label("devices"),
    ).where(~c.deleted)
    return paging.fetch(conn, paging.matching(select, {"name": c.name, "state": state}, filters), page, c.name)


def get(conn: sa.Connection, name: str) -> Row:
    """By its agent's name, or else by its root's, which is the name that devices and ARQs show."""
    rows = conn.execute(hosts.select().where((c.name == name) | (c.root_name == name), ~c.deleted)).all()
    if not rows:
        raise not_found(name)
    return min(rows, key=lambda row: row.name != name)


def not_found(name: str) -> NotFound:
    return NotFound(f"host {name} was not found")


def problems(row: Row) -> list[str]:
    """Of a row from `listing`."""
    rival = ["a second machine reports under this host's name, and is refused"] if row.has_rival else []
    return [*row.agent_problems, *row.problems, *rival]


def set_disabled(conn: sa.Connection, name: str, reason: str | None) -> Row:
    host = get(conn, name)
    update(conn, host.id, disabled=reason)
    device_queries.touch_host(conn, host.id)
    return host


def ask_for_rescan(conn: sa.Connection, name: str) -> Row:
    host = get(conn, name)
    update(conn, host.id, digest=None, verify_at=clock.now())
    return host


def mark_deleted(conn: sa.Connection, name: str) -> Row:
    """The reconciler removes its providers, then the rows. A report from its agent brings it back."""
    host = get(conn, name)
    update(conn, host.id, deleted=True, digest=None, machine=None, verify_at=clock.now())
    device_queries.touch_host(conn, host.id)
    stored = device_queries.of_host(conn, host.id)
    if bound := sum(len(device.bound) for device in stored):
        raise Conflict(f"host {host.name} has {bound} bound accelerator requests")
    if used := [device.facts.address for device in stored if any(hold.one_time for hold in device.holds)]:
        raise Conflict(f"host {host.name} would lose the one_time_use mark of {', '.join(used)}; clear that first")
    for device in stored:
        facts = replace(device.facts, health=Health.MISSING, reason="its host was deleted")
        device_queries.set_facts(conn, device, facts, adopted=False)
    return host


def delete_if_empty(conn: sa.Connection, host_id: int) -> None:
    """The row of a disabled host stays, idle and hidden, so that it is still disabled if it comes back."""
    gone = (c.id == host_id) & c.deleted & ~sa.exists().where(devices.c.host_id == host_id)
    conn.execute(hosts.delete().where(gone, c.disabled.is_(None)))
    conn.execute(hosts.update().where(gone).values(root_name=None, root_uuid=None, verify_at=datetime.max))


def claim_root(conn: sa.Connection, host_id: int, name: str, uuid: str) -> str | None:
    """Returns the name of the host that has this root already."""
    holder: str | None = conn.scalar(sa.select(c.name).where(c.root_name == name, c.id != host_id))
    try:
        update(conn, host_id, hostname=name, root_name=None if holder else name, root_uuid=None if holder else uuid)
    except db_error.DBDuplicateEntry:
        raise Stale from None
    return holder
