"""/accelerator_requests, but for the PATCH, which is in `bind`."""

import logging
from typing import Literal
from uuid import UUID

import sqlalchemy as sa
from msgspec import UNSET, Struct

from accelsvc.api.call import Call
from accelsvc.api.fields import NO_REASON, Line, NextLinks, Paged, Query, Reason, Resource, is_uuid, uuid_in_path
from accelsvc.db import arqs, paging, profiles
from accelsvc.db.arqs import Released
from accelsvc.db.engine import Row
from accelsvc.model import profiles as rules
from accelsvc.model.errors import Conflict, Invalid, NotFound

LOG = logging.getLogger(__name__)
PATH = "accelerator_requests"


class NewArqs(Struct):
    device_profile_name: str


class ArqQuery(Paged, frozen=True):
    instance: UUID | None = None
    bind_state: Literal["resolved"] | None = None
    hostname: Line | None = None
    device_rp_uuid: UUID | None = None


class ArqChoice(Query, frozen=True):
    arqs: str | None = None  # UUIDs between commas
    instance: UUID | None = None


class Arq(Resource, kw_only=True):
    state: str
    device_profile_name: str
    device_profile_group_id: int
    project_id: str | None
    hostname: str | None = None
    device_rp_uuid: str | None = None
    instance_uuid: str | None = None
    attach_handle_type: str = ""
    attach_handle_uuid: str | None = None
    attach_handle_info: dict[str, str] = {}  # noqa: RUF012  msgspec copies it


class Arqs(Struct):
    arqs: list[Arq]
    arqs_links: NextLinks = UNSET


def create(call: Call, body: NewArqs) -> Arqs:
    """Create one ARQ for each accelerator that a device profile asks for."""
    name = body.device_profile_name
    profile = call.db.run(profiles.by_name, name) if rules.is_name(name) else None
    if profile is None:
        raise NotFound(f"device_profile_name: device profile {name[:255]!r} was not found")
    return Arqs(
        [
            Arq(
                state=row["state"],
                device_profile_name=name,
                device_profile_group_id=row["group_id"],
                project_id=row["project_id"],
                **call.resource_fields(PATH, row["uuid"], row["created_at"], None),
            )
            for row in call.db.transact(arqs.create, profile, call.caller.project_id)
        ]
    )


def index(call: Call, query: ArqQuery) -> Arqs:
    """List ARQs. With a service token, those of an instance are listed whatever their project."""
    project = None if query.instance and call.has_service_token else call.only_project
    if query.instance and query.page == paging.ALL and not (query.hostname or query.device_rp_uuid):  # Nova's call
        rows = [row for row in call.db.run(arqs.of_instance, str(query.instance)) if project in (None, row.project_id)]
    else:
        filters = {
            "project_id": project,
            "instance_uuid": query.instance and str(query.instance),
            # A bind is complete or has not happened, so all that are resolved are bound, and 423 never arises.
            "state": query.bind_state and arqs.BOUND,
            "hostname": query.hostname,
            "rp_uuid": query.device_rp_uuid and str(query.device_rp_uuid),
        }
        rows = list(call.db.run(arqs.listing, filters, query.page))
    for row in rows if query.instance else ():
        if row.replaced:
            raise Conflict(
                f"the device of accelerator request {row.uuid} was replaced by other hardware at its address"
            )
    return Arqs([_view(call, row) for row in rows], query.next_links(call, PATH, [row.uuid for row in rows]))


def show(call: Call, uuid: str) -> Arq:
    """Show an ARQ."""
    for row in call.db.run(arqs.listing, {"uuid": uuid_in_path(uuid), "project_id": call.only_project}):
        return _view(call, row)
    raise NotFound(f"accelerator request {uuid} was not found")


def delete(call: Call, uuid: str) -> None:
    """Delete an ARQ."""
    _delete_each(call, [uuid])


def delete_chosen(call: Call, query: ArqChoice) -> None:
    """Delete the ARQs of an instance, or those listed. Those that exist are deleted even if the answer is 404."""
    if query.instance and query.arqs is None:
        call.require_service_token("deleting the accelerator requests of an instance")
        start_cleaning(call, call.db.transact(arqs.release_instance, str(query.instance)))
    elif query.arqs and not query.instance:
        _delete_each(call, query.arqs.split(","))
    else:
        raise Invalid("query: give either arqs or instance")


def release(call: Call, uuid: str, body: Reason = NO_REASON) -> None:
    """Delete an ARQ that Nova will not, and log who did. Its place is cleaned as any other."""
    uuid = uuid_in_path(uuid)

    def work(conn: sa.Connection) -> Released:
        return arqs.release(conn, reachable(call, conn, [uuid], all_needed=True))

    start_cleaning(call, call.db.transact(work))
    LOG.warning("ARQ %s was released by %s: %s", uuid, call.who, body.reason or "no reason given")


def reachable(call: Call, conn: sa.Connection, uuids: list[str], all_needed: bool) -> list[Row]:
    rows = [row for row in arqs.held(conn, uuids) if call.only_project in (None, row.project_id)]
    if all_needed and (missing := set(uuids) - {row.uuid for row in rows}):
        raise NotFound(f"accelerator request {min(missing)} was not found")
    return rows


def start_cleaning(call: Call, released: Released) -> None:
    # A place that needs no cleaning is free already, and Placement shows it once Nova drops the allocation.
    if released.hosts_to_clean:
        call.notifier.wake(agents=released.hosts_to_clean)


def _delete_each(call: Call, given: list[str]) -> None:
    uuids = list(dict.fromkeys(uuid.lower() for uuid in given))

    def work(conn: sa.Connection) -> Released:
        rows = reachable(call, conn, list(filter(is_uuid, uuids)), all_needed=False)
        if any(row.binding_uuid for row in rows):
            call.require_service_token("deleting a bound accelerator request")
        return arqs.release(conn, rows)

    released = call.db.transact(work)
    start_cleaning(call, released)
    for uuid in uuids:
        if uuid not in released.uuids:
            raise NotFound(f"accelerator request {uuid[:60]} was not found")


def _view(call: Call, row: Row) -> Arq:
    (
        uuid,
        state,
        profile,
        group,
        project,
        instance,
        hostname,
        rp_uuid,
        handle,
        kind,
        info,
        replaced,
        created,
        updated,
    ) = row
    served = handle and not replaced
    return Arq(
        state=state,
        device_profile_name=profile,
        device_profile_group_id=group,
        project_id=project,
        hostname=hostname,
        device_rp_uuid=rp_uuid,
        instance_uuid=instance,
        attach_handle_type=kind if served else "",
        attach_handle_uuid=handle if served else None,
        attach_handle_info=info if served else {},
        **call.resource_fields(PATH, uuid, created, updated),
    )
