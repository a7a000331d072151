"""What only the commands of accelsvc-manage ask."""

from collections.abc import Sequence

import sqlalchemy as sa

from accelsvc.db.engine import Row
from accelsvc.db.tables import bindings, deployables, devices, hosts
from accelsvc.model.records import HoldState

c = bindings.c
_BOUND_ON = (
    sa.select(c.uuid, c.arq_uuid, c.instance_uuid, c.rp_uuid, c.hostname, c.check_at, c.orphan_since)
    .join_from(devices, bindings, c.device_id == devices.c.id)
    .where(devices.c.host_id == sa.bindparam("host"), c.slot.is_not(None), c.state == HoldState.BOUND.value)
)


def all_hosts(conn: sa.Connection) -> Sequence[Row]:
    return conn.execute(hosts.select().order_by(hosts.c.name)).all()


def bound_on(conn: sa.Connection, host_id: int) -> Sequence[Row]:
    return conn.execute(_BOUND_ON, {"host": host_id}).all()


def provider_uuids(conn: sa.Connection) -> set[str]:
    return set(conn.scalars(sa.select(deployables.c.rp_uuid)))


def holder_of_root(conn: sa.Connection, root_name: str) -> str | None:
    name: str | None = conn.scalar(sa.select(hosts.c.name).where(hosts.c.root_name == root_name))
    return name
