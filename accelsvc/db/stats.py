"""Stats over the whole cloud: capacity, and what the metrics show."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime

import sqlalchemy as sa
from oslo_db import exception as db_error

from accelsvc.common import clock
from accelsvc.db import devices as device_queries
from accelsvc.db import hosts as host_queries
from accelsvc.db import paging
from accelsvc.db.engine import Row, Stale
from accelsvc.db.tables import counters, devices
from accelsvc.model.capacity import Stats, Tally
from accelsvc.model.records import StoredDevice


def all_devices(
    conn: sa.Connection, up_since: datetime, filters: Mapping[str, object] = {}
) -> Iterator[tuple[Row, StoredDevice]]:
    """A page at a time, so that memory does not grow with the cloud."""
    last = 0
    while rows := device_queries.listing(conn, filters, paging.Page(2000, after_id=last), up_since):
        yield from zip(rows, device_queries.stored(conn, rows), strict=True)
        last = rows[-1].id


def capacity(conn: sa.Connection, up_since: datetime, filters: Mapping[str, object]) -> Tally:
    tally = Tally()
    for _, device in all_devices(conn, up_since, filters):
        tally.add(device)
    return tally


def snapshot(conn: sa.Connection, up_since: datetime) -> Stats:
    tally, health = Tally(), Counter[str]()
    for row, device in all_devices(conn, up_since):
        tally.add(device)
        health[row.health] += 1
    hosts = host_queries.listing(conn, up_since, {})
    oldest = conn.scalar(sa.select(sa.func.min(devices.c.dirty_since)))
    return Stats(
        capacity=tally.lines(),
        devices_by_health=health,
        hosts_by_state=Counter(host.state for host in hosts),
        hosts_with_problems=sum(bool(host_queries.problems(host)) for host in hosts),
        hosts_out_of_sync=sum(not host.synced for host in hosts),
        reconcile_lag=max(0.0, (clock.now() - oldest).total_seconds()) if oldest else 0.0,
        counters=defaultdict(float, {row.name: row.value for row in conn.execute(counters.select())}),
    )


def add_counts(conn: sa.Connection, counts: Mapping[str, float]) -> None:
    for name, amount in sorted(counts.items()):
        more = counters.update().where(counters.c.name == name).values(value=counters.c.value + amount)
        try:
            if not conn.execute(more).rowcount:
                conn.execute(counters.insert(), {"name": name, "value": amount})
        except db_error.DBDuplicateEntry:
            raise Stale from None
