"""Deployables. Whoever changes one has locked its device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from uuid import uuid4

import sqlalchemy as sa

from accelsvc.common import clock
from accelsvc.db import attributes, paging
from accelsvc.db.engine import Row, chunks
from accelsvc.db.tables import deployables, devices, hosts
from accelsvc.model import names
from accelsvc.model.inventory import Offer
from accelsvc.model.records import Deployable

c = deployables.c
_OF = deployables.select().where(c.device_id.in_(sa.bindparam("ids", expanding=True))).order_by(c.id)
_BARE = _OF.with_only_columns(c.device_id, c.id, c.uuid, c.name, c.rp_uuid, c.offer, c.total)
_LISTED = (
    sa.select(c.id, c.uuid, c.name, c.total, c.device_id, c.rp_uuid, devices.c.driver, c.created_at, c.updated_at)
    .select_from(deployables.outerjoin(devices).outerjoin(hosts))  # outer, for the reason in `devices`
    .where(hosts.c.deleted.is_not(True))
)
_KEYS = {
    "uuid": c.uuid,
    "name": c.name,
    "num_accelerators": c.total,
    "device_id": c.device_id,
    "rp_uuid": c.rp_uuid,
    "driver_name": devices.c.driver,
    "hostname": hosts.c.hostname,
    "created_at": c.created_at,
    "updated_at": sa.func.coalesce(c.updated_at, c.created_at),
}


def listing(conn: sa.Connection, filters: Mapping[str, object], page: paging.Page = paging.ALL) -> Sequence[Row]:
    return paging.fetch(conn, paging.matching(_LISTED, _KEYS, filters), page, c.uuid, _KEYS)


def of(conn: sa.Connection, device_ids: Sequence[int], published: bool) -> dict[int, list[Deployable]]:
    rows = [row for ids in chunks(device_ids) for row in conn.execute(_OF if published else _BARE, {"ids": ids})]
    found: dict[int, list[Deployable]] = defaultdict(list)
    if not published:
        for device_id, *fields in rows:
            found[device_id].append(Deployable(*fields))
        return found
    operators = attributes.of(conn, [row.id for row in rows], operator_only=True)
    for row in rows:
        pairs = operators.get(row.id, {}).items()
        found[row.device_id].append(
            Deployable(
                row.id,
                row.uuid,
                row.name,
                row.rp_uuid,
                row.offer,
                row.total,
                row.adopted,
                row.adopted_traits,
                frozenset(value for key, value in pairs if key.startswith(attributes.TRAIT_KEY)),
                row.published_traits,
                row.seen,
                row.idle_since,
            )
        )
    return found


def add(conn: sa.Connection, device_id: int, name: str, offer: Offer) -> int:
    """The caller mirrors the offer into attributes, for many deployables at once."""
    row = {
        "uuid": str(uuid4()),
        "rp_uuid": str(uuid4()),
        "device_id": device_id,
        "name": name[: names.MAX_PROVIDER_NAME],
        "offer": offer,
        "total": max(offer.total, 1),
        "created_at": clock.now(),
    }
    key = conn.execute(deployables.insert(), row).inserted_primary_key
    assert key
    return int(key[0])


def set_offer(conn: sa.Connection, deployable: Deployable, offer: Offer) -> None:
    old = deployable.offer
    values: dict[str, object] = {"offer": offer, "total": offer.total or deployable.total, "updated_at": clock.now()}
    if not offer.continues(old):
        values["adopted_traits"] = frozenset()
        # A provider in use keeps the type traits that were published, and its next guest is of the new type.
        values["published_traits"] = frozenset(
            trait for trait in deployable.published_traits if not trait.startswith(names.DRIVER_TRAIT_PREFIXES)
        )
    update(conn, deployable.id, values)
    if (old.resource_class, old.traits, old.extra_traits) != (offer.resource_class, offer.traits, offer.extra_traits):
        attributes.mirror(conn, {deployable.id: offer})


def update(conn: sa.Connection, deployable_id: int, values: Mapping[str, object]) -> None:
    conn.execute(deployables.update().where(c.id == deployable_id), values)


def delete(conn: sa.Connection, deployable_id: int) -> None:
    conn.execute(deployables.delete().where(c.id == deployable_id))
