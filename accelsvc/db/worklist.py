"""The reconciler's work list: which hosts are due, and which conductor has each in hand."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from accelsvc.common import clock
from accelsvc.db import hosts as host_queries
from accelsvc.db.engine import Row
from accelsvc.db.tables import devices, hosts

c = hosts.c
_UPDATE = hosts.update().where(c.id == sa.bindparam("host"))
_IDLE = c.busy_until <= sa.bindparam("now")
_LEASE = _UPDATE.where(_IDLE)
_CHANGED = (
    sa.select(devices.c.host_id)
    .join_from(devices, hosts)
    .where(devices.c.dirty_since.is_not(None), _IDLE)
    .order_by(devices.c.dirty_since)
    .limit(sa.bindparam("limit", type_=sa.Integer))
)
_TO_VERIFY = (
    sa.select(c.id)
    .where(c.verify_at <= sa.bindparam("now"), _IDLE)
    .order_by(c.verify_at)
    .limit(sa.bindparam("limit", type_=sa.Integer))
)
_NEXT = sa.bindparam("next", type_=c.verify_at.type)
_FINISH = _UPDATE.values(
    # If a request or another conductor has set a time meanwhile, the earlier of the two stands.
    verify_at=sa.case(((c.verify_at == sa.bindparam("was")) | (c.verify_at > _NEXT), _NEXT), else_=c.verify_at)
)


def due(conn: sa.Connection, limit: int) -> list[int]:
    """Hosts to reconcile: first those that changed, then those whose verification is due."""
    values = {"now": clock.now(), "limit": limit}
    changed = conn.scalars(_CHANGED, values | {"limit": 8 * limit}).all()
    return list(dict.fromkeys([*changed, *conn.scalars(_TO_VERIFY, values)]))[:limit]


def lease(conn: sa.Connection, host_id: int, seconds: float) -> Row | None:
    """Keep other conductors off this host for a while."""
    taken = conn.execute(_LEASE, {"host": host_id, "now": clock.now(), "busy_until": clock.after(seconds)}).rowcount
    return host_queries.by_id(conn, host_id) if taken else None


def end_lease(conn: sa.Connection, /, host: Row, verify_at: datetime, **values: Any) -> None:
    conn.execute(_FINISH, {"host": host.id, "was": host.verify_at, "next": verify_at} | values)
