"""Makes the stored devices of a host agree with its report. Placement follows later, from what is stored."""

from dataclasses import asdict, dataclass, replace

import sqlalchemy as sa

from accelsvc.db import attributes, bindings, deployables, devices
from accelsvc.db.engine import Row
from accelsvc.model import names
from accelsvc.model.inventory import Device, FileState, Health, HostReport, Identity, Offer
from accelsvc.model.records import HoldState, StoredDevice


@dataclass(frozen=True, slots=True)
class Change:
    event: str  # add or update
    uuid: str
    address: str
    health: Health
    reason: str | None

    def payload(self, host: str) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if key != "event"} | {"host": host}


def store(conn: sa.Connection, host: Row, stored: list[StoredDevice], inventory: HostReport) -> list[Change]:
    reported = {facts.identity: facts for facts in inventory.devices}
    at_address = {identity[0]: identity for identity in (*inventory.unselected, *reported)}
    changes = []
    new_offers: dict[int, Offer] = {}
    ids = {}

    for device in stored:
        old = device.facts
        if device.adopted and not old.product_id and old.address in at_address:  # Cyborg did not store its ids
            _, vendor_id, product_id = at_address[old.address]
            old = replace(old, vendor_id=vendor_id, product_id=product_id)
        ids[old.identity] = device.id
        replaced = at_address.get(old.address, old.identity) != old.identity
        facts = reported.get(old.identity)
        if facts is None:
            if inventory.is_silent_on(old) or (device.adopted and inventory.file_state is not FileState.LOADED):
                continue
            # Once other hardware was seen there, only this device's return makes its handles good again.
            replaced |= device.replaced and old.address not in at_address
            facts = replace(old, health=Health.MISSING, reason=_why_missing(old, replaced, inventory), occupants=())
        if (facts, replaced, False) == (old, device.replaced, device.adopted):
            continue
        devices.set_facts(conn, device, facts, replaced=replaced, adopted=False)
        new_offers |= _store_offers(conn, host, device, facts)
        _catch_late_mdevs(conn, device, facts)
        # Guests' mdevs come and go all day, and are no news.
        if replace(facts, occupants=()) != replace(old, occupants=()):
            changes.append(Change("update", device.uuid, facts.address, facts.health, facts.reason))

    for identity, facts in reported.items():
        if identity not in ids:
            ids[identity], uuid = devices.add(conn, host.id, host.name, facts)
            new_offers |= _store_offers(conn, host, StoredDevice(ids[identity], uuid, 0, facts), facts)
            changes.append(Change("add", uuid, facts.address, facts.health, facts.reason))
    attributes.mirror(conn, new_offers)

    for device in stored:
        if device.facts.identity not in reported and device.holds:
            _hand_over_holds(conn, device, inventory, ids)
    return changes


def _why_missing(facts: Device, replaced: bool, inventory: HostReport) -> str:
    if replaced:
        return "other hardware has taken its address"
    if card := _card_of(facts.address, inventory):
        return f"it is now a place of the device {card.address}"
    if facts.identity in inventory.unselected:
        return "no rule in devices.yaml selects it any more"
    return "its host no longer finds it, or no rule in devices.yaml selects it"


def _store_offers(conn: sa.Connection, host: Row, device: StoredDevice, facts: Device) -> dict[int, Offer]:
    """Returns the new deployables. An offer that does not continue the stored one waits for the reconciler."""
    added = {}
    by_key = {deployable.offer.key: deployable for deployable in device.deployables}
    spare = [deployable for key, deployable in by_key.items() if not facts.offer(key)]
    for offer in facts.offers if facts.is_present else ():
        deployable = by_key.get(offer.key)
        # The same type, moved into or out of a split, keeps its provider and its guests.
        if not deployable and (deployable := next((d for d in spare if offer.continues(d.offer)), None)):
            holds = bindings.holds(conn, [device.id])[device.id]
            bindings.update(conn, [h.uuid for h in holds if h.offer_key == deployable.offer.key], offer_key=offer.key)
        if not deployable:
            name = names.provider_name(host.hostname, facts.address, offer.key)
            added[deployables.add(conn, device.id, name, offer)] = offer
        elif offer != deployable.offer and offer.continues(deployable.offer):
            deployables.set_offer(conn, deployable, offer)
    return added


def _catch_late_mdevs(conn: sa.Connection, device: StoredDevice, facts: Device) -> None:
    """Nova may create an mdev just after its ARQ was deleted and its place was called clean."""
    expected = {hold.uuid for hold in device.bound}
    unknown = [occupant.uuid for occupant in facts.occupants if occupant.uuid and occupant.uuid not in expected]
    late = bindings.lately_released(conn, device.id, unknown)
    if not late:
        return
    # Its old slot may have a new holder. Those below zero are never given out.
    spare = min([0, *(hold.slot for hold in bindings.holds(conn, [device.id])[device.id])])
    for row in late:
        spare -= 1
        bindings.update(conn, [row.uuid], state=HoldState.CLEANING.value, slot=spare if row.slot is None else row.slot)


def _hand_over_holds(
    conn: sa.Connection, device: StoredDevice, inventory: HostReport, ids: dict[Identity, int]
) -> None:
    """A function that was a device of its own, as each VF is to Cyborg, is now a place of its card.

    Its guests keep their provider, and the card must not give their place away.
    """
    if card := _card_of(device.facts.address, inventory):
        devices.touch(conn, device.id)
        devices.touch(conn, ids[card.identity])
        for hold in bindings.holds(conn, [device.id])[device.id]:
            key = next((offer.key for offer in card.offers if hold.fits(offer)), hold.offer_key)
            bindings.update(conn, [hold.uuid], device_id=ids[card.identity], offer_key=key)


def _card_of(address: str, inventory: HostReport) -> Device | None:
    cards = (card for card in inventory.devices if card.address != address)
    return next((card for card in cards if any(place.key == address for place in card.places)), None)
