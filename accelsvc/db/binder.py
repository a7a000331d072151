"""The bind: one transaction that gives each ARQ a place, or gives none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

import sqlalchemy as sa

from accelsvc.common import clock, context
from accelsvc.db import bindings as binding_queries
from accelsvc.db import devices as device_queries
from accelsvc.db.arqs import BOUND
from accelsvc.db.engine import Row, Stale
from accelsvc.db.tables import arqs, bindings, deployables, devices, hosts, profiles
from accelsvc.model import room
from accelsvc.model.errors import Conflict, Invalid, NoPlace, NotFound
from accelsvc.model.records import Deployable, Hold, HoldState, StoredDevice

# Outer joins keep MySQL from starting at the small table and reading all of the large one.
_ASKED = (
    sa.select(arqs.c.uuid, arqs.c.project_id, arqs.c.group_id, arqs.c.instance_uuid)
    .add_columns(profiles.c.name, profiles.c.groups, bindings.c.hostname, bindings.c.rp_uuid)
    .select_from(arqs.outerjoin(profiles).outerjoin(bindings, bindings.c.uuid == arqs.c.binding_uuid))
    .where(
        arqs.c.uuid.in_(sa.bindparam("uuids", expanding=True))
        | arqs.c.instance_uuid.in_(sa.bindparam("instances", expanding=True))
    )
)
_PROVIDERS = (
    sa.select(deployables.c.rp_uuid, deployables.c.name, deployables.c.offer, deployables.c.total)
    .add_columns(devices.c.id, devices.c.uuid, devices.c.facts, devices.c.blocked, device_queries.DISABLED)
    .add_columns(hosts.c.root_name)
    .select_from(deployables.join(devices).join(hosts))
    .where(deployables.c.rp_uuid.in_(sa.bindparam("providers", expanding=True)))
)
_DEVICE_OF_PROVIDER = sa.select(deployables.c.device_id).where(deployables.c.rp_uuid == sa.bindparam("provider"))
_LOCK = device_queries.TOUCH.where(devices.c.id == _DEVICE_OF_PROVIDER.scalar_subquery())
_TAKE = arqs.update().where(arqs.c.uuid == sa.bindparam("arq"), arqs.c.binding_uuid.is_(None))
_INSERT = bindings.insert()


@dataclass(frozen=True, slots=True)
class Wish:
    hostname: str
    rp_uuid: str
    instance_uuid: str
    project_id: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    # ARQs that an earlier bind of these instances left behind. Nothing was bound: release them and call again.
    leftovers: bool = False
    # Returned, not raised, so that the devices' marks for the reconciler are committed.
    refusal: NoPlace | None = None
    urgent: bool = False  # Placement has to change at once


def bind(conn: sa.Connection, wishes: Mapping[str, Wish], project_id: str | None, is_admin: bool) -> Outcome:
    instances = list({wish.instance_uuid for wish in wishes.values()})
    found = {row.uuid: row for row in conn.execute(_ASKED, {"uuids": list(wishes), "instances": instances})}
    new = {
        uuid: wish
        for uuid, wish in wishes.items()
        if _is_new(uuid, found.get(uuid), wish, None if is_admin else project_id)
    }
    if not new:
        return Outcome()
    targets, stored = _lock(conn, sorted({wish.rp_uuid for wish in new.values()}))
    for uuid, wish in new.items():
        _check_target(wish, targets.get(wish.rp_uuid), found[uuid])
    if found.keys() - wishes.keys():
        return Outcome(leftovers=True)

    # An admin who evacuates or unshelves a server is not its owner; its earlier bind knows who is.
    owners = {instance: binding_queries.last_project(conn, instance) for instance in instances} if is_admin else {}
    rows = []
    for uuid, wish in new.items():
        arq, target = found[uuid], targets[wish.rp_uuid]
        device = stored[target.id]
        try:
            seat = room.seat(device, _deployable(target), arq.groups[arq.group_id])
        except NoPlace as refusal:
            return Outcome(refusal=refusal)
        hold = _hold(device, target, wish, seat)
        stored[target.id] = replace(device, holds=(*device.holds, hold))
        owner = wish.project_id or owners.get(wish.instance_uuid) or arq.project_id
        rows.append(
            _binding(device, hold, seat)
            | {"arq_uuid": uuid, "project_id": owner, "profile_name": arq.name, "hostname": wish.hostname}
        )
    for row in rows:
        taken = {"state": BOUND, "binding_uuid": row["uuid"], "updated_at": row["bound_at"]}
        whose = {"arq": row["arq_uuid"], "instance_uuid": row["instance_uuid"], "project_id": row["project_id"]}
        if not conn.execute(_TAKE, taken | whose).rowcount:
            raise Stale
    conn.execute(_INSERT, rows)
    return Outcome(urgent=any(target.offer.pool or target.facts.one_time_use for target in targets.values()))


def _is_new(uuid: str, arq: Row | None, wish: Wish, only_project: str | None) -> bool:
    """False for an exact repeat."""
    if arq is None or only_project not in (None, arq.project_id):
        raise NotFound(f"accelerator request {uuid} was not found")
    if arq.instance_uuid is None:
        return True
    if (arq.hostname, arq.rp_uuid, arq.instance_uuid) != (wish.hostname, wish.rp_uuid, wish.instance_uuid):
        raise Conflict(f"accelerator request {uuid} is already bound, to instance {arq.instance_uuid}")
    return False


def _lock(conn: sa.Connection, providers: Sequence[str]) -> tuple[dict[str, Row], dict[int, StoredDevice]]:
    for provider in providers:
        conn.execute(_LOCK, device_queries.touch_parameters() | {"provider": provider})
    targets = {row.rp_uuid: row for row in conn.execute(_PROVIDERS, {"providers": providers})}
    holds = binding_queries.holds(conn, list({row.id for row in targets.values()}))
    return targets, {
        row.id: StoredDevice(row.id, row.uuid, 0, row.facts, row.disabled, row.blocked, holds=tuple(holds[row.id]))
        for row in targets.values()
    }


def _check_target(wish: Wish, target: Row | None, arq: Row) -> None:
    if target is None:
        raise NotFound(f"device_rp_uuid: {wish.rp_uuid} is not a provider of this service")
    if target.root_name != wish.hostname:
        raise Invalid(f"hostname: provider {wish.rp_uuid} is not on {wish.hostname}")
    if f"resources:{target.offer.resource_class}" not in arq.groups[arq.group_id]:
        raise Invalid(
            f"device_rp_uuid: provider {wish.rp_uuid} has {target.offer.resource_class}, "
            f"which group {arq.group_id} of {arq.name} does not ask for"
        )


def _deployable(target: Row) -> Deployable:
    return Deployable(0, "", target.name, target.rp_uuid, target.offer, target.total)


def _hold(device: StoredDevice, target: Row, wish: Wish, seat: room.Seat) -> Hold:
    offer, size = target.offer, seat.size
    return Hold(
        uuid=str(uuid4()),
        state=HoldState.BOUND,
        offer_key=offer.key,
        place=seat.place.key,
        slot=seat.slot,
        instance_uuid=wish.instance_uuid,
        rp_uuid=wish.rp_uuid,
        resource_class=offer.resource_class,
        handle_type=offer.handle_type,
        type_id=size.type_id,
        memory_mb=size.memory_mb,
        millicores=size.millicores,
        one_time=device.facts.one_time_use,
    )


def _binding(device: StoredDevice, hold: Hold, seat: room.Seat) -> dict[str, Any]:
    asked = {"asked_type": hold.type_id} if hold.handle_type == "MDEV" else {}
    return {name: getattr(hold, name) for name in Hold.__slots__ if name != "unallocated"} | {
        "state": hold.state.value,
        "device_id": device.id,
        "device_uuid": device.uuid,
        "driver": device.facts.driver,
        "needs_cleaning": device.facts.needs_cleaning,
        "handle_info": seat.place.info | asked,
        "bound_at": clock.now(),
        "request_id": context.request_id(),
        "untold": binding_queries.News.BOUND.value,
    }
