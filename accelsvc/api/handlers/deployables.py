"""/deployables"""

from collections.abc import Mapping
from typing import Annotated, Literal
from uuid import UUID

import msgspec
import sqlalchemy as sa
from msgspec import UNSET, Meta, Struct

from accelsvc.api.call import Call
from accelsvc.api.fields import Id, Line, NextLinks, Resource, Sorted, uuid_in_path
from accelsvc.db import attributes, deployables, paging
from accelsvc.model.errors import Invalid, NotFound


class DeployableQuery(Sorted, frozen=True):
    name: Line | None = None
    hostname: Line | None = None
    device_id: Id | None = None
    rp_uuid: UUID | None = None


class Image(Struct):
    image_uuid: UUID


class Programming(Struct):
    op: Literal["replace", "add"]
    path: str
    value: Annotated[list[Image], Meta(min_length=1)]


Programmings = Annotated[list[Programming], Meta(min_length=1)]


class Deployable(Resource, kw_only=True):
    name: str
    num_accelerators: int
    device_id: int
    rp_uuid: str
    driver_name: str
    attributes_list: str  # JSON: a list of objects with one key each
    parent_id: None = None
    root_id: None = None
    bitstream_id: None = None


class Deployables(Struct):
    deployables: list[Deployable]
    deployables_links: NextLinks = UNSET


def index(call: Call, query: DeployableQuery) -> Deployables:
    """List deployables. Each is one Placement provider."""
    filters = {
        "name": query.name,
        "hostname": query.hostname,
        "device_id": query.device_id,
        "rp_uuid": query.rp_uuid and str(query.rp_uuid),
    }
    found = call.db.run(_views, call, filters, query.page)
    return Deployables(found, query.next_links(call, "deployables", [deployable.uuid for deployable in found]))


def show(call: Call, uuid: str) -> Deployable:
    """Show a deployable."""
    for deployable in call.db.run(_views, call, {"uuid": uuid_in_path(uuid)}, paging.ALL):
        return deployable
    raise NotFound(f"deployable {uuid} was not found")


def program(call: Call, uuid: str, body: Programmings, again: str = "") -> None:
    """Answer 400 to a valid request, as no driver programs devices. The CLI sends the UUID twice."""
    deployable = show(call, uuid)
    raise Invalid(
        f"deployable {deployable.name} cannot be programmed: the {deployable.driver_name} driver does not do that"
    )


def _views(conn: sa.Connection, call: Call, filters: Mapping[str, object], page: paging.Page) -> list[Deployable]:
    rows = deployables.listing(conn, filters, page)
    pairs = attributes.of(conn, [row.id for row in rows])
    views = []
    for row_id, uuid, name, total, device_id, rp_uuid, driver, created, updated in rows:
        view = Deployable(
            name=name,
            num_accelerators=total,
            device_id=device_id,
            rp_uuid=rp_uuid,
            driver_name=driver,
            attributes_list=msgspec.json.encode([{key: value} for key, value in pairs[row_id].items()]).decode(),
            **call.resource_fields("deployables", uuid, created, updated),
        )
        view.links.append({"href": f"{call.base_url}/deployables/{uuid}", "rel": "bookmark"})
        views.append(view)
    return views
