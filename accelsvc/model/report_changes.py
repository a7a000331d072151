"""How the stored devices of a host differ from its report. Comparing them reads and writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from accelsvc.model.devices import StoredDevice
from accelsvc.model.inventory import Device, FileState, Health, HostReport, Identity


@dataclass(frozen=True, slots=True)
class DeviceUpdate:
    device: StoredDevice
    facts: Device  # to store in place of the device's
    replaced: bool  # other hardware is at its address
    is_news: bool  # more has changed than the mdevs of guests, which come and go all day


@dataclass(frozen=True, slots=True)
class HandOver:
    """A function that was a device of its own, as each VF is to Cyborg, is now a place of its card.

    Its bindings move to the card, so that the card does not give their place away. They keep their provider.
    """

    function: StoredDevice
    card: Device


@dataclass(frozen=True, slots=True)
class ReportChanges:
    updates: list[DeviceUpdate]
    added: list[Device]
    hand_overs: list[HandOver]
    ids: dict[Identity, int]  # of all the stored devices, under the identities that they now have


def compare(stored: Sequence[StoredDevice], report: HostReport) -> ReportChanges:
    """A stored device that the report leaves out becomes missing, unless the host could not look at it."""
    reported = {facts.identity: facts for facts in report.devices}
    at_address = {identity.address: identity for identity in (*report.unselected, *reported)}
    updates, hand_overs, ids = [], [], {}
    for device in stored:
        old = device.facts
        if device.adopted and not old.product_id and (found := at_address.get(old.address)):
            old = replace(old, vendor_id=found.vendor_id, product_id=found.product_id)  # Cyborg did not store them
        ids[old.identity] = device.id
        facts = reported.get(old.identity)
        replaced = at_address.get(old.address, old.identity) != old.identity
        if facts is None:
            if device.bindings and (card := _card_of(old.address, report)):
                hand_overs.append(HandOver(device, card))
            if report.is_silent_on(old) or (device.adopted and report.file_state is not FileState.LOADED):
                continue
            # Once other hardware was seen at the address, only this device's return makes its handles good again.
            replaced |= device.replaced and old.address not in at_address
            facts = replace(old, health=Health.MISSING, reason=_why_missing(old, replaced, report), occupants=())
        if facts != old or replaced != device.replaced or device.adopted:
            is_news = replace(facts, occupants=()) != replace(old, occupants=())
            updates.append(DeviceUpdate(device, facts, replaced, is_news))
    added = [facts for identity, facts in reported.items() if identity not in ids]
    return ReportChanges(updates, added, hand_overs, ids)


def without_defects(report: HostReport) -> HostReport:
    """Take out the devices that a driver described wrongly. They keep their last state, and the host has a problem.

    An agent does this itself, unless it is older than the check.
    """
    defects = {device.address: defect for device in report.devices if (defect := device.defect())}
    if not defects:
        return report
    return replace(
        report,
        devices=tuple(device for device in report.devices if device.address not in defects),
        failed_addresses=(*report.failed_addresses, *defects),
        problems=(*report.problems, *(f"{address!r:.80} is left out: {why}" for address, why in defects.items())),
    )


def _why_missing(facts: Device, replaced: bool, report: HostReport) -> str:
    if replaced:
        return "other hardware has taken its address"
    if card := _card_of(facts.address, report):
        return f"it is now a place of the device {card.address}"
    if facts.identity in report.unselected:
        return "no rule in devices.yaml selects it any more"
    return "its host no longer finds it, or no rule in devices.yaml selects it"


def _card_of(address: str, report: HostReport) -> Device | None:
    cards = (card for card in report.devices if card.address != address)
    return next((card for card in cards if any(place.key == address for place in card.places)), None)
