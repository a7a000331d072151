"""/devices/{uuid}/explanation: what a device offers, why anything is withheld, and who holds its places."""

import sqlalchemy as sa
from msgspec import Struct

from accelsvc.api.call import Call
from accelsvc.api.fields import uuid_in_path
from accelsvc.api.handlers import devices as device_views
from accelsvc.api.handlers import hosts as host_views
from accelsvc.db import deployables, device_lists, hosts
from accelsvc.model.binding import Binding, BindingState
from accelsvc.model.capacity import Places
from accelsvc.model.devices import Deployable, DeviceStatus
from accelsvc.model.errors import NotFound
from accelsvc.model.free_capacity import free_capacity


class Offering(Struct):
    name: str
    rp_uuid: str
    resource_class: str
    type: str
    traits: list[str]
    places: Places
    reason: str | None


class Holder(Struct):
    """A binding that holds a place."""

    state: BindingState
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


def show(call: Call, uuid: str) -> Explanation:
    """Show what a device offers, why anything is withheld, and who holds its places."""
    return call.db.run(_explanation, call, uuid_in_path(uuid, NotFound))


def _explanation(conn: sa.Connection, call: Call, uuid: str) -> Explanation:
    for device in device_lists.statuses(conn, call.host_down_after, {"uuid": uuid}):
        traits = deployables.published_traits(conn, device.summary.id)
        return Explanation(
            device=device_views.status_view(call, device),
            host=host_views.view(hosts.status(conn, call.host_down_after, device.host)),
            deployables=[_offering(device, part, traits.get(part.id, frozenset())) for part in device.deployables],
            holders=[_holder(binding) for binding in sorted(device.bindings, key=lambda binding: binding.id or 0)],
            note=device.facts.note,
        )
    raise device_lists.not_found(uuid)


def _offering(device: DeviceStatus, deployable: Deployable, traits: frozenset[str]) -> Offering:
    free = free_capacity(device, deployable)
    return Offering(
        name=deployable.name,
        rp_uuid=deployable.rp_uuid,
        resource_class=deployable.offer.resource_class,
        type=deployable.offer.type_name,
        traits=sorted(traits),
        places=Places.of(free),
        reason=free.reason,
    )


def _holder(binding: Binding) -> Holder:
    return Holder(
        state=binding.state,
        instance_uuid=binding.instance_uuid,
        project_id=binding.project_id,
        arq_uuid=binding.arq_uuid,
        place=binding.place,
        type=binding.type_id,
        attach_handle_uuid=binding.uuid,
        has_allocation=None if binding.released_at else not binding.unallocated,
    )
