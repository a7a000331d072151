"""/devices"""

import logging
from collections.abc import Mapping
from typing import Literal

import msgspec
import sqlalchemy as sa
from msgspec import UNSET, Struct, UnsetType

from accelsvc.api import versions
from accelsvc.api.call import Call
from accelsvc.api.fields import NO_REASON, Line, NextLinks, Reason, Resource, Sorted, uuid_in_path
from accelsvc.db import bindings, devices, paging
from accelsvc.db.engine import Row
from accelsvc.model import capacity
from accelsvc.model.capacity import Places
from accelsvc.model.errors import NotFound
from accelsvc.model.inventory import Health
from accelsvc.model.records import StoredDevice

LOG = logging.getLogger(__name__)


class DeviceQuery(Sorted, frozen=True):
    type: Line | None = None
    vendor: Line | None = None
    hostname: Line | None = None
    host: Line | None = None
    model: Line | None = None
    address: Line | None = None
    status: Literal["enabled", "maintaining"] | None = None
    health: Health | None = None


class Clearing(Reason, frozen=True):
    force: bool = False


class Device(Resource, kw_only=True):
    type: str
    vendor: str
    model: str
    hostname: str
    std_board_info: str
    vendor_board_info: str
    status: Literal["enabled", "maintaining"] | UnsetType = UNSET  # from 2.3
    # From 2.4.
    host: str | UnsetType = UNSET
    driver: str | UnsetType = UNSET
    address: str | UnsetType = UNSET
    numa_node: int | UnsetType | None = UNSET
    health: Health | UnsetType = UNSET
    reason: str | UnsetType | None = UNSET
    places: Places | UnsetType = UNSET


class Devices(Struct):
    devices: list[Device]
    devices_links: NextLinks = UNSET


def index(call: Call, query: DeviceQuery) -> Devices:
    """List devices."""
    if query.health:
        versions.require(call.version, versions.FLEET, "health")
    filters = {
        name: getattr(query, name) for name in ("type", "vendor", "hostname", "host", "model", "address", "status")
    }
    found = call.db.run(_views, call, filters | {"health": query.health and query.health.value}, query.page)
    return Devices(found, query.next_links(call, "devices", [device.uuid for device in found]))


def show(call: Call, uuid: str) -> Device:
    """Show a device."""
    for device in call.db.run(_views, call, {"uuid": uuid_in_path(uuid, NotFound)}, paging.ALL):
        return device
    raise NotFound(f"device {uuid} was not found")


def disable(call: Call, uuid: str, body: Reason = NO_REASON) -> None:
    """Take a device out of use. Its guests stay."""
    _announce(
        call, "disable", call.db.transact(devices.set_disabled, uuid_in_path(uuid, NotFound), body.reason or ""), body
    )


def enable(call: Call, uuid: str) -> None:
    """Put a device back in use. It stays out while its host is disabled."""
    _announce(call, "enable", call.db.transact(devices.set_disabled, uuid_in_path(uuid, NotFound), None), NO_REASON)


def clear(call: Call, uuid: str, body: Clearing = Clearing()) -> None:  # noqa: B008  frozen
    """Return places that `one_time_use` withholds, and with `force` those whose clean-up is stuck."""

    def work(conn: sa.Connection) -> tuple[Row, int]:
        row = devices.get(conn, uuid_in_path(uuid, NotFound))
        devices.touch(conn, row.id)
        return row, bindings.clear(conn, row.id, body.force)

    row, number = call.db.transact(work)
    _announce(call, "clear", row, body, places=number, force=body.force)


def view(call: Call, row: Row, stored: StoredDevice | None) -> Device:
    _, uuid, disabled, kind, vendor, product, model, address, driver, hostname, created, updated, *_ = row
    device = Device(
        type=kind,
        vendor=vendor,
        model=model,
        hostname=hostname,
        std_board_info=msgspec.json.encode({"address": address, "product_id": product}).decode(),
        vendor_board_info=msgspec.json.encode({"driver": driver}).decode(),
        **call.resource_fields("devices", uuid, created, updated),
    )
    if call.version >= versions.DEVICE_STATUS:
        device.status = "enabled" if disabled is None else "maintaining"
    if stored:
        parts = capacity.rooms(stored)
        rooms = [room for _, room in parts]
        withheld = [room.reason for room in rooms]
        if len(parts) > 1 and not stored.fault:
            withheld = [room.reason and f"{part.offer.type_name}: {room.reason}" for part, room in parts]
        device.host, device.driver, device.address = row.host, driver, address
        device.numa_node, device.health = stored.facts.numa_node, Health(row.health)
        device.places = Places.of(*rooms)
        reasons = [
            "its host is not reporting" if device.health is Health.UNKNOWN else None,
            stored.fault,
            *(withheld if disabled is None else [disabled or "disabled"]),
        ]
        device.reason = "; ".join(dict.fromkeys(filter(None, reasons))) or None
    return device


def _views(conn: sa.Connection, call: Call, filters: Mapping[str, object], page: paging.Page) -> list[Device]:
    if call.version < versions.FLEET:
        return [view(call, row, None) for row in devices.listing(conn, filters, page)]
    rows = devices.listing(conn, filters, page, call.up_since)
    return [view(call, row, stored) for row, stored in zip(rows, devices.stored(conn, rows), strict=True)]


def _announce(call: Call, action: str, row: Row, body: Reason, **details: object) -> None:
    call.notifier.wake()
    facts = {"uuid": row.uuid, "hostname": row.hostname, "address": row.address, "reason": body.reason} | details
    call.notifier.notify(f"device.{action}", facts)
    LOG.warning("Device %s by %s: %s", action, call.who, facts)
