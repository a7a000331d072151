"""Storing what is taken over from Cyborg, many rows to a statement."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from accelsvc.common import clock
from accelsvc.db import devices as device_queries
from accelsvc.db import tables
from accelsvc.db.engine import chunks

Values = dict[str, Any]


@dataclass
class Batch:
    """Rows that are stored together. As ids are not known yet, a row names what it belongs to by another key."""

    profiles: list[Values] = field(default_factory=list)
    hosts: list[Values] = field(default_factory=list)
    devices: list[tuple[str, Values]] = field(default_factory=list)  # with the host's name
    deployables: list[tuple[str, Values]] = field(default_factory=list)  # with the device's UUID
    attributes: list[tuple[str, Values]] = field(default_factory=list)  # with the deployable's UUID
    arqs: list[Values] = field(default_factory=list)
    bindings: list[Values] = field(default_factory=list)
    also_imported: list[str] = field(default_factory=list)  # the UUIDs of what needs no row
    changed_hosts: list[int] = field(default_factory=list)  # that exist already

    def __len__(self) -> int:
        return len(self.devices) + len(self.arqs)


def imported(conn: sa.Connection) -> set[str]:
    return set(conn.scalars(sa.select(tables.imported.c.uuid)))


def binding_uuids(conn: sa.Connection, uuids: Sequence[str]) -> set[str]:
    """Those of them that are taken."""
    return set(_ids(conn, tables.bindings.c.uuid, uuids))


def store(conn: sa.Connection, batch: Batch) -> None:
    rows = [*batch.profiles, *batch.arqs, *(row for _, row in batch.deployables)]
    uuids = [*batch.also_imported, *(row["uuid"] for row in rows)]
    # First, so that of two imports at once, one fails before it has written anything else.
    _insert(conn, tables.imported, [{"uuid": uuid} for uuid in uuids])
    for host_id in batch.changed_hosts:
        # Its agent is asked for its whole inventory again.
        conn.execute(tables.hosts.update().where(tables.hosts.c.id == host_id).values(digest=None, deleted=False))
        device_queries.touch_host(conn, host_id)
    now = clock.now()
    _insert(conn, tables.profiles, batch.profiles)
    _insert(conn, tables.hosts, [row | {"verify_at": now, "busy_until": now, "created_at": now} for row in batch.hosts])
    devices = [(host, row | device_queries.columns(row["facts"]) | {"dirty_since": now}) for host, row in batch.devices]
    _insert_under(conn, tables.devices.c.host_id, tables.hosts.c.name, devices)
    _insert_under(conn, tables.deployables.c.device_id, tables.devices.c.uuid, batch.deployables)
    _insert_under(conn, tables.attributes.c.deployable_id, tables.deployables.c.uuid, batch.attributes)
    bindings = [(row["device_uuid"], row) for row in batch.bindings]
    _insert_under(conn, tables.bindings.c.device_id, tables.devices.c.uuid, bindings)
    _insert(conn, tables.arqs, batch.arqs)


def _insert(conn: sa.Connection, table: sa.Table, rows: Sequence[Values]) -> None:
    for some in chunks(rows):
        conn.execute(table.insert(), some)


def _insert_under(
    conn: sa.Connection, reference: sa.Column[Any], key: sa.Column[Any], rows: Sequence[tuple[str, Values]]
) -> None:
    ids = _ids(conn, key, list({parent for parent, _ in rows}))
    _insert(conn, reference.table, [row | {reference.name: ids[parent]} for parent, row in rows])


def _ids(conn: sa.Connection, key: sa.Column[Any], values: Sequence[str]) -> dict[str, int]:
    select = sa.select(key, key.table.c.id).where(key.in_(sa.bindparam("values", expanding=True)))
    return {row[0]: row[1] for some in chunks(values) for row in conn.execute(select, {"values": some})}
