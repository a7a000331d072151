"""An operator's questions: what is free, why something is not, and who used what."""

from datetime import datetime, timedelta
from uuid import UUID

import prometheus_client
import sqlalchemy as sa
import webob
from msgspec import UNSET, Struct

from accelsvc.api.call import Call
from accelsvc.api.fields import Line, NextLinks, Paged, Query, uuid_in_path
from accelsvc.api.handlers import devices as device_views
from accelsvc.api.handlers import hosts as host_views
from accelsvc.common import metrics
from accelsvc.db import bindings, devices, stats
from accelsvc.db import usage as usage_queries
from accelsvc.model import capacity as tallies
from accelsvc.model.capacity import Places
from accelsvc.model.errors import Invalid, NotFound
from accelsvc.model.records import HoldState, Usage
from accelsvc.model.room import room


class CapacityQuery(Query, frozen=True):
    hostname: Line | None = None
    model: Line | None = None


class Capacity(Struct):
    capacity: list[tallies.Line]


class UsageQuery(Paged, frozen=True):
    start: Line | None = None  # ISO 8601; UTC unless it says otherwise
    end: Line | None = None
    project_id: Line | None = None
    instance: UUID | None = None
    hostname: Line | None = None


class Usages(Struct):
    usage: list[Usage]
    usage_links: NextLinks = UNSET


class Offering(Struct):
    name: str
    rp_uuid: str
    resource_class: str
    type: str
    traits: list[str]
    places: Places
    reason: str | None


class Holder(Struct):
    state: HoldState
    instance_uuid: str
    project_id: str | None
    arq_uuid: str
    place: str
    type: str
    attach_handle_uuid: str
    has_allocation: bool | None  # when the conductor last looked; null once released


class Explanation(Struct):
    device: device_views.Device
    host: host_views.Host
    deployables: list[Offering]
    holders: list[Holder]
    note: str | None  # what an operator should know although the device is offered


def capacity(call: Call, query: CapacityQuery) -> Capacity:
    """Add up places by model and type."""
    filters = {"hostname": query.hostname, "model": query.model}
    return Capacity(call.db.run(stats.capacity, call.up_since, filters).lines())


def explain(call: Call, uuid: str) -> Explanation:
    """Show what a device offers, why anything is withheld, and who holds its places."""
    return call.db.run(_explanation, call, uuid_in_path(uuid, NotFound))


def usage(call: Call, query: UsageQuery) -> Usages:
    """List the binds that lasted for any part of a period."""
    start, end = _time("start", query.start), _time("end", query.end)
    if start and end and end < start:
        raise Invalid("end: it is before start")
    if query.project_id and call.only_project not in (None, query.project_id):
        return Usages([])
    filters = {
        "project_id": call.only_project or query.project_id,
        "instance_uuid": query.instance and str(query.instance),
        "hostname": query.hostname,
    }
    rows = call.db.run(usage_queries.listing, start, end, filters, query.page)
    return Usages(list(map(usage_queries.record, rows)), query.next_links(call, "usage", [row.uuid for row in rows]))


def scrape(call: Call) -> webob.Response:
    """Give the Prometheus metrics of the whole cloud."""
    text = prometheus_client.generate_latest(metrics.registry(lambda: call.db.run(stats.snapshot, call.up_since)))
    return webob.Response(text, content_type="text/plain; version=0.0.4", charset="utf-8")


def _time(name: str, text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        # A + that was not escaped arrives as a space.
        time = datetime.fromisoformat(text[:11] + text[11:].replace(" ", "+"))
        return time.replace(tzinfo=None) - (time.utcoffset() or timedelta())
    except (ValueError, OverflowError):
        raise Invalid(f"{name}: must be an ISO 8601 time, such as 2027-01-31 or 2027-01-31T12:00:00Z") from None


def _explanation(conn: sa.Connection, call: Call, uuid: str) -> Explanation:
    row = devices.get(conn, uuid, call.up_since)
    (stored,) = devices.stored(conn, [row], published=True)
    offerings = []
    for part in stored.deployables:
        offer, space = part.offer, room(stored, part)
        traits = sorted(part.published_traits)
        offerings.append(
            Offering(
                part.name,
                part.rp_uuid,
                offer.resource_class,
                offer.type_name,
                traits,
                Places.of(space),
                space.reason,
            )
        )
    holders = [
        Holder(
            state=HoldState(hold.state),
            instance_uuid=hold.instance_uuid,
            project_id=hold.project_id,
            arq_uuid=hold.arq_uuid,
            place=hold.place,
            type=hold.type_id,
            attach_handle_uuid=hold.uuid,
            has_allocation=None if hold.released_at else hold.check_at is None,
        )
        for hold in bindings.holding(conn, row.id)
    ]
    device, host = device_views.view(call, row, stored), host_views.find(conn, call, row.host)
    return Explanation(device, host, offerings, holders, stored.facts.note)
