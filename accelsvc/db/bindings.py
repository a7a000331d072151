"""The life of a bind after it is made: holding a place, clean-up, news, and the reaper's suspects.

Whoever changes a binding's state has locked its device.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import IntFlag
from typing import Any

import sqlalchemy as sa

from accelsvc.common import clock, context
from accelsvc.db.engine import Row, chunks
from accelsvc.db.tables import bindings, devices
from accelsvc.model.inventory import Cleanup
from accelsvc.model.records import Hold, HoldState

REMEMBER_SECONDS = 86400  # for which a released mdev that shows up is still ours to remove


class News(IntFlag):
    BOUND = 1
    RELEASED = 2


c = bindings.c
_HOLDING = c.slot.is_not(None)
_CHOSEN = c.uuid.in_(sa.bindparam("uuids", expanding=True))
# After the device, in the order of `Hold`'s fields.
_HOLDS = (
    sa.select(c.device_id, c.uuid, c.state, c.offer_key, c.place, c.slot, c.instance_uuid, c.rp_uuid, c.resource_class)
    .add_columns(c.handle_type, c.type_id, c.memory_mb, c.millicores, c.one_time, c.released_at, c.check_at)
    .where(c.device_id.in_(sa.bindparam("ids", expanding=True)), _HOLDING)
)
_CLEANUPS = (
    sa.select(c.uuid, c.driver, devices.c.address, c.place, c.handle_type, c.type_id, c.handle_info)
    .join_from(devices, bindings, c.device_id == devices.c.id)
    .where(devices.c.host_id == sa.bindparam("host"), _HOLDING, c.state == HoldState.CLEANING.value)
)
_ONCE_CLEAN = sa.case((c.one_time, HoldState.SPENT.value), else_=HoldState.DONE.value)
_RELEASE = (
    bindings.update()
    .where(_CHOSEN, c.state == HoldState.BOUND.value)
    .values(
        state=sa.case((c.needs_cleaning, HoldState.CLEANING.value), else_=_ONCE_CLEAN),
        slot=sa.case((c.needs_cleaning | c.one_time, c.slot)),
        # While it is being cleaned, this still says that Placement has it reserved.
        check_at=sa.case((c.needs_cleaning, c.check_at)),
        untold=c.untold + News.RELEASED.value,
        released_at=sa.bindparam("now"),
        request_id=sa.bindparam("request"),
    )
)


def holds(conn: sa.Connection, device_ids: Sequence[int]) -> dict[int, list[Hold]]:
    found: dict[int, list[Hold]] = defaultdict(list)
    for ids in chunks(device_ids):
        for device_id, uuid, state, *fields, check_at in conn.execute(_HOLDS, {"ids": ids}):
            found[device_id].append(Hold(uuid, HoldState(state), *fields, unallocated=check_at is not None))  # type: ignore[misc]
    return found


def holding(conn: sa.Connection, device_id: int) -> Sequence[Row]:
    return conn.execute(bindings.select().where(c.device_id == device_id, _HOLDING).order_by(c.id)).all()


def release(conn: sa.Connection, uuids: Sequence[str]) -> None:
    conn.execute(_RELEASE, {"uuids": uuids, "now": clock.now(), "request": context.request_id()})


def cleanups(conn: sa.Connection, host_id: int) -> tuple[Cleanup, ...]:
    return tuple(Cleanup(*row) for row in conn.execute(_CLEANUPS, {"host": host_id}))


def mark_clean(conn: sa.Connection, uuids: Sequence[str]) -> None:
    cleaning = bindings.update().where(_CHOSEN, c.state == HoldState.CLEANING.value)
    clean = cleaning.values(state=_ONCE_CLEAN, slot=sa.case((c.one_time, c.slot)), check_at=None)
    conn.execute(clean, {"uuids": uuids})


def lately_released(conn: sa.Connection, device_id: int, uuids: Sequence[str]) -> Sequence[Row]:
    """Those of these mdevs that we issued on this device and have already called clean."""
    select = sa.select(c.uuid, c.place, c.slot).where(
        _CHOSEN,
        c.device_id == device_id,
        c.state.in_([HoldState.DONE.value, HoldState.SPENT.value]),
        c.released_at > clock.after(-REMEMBER_SECONDS),
    )
    return [row for some in chunks(uuids) for row in conn.execute(select, {"uuids": some})]


def update(conn: sa.Connection, /, uuids: Collection[str], **values: Any) -> None:
    for some in chunks(list(uuids)):
        conn.execute(bindings.update().where(_CHOSEN).values(values), {"uuids": some})


def clear(conn: sa.Connection, device_id: int, force: bool) -> int:
    """Lift the one-time marks of released places, and with `force` give up on clean-up too."""
    released = [hold for hold in holds(conn, [device_id])[device_id] if hold.state is not HoldState.BOUND]
    spent = [hold.uuid for hold in released if hold.state is HoldState.SPENT]
    cleaning = [hold.uuid for hold in released if hold.state is HoldState.CLEANING]
    update(conn, spent, state=HoldState.DONE.value, slot=None, one_time=False)
    update(conn, cleaning, one_time=False, **({"state": HoldState.FORCED.value, "slot": None} if force else {}))
    return len(spent) + len(cleaning) * force


def last_project(conn: sa.Connection, instance_uuid: str) -> str | None:
    select = sa.select(c.project_id).where(c.instance_uuid == instance_uuid).order_by(c.id.desc()).limit(1)
    project: str | None = conn.scalar(select)
    return project


def ids_with_news(conn: sa.Connection, limit: int) -> Sequence[int]:
    return conn.scalars(sa.select(c.id).where(c.untold > 0).limit(limit)).all()


def take_news(conn: sa.Connection, ids: Sequence[int]) -> Sequence[Row]:
    """Each piece of news goes to one caller, once."""
    rows = conn.execute(bindings.select().where(c.id.in_(ids)).order_by(c.id).with_for_update()).all()
    conn.execute(bindings.update().where(c.id.in_(ids)).values(untold=0))
    return [row for row in rows if row.untold]


def suspect(conn: sa.Connection, uuids: Collection[str]) -> None:
    """They have no allocation. The pause lets a delete that is under way finish by itself."""
    for some in chunks(list(uuids)):
        still_bound = bindings.update().where(_CHOSEN, c.state == HoldState.BOUND.value)
        conn.execute(still_bound.values(check_at=clock.after(1)), {"uuids": some})


def postpone(conn: sa.Connection, /, uuids: Sequence[str], **values: Any) -> None:
    """Only for those that are still suspects."""
    conn.execute(bindings.update().where(_CHOSEN, c.check_at.is_not(None)).values(values), {"uuids": uuids})


def suspects(conn: sa.Connection, limit: int) -> Sequence[Row]:
    """Bindings with no allocation, about which it is time to ask Nova."""
    due = bindings.select().where(c.check_at <= clock.now(), c.state == HoldState.BOUND.value)
    return conn.execute(due.order_by(c.check_at).limit(limit)).all()
