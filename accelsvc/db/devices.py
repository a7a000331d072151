"""Devices. A device's row is also the lock on its places: see `touch`."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import NAMESPACE_URL, uuid5

import sqlalchemy as sa

from accelsvc.common import clock, context
from accelsvc.db import bindings, deployables, paging
from accelsvc.db.engine import Row
from accelsvc.db.tables import devices, hosts
from accelsvc.model.errors import NotFound
from accelsvc.model.inventory import Device, Health
from accelsvc.model.records import StoredDevice

c = devices.c
# Built once, as a bind uses it.
TOUCH = devices.update().values(
    revision=c.revision + 1,
    dirty_since=sa.func.coalesce(c.dirty_since, sa.bindparam("now", type_=c.dirty_since.type)),
    request_id=sa.bindparam("request"),
)
_TOUCH_ONE = TOUCH.where(c.id == sa.bindparam("device"))
DISABLED = sa.func.coalesce(c.disabled, hosts.c.disabled).label("disabled")
_STATE = (c.revision, c.facts, c.blocked, c.replaced, c.adopted, c.dirty_since, c.missing_since, c.request_id)
_OF_HOST = (
    sa.select(c.id, c.uuid, DISABLED, *_STATE)
    .select_from(devices.join(hosts))
    .where(c.host_id == sa.bindparam("host"))
    .order_by(c.id)
)
# An outer join, and a test that NULL passes, make MySQL read a page in order and not sort the whole table.
_LISTED = (
    sa.select(c.id, c.uuid, DISABLED, c.type, c.vendor_id, c.product_id, c.model, c.address, c.driver)
    .add_columns(hosts.c.hostname, c.created_at, c.updated_at)
    .select_from(devices.outerjoin(hosts))
    .where(hosts.c.deleted.is_not(True))
)
_KEYS = {
    "uuid": c.uuid,
    "type": c.type,
    "vendor": c.vendor_id,
    "model": c.model,
    "address": c.address,
    "hostname": hosts.c.hostname,
    "host": hosts.c.name,
    "status": sa.case((DISABLED.is_(None), "enabled"), else_="maintaining"),
    "created_at": c.created_at,
    "updated_at": sa.func.coalesce(c.updated_at, c.created_at),
}


def touch_parameters() -> dict[str, object]:
    return {"now": clock.now(), "request": context.request_id()}


def touch(conn: sa.Connection, /, device_id: int, **values: Any) -> None:
    """Lock the device and mark it for the reconciler. Do this before any change to its places.

    It is a write, not SELECT FOR UPDATE, because Galera finds conflicts only between written rows.
    """
    conn.execute(_TOUCH_ONE, touch_parameters() | values | {"device": device_id})


def touch_host(conn: sa.Connection, host_id: int) -> None:
    # One by one and in order, as everyone else locks them.
    for device_id in conn.scalars(sa.select(c.id).where(c.host_id == host_id).order_by(c.id)).all():
        touch(conn, device_id)


def listing(
    conn: sa.Connection, filters: Mapping[str, object], page: paging.Page = paging.ALL, up_since: datetime | None = None
) -> Sequence[Row]:
    """With `up_since`, before which a host counts as silent, the rows have their health and suit `stored`."""
    select, keys = _LISTED, _KEYS
    if up_since:
        health = sa.case(
            (hosts.c.last_seen_at.is_(None) | (hosts.c.last_seen_at < up_since), Health.UNKNOWN.value),
            ((c.health == Health.OK.value) & c.blocked.is_not(None), Health.BLOCKED.value),
            else_=c.health,
        )
        select = select.add_columns(*_STATE, hosts.c.name.label("host"), health.label("health"))
        keys = keys | {"health": health}
    return paging.fetch(conn, paging.matching(select, keys, filters), page, c.uuid, keys)


def get(conn: sa.Connection, uuid: str, up_since: datetime | None = None) -> Row:
    for row in listing(conn, {"uuid": uuid}, up_since=up_since):
        return row
    raise NotFound(f"device {uuid} was not found")


def of_host(conn: sa.Connection, host_id: int) -> list[StoredDevice]:
    return stored(conn, conn.execute(_OF_HOST, {"host": host_id}).all(), published=True)


def stored(conn: sa.Connection, rows: Sequence[Row], published: bool = False) -> list[StoredDevice]:
    """Without `published`, the deployables lack their traits and what Placement holds, which no count needs."""
    ids = [row.id for row in rows]
    parts, holds = deployables.of(conn, ids, published), bindings.holds(conn, ids)
    return [
        StoredDevice(
            row.id,
            row.uuid,
            row.revision,
            row.facts,
            row.disabled,
            row.blocked,
            row.replaced,
            row.adopted,
            row.dirty_since is not None,
            row.missing_since,
            row.request_id,
            tuple(parts[row.id]),
            tuple(holds[row.id]),
        )
        for row in rows
    ]


def add(conn: sa.Connection, host_id: int, host_name: str, facts: Device) -> tuple[int, str]:
    # Derived, so that a device has the same UUID however long it was away.
    uuid = str(uuid5(NAMESPACE_URL, "accelsvc:" + "/".join((host_name, *facts.identity))))
    now = clock.now()
    row = columns(facts) | {"uuid": uuid, "host_id": host_id, "created_at": now, "dirty_since": now}
    key = conn.execute(devices.insert(), row).inserted_primary_key
    assert key
    return key[0], uuid


def set_facts(conn: sa.Connection, device: StoredDevice, facts: Device, **values: Any) -> None:
    now = clock.now()
    missing_since = (device.missing_since or now) if facts.health is Health.MISSING else None
    touch(conn, device.id, **columns(facts), missing_since=missing_since, updated_at=now, **values)


def set_disabled(conn: sa.Connection, uuid: str, reason: str | None) -> Row:
    """A reason of None enables it."""
    row = get(conn, uuid)
    touch(conn, row.id, disabled=reason, updated_at=clock.now())
    return row


def lock_unchanged(conn: sa.Connection, device: StoredDevice) -> bool:
    """Lock the device, if it is still as it was read."""
    unchanged = _TOUCH_ONE.where(c.revision == device.revision)
    return bool(conn.execute(unchanged, touch_parameters() | {"device": device.id}).rowcount)


def mark_synced(conn: sa.Connection, synced: Collection[StoredDevice]) -> None:
    """Placement shows these as they were read. One that has changed since stays marked, or is again."""
    for device in synced:
        mark = sa.case((c.revision == device.revision, sa.null()), else_=sa.func.coalesce(c.dirty_since, clock.now()))
        conn.execute(devices.update().where(c.id == device.id).values(dirty_since=mark))


def delete(conn: sa.Connection, device_id: int) -> None:
    conn.execute(devices.delete().where(c.id == device_id))


def columns(facts: Device) -> dict[str, Any]:
    return {
        "facts": facts,
        "address": facts.address,
        "vendor_id": facts.vendor_id,
        "product_id": facts.product_id,
        "driver": facts.driver,
        "type": facts.type,
        "model": facts.model[:255],
        "health": facts.health.value,
    }
