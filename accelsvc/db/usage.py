"""Bindings as the record of who held which place, from when to when."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa

from accelsvc.common import clock
from accelsvc.db import paging
from accelsvc.db.engine import Row
from accelsvc.db.tables import bindings
from accelsvc.model.records import Usage

c = bindings.c


def listing(
    conn: sa.Connection,
    start: datetime | None,
    end: datetime | None,
    filters: Mapping[str, object],
    page: paging.Page,
) -> Sequence[Row]:
    select = paging.matching(bindings.select(), dict(c.items()), filters)
    if start:
        select = select.where(c.released_at.is_(None) | (c.released_at > start))
    if end:
        select = select.where(c.bound_at < end)
    return paging.fetch(conn, select, page, c.uuid)


def record(row: Row) -> Usage:
    return Usage(
        uuid=row.uuid,
        arq_uuid=row.arq_uuid,
        instance_uuid=row.instance_uuid,
        project_id=row.project_id,
        device_profile_name=row.profile_name,
        hostname=row.hostname,
        device_uuid=row.device_uuid,
        device_rp_uuid=row.rp_uuid,
        place=row.place,
        resource_class=row.resource_class,
        type=row.type_id,
        memory_mb=row.memory_mb,
        bound_at=clock.text(row.bound_at),
        released_at=row.released_at and clock.text(row.released_at),
        seconds=round(((row.released_at or clock.now()) - row.bound_at).total_seconds(), 3),
    )
