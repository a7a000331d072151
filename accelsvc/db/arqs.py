"""Accelerator requests: making, finding and releasing them. Binding is in `binder`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import uuid4

import sqlalchemy as sa
from oslo_db import exception as db_error

from accelsvc.common import clock
from accelsvc.db import bindings as binding_queries
from accelsvc.db import devices as device_queries
from accelsvc.db import paging
from accelsvc.db.engine import Row, Stale, chunks
from accelsvc.db.tables import arqs, bindings, devices, hosts, profiles
from accelsvc.model.errors import NotFound
from accelsvc.model.profiles import arq_count

INITIAL, BOUND, UNBOUND = "Initial", "Bound", "Unbound"

c = arqs.c
# Outer joins keep MySQL from starting at the small table and reading all of the large one.
_WITH_BINDING = arqs.outerjoin(bindings, bindings.c.uuid == c.binding_uuid).outerjoin(
    devices, devices.c.id == bindings.c.device_id
)
_SHOWN = (
    sa.select(c.uuid, c.state, profiles.c.name.label("profile_name"), c.group_id, c.project_id, c.instance_uuid)
    .add_columns(bindings.c.hostname, bindings.c.rp_uuid, c.binding_uuid, bindings.c.handle_type)
    .add_columns(bindings.c.handle_info, devices.c.replaced, c.created_at, c.updated_at)
    .select_from(_WITH_BINDING.outerjoin(profiles))
)
_OF_INSTANCE = c.instance_uuid == sa.bindparam("instance")
_CHOSEN = c.uuid.in_(sa.bindparam("uuids", expanding=True))
_SHOWN_OF_INSTANCE = _SHOWN.where(_OF_INSTANCE).order_by(c.id)
_HELD = (
    sa.select(c.uuid, c.project_id, c.binding_uuid, bindings.c.device_id, bindings.c.needs_cleaning)
    .add_columns(hosts.c.name.label("host"))
    .select_from(_WITH_BINDING.outerjoin(hosts))
)
_HELD_OF_INSTANCE, _HELD_CHOSEN = _HELD.where(_OF_INSTANCE), _HELD.where(_CHOSEN)
# Matches an ARQ only if nobody has bound it anew since it was read.
_AS_READ = _CHOSEN & (c.binding_uuid.is_(None) | c.binding_uuid.in_(sa.bindparam("held", expanding=True)))
_DELETE = arqs.delete().where(_AS_READ)
_UNBIND = (
    arqs.update()
    .where(_AS_READ)
    .values(state=UNBOUND, binding_uuid=None, instance_uuid=None, updated_at=sa.bindparam("now"))
)
_INSERT = arqs.insert()


@dataclass(frozen=True, slots=True)
class Released:
    uuids: frozenset[str]
    hosts_to_clean: frozenset[str]


def create(conn: sa.Connection, profile: Row, project_id: str | None) -> list[dict[str, Any]]:
    shared = {"profile_id": profile.id, "project_id": project_id, "state": INITIAL, "created_at": clock.now()}
    rows = [
        shared | {"uuid": str(uuid4()), "group_id": index}
        for index, group in enumerate(profile.groups)
        for _ in range(arq_count(group))
    ]
    try:
        conn.execute(_INSERT, rows)
    except db_error.DBReferenceError:
        raise NotFound(f"device profile {profile.name} was not found") from None
    return rows


def of_instance(conn: sa.Connection, instance_uuid: str) -> Sequence[Row]:
    return conn.execute(_SHOWN_OF_INSTANCE, {"instance": instance_uuid}).all()


def listing(conn: sa.Connection, filters: Mapping[str, object], page: paging.Page = paging.ALL) -> Sequence[Row]:
    columns = dict(c.items()) | {"hostname": bindings.c.hostname, "rp_uuid": bindings.c.rp_uuid}
    return paging.fetch(conn, paging.matching(_SHOWN, columns, filters), page, c.uuid)


def held(conn: sa.Connection, uuids: Sequence[str]) -> list[Row]:
    """These ARQs, as `release` wants them."""
    return [row for some in chunks(uuids) for row in conn.execute(_HELD_CHOSEN, {"uuids": some})]


def release_instance(conn: sa.Connection, instance_uuid: str, keep: Collection[str] = ()) -> Released:
    rows = conn.execute(_HELD_OF_INSTANCE, {"instance": instance_uuid})
    return release(conn, [row for row in rows if row.uuid not in keep])


def release_binding(conn: sa.Connection, binding: Row) -> Released:
    """Delete its ARQ, unless that has been bound anew."""
    return release(conn, [row for row in held(conn, [binding.arq_uuid]) if row.binding_uuid == binding.uuid])


def release(conn: sa.Connection, rows: Sequence[Row], unbind: bool = False) -> Released:
    """Give up the places of these ARQs, and delete or unbind them. `rows` were read in this transaction."""
    bound = [row for row in rows if row.binding_uuid]
    uuids = [row.uuid for row in (bound if unbind else rows)]
    binding_uuids = [row.binding_uuid for row in bound]
    for device_id in sorted({row.device_id for row in bound}):
        device_queries.touch(conn, device_id)
    if bound:
        binding_queries.release(conn, binding_uuids)
    if uuids:
        values = {"uuids": uuids, "held": binding_uuids} | ({"now": clock.now()} if unbind else {})
        if conn.execute(_UNBIND if unbind else _DELETE, values).rowcount != len(uuids):
            raise Stale
    return Released(frozenset(uuids), frozenset(row.host for row in bound if row.needs_cleaning))


def expire(conn: sa.Connection, before: datetime, limit: int) -> int:
    """Delete ARQs that have been lying unbound since `before`."""
    idle = c.instance_uuid.is_(None) & (sa.func.coalesce(c.updated_at, c.created_at) < before)
    ids = conn.scalars(sa.select(c.id).where(idle).limit(limit)).all()
    return conn.execute(arqs.delete().where(c.id.in_(ids), idle)).rowcount if ids else 0
