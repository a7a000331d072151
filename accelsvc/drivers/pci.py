"""Any PCI function, or the VFs of one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from accelsvc.drivers import cards, passthrough
from accelsvc.drivers.base import Candidate, Driver, Misconfigured
from accelsvc.drivers.sysfs import Function, Sysfs
from accelsvc.model import names, pci
from accelsvc.model.inventory import Cleanup, Device
from accelsvc.model.rules import Match, Rule

# The vendors for which Cyborg publishes a trait.
_VENDORS = {
    "102b": "MATROX",
    "10de": "NVIDIA",
    "10ee": "XILINX",
    "19e5": "HUAWEI",
    "1bd4": "INSPUR",
    "8086": "INTEL",
}


class PciDriver(Driver):
    keys = frozenset({"physical_network", "managed", "unmanaged"})

    @classmethod
    def check(cls, rule: Rule) -> None:
        if rule.match == Match():
            raise Misconfigured("the pci driver needs a match")
        check_addresses(rule)
        passthrough.check(rule)

    def discover(self) -> Iterator[Candidate]:
        for candidate in cards.candidates(self.host.sysfs):
            if candidate.error or candidate.card:
                yield candidate
                continue
            try:
                yield from self._card_and_vfs_to_come(candidate)
            except (OSError, ValueError) as error:
                yield replace(candidate, error=str(error))

    def identify(self, address: str) -> Device:
        return cards.identify(self.host.sysfs.function(address))

    def describe(self, address: str, selected: Sequence[Candidate], rule: Rule) -> Device:
        sysfs = self.host.sysfs
        card = sysfs.function(address)
        chosen = {candidate.address for candidate in selected}
        functions = [sysfs.function(vf) for vf in card.vfs if vf in chosen]
        if not functions and address not in chosen:
            return cards.not_ready(cards.identify(card), "its VFs are not enabled")
        functions = functions or [card]
        return passthrough.describe(sysfs, card, functions, rule, "CUSTOM_PCI", _traits(functions[0]))

    def clean(self, cleanup: Cleanup) -> None:
        passthrough.clean(Sysfs(self.host.sysfs.root), cleanup.place)

    def _card_and_vfs_to_come(self, candidate: Candidate) -> Iterator[Candidate]:
        sysfs = self.host.sysfs
        card = sysfs.function(candidate.address)
        yield replace(candidate, only_by_name=card.is_bridge or bool(passthrough.main_function(sysfs, card)))
        if card.possible_vfs and not card.vfs:
            # So that a rule for its VFs finds the card not ready, rather than gone.
            product_id = card.attribute("sriov_vf_device").zfill(4)
            yield replace(
                candidate, address="", card=card.address, parent=card.address, product_id=product_id, group=""
            )


def check_addresses(rule: Rule) -> None:
    for name in (*rule.match.address, *rule.match.parent):
        if ":" not in name and not pci.is_glob(name):
            raise Misconfigured(f"match: {name!r} is not a PCI address such as 0000:3b:00.0")


def _traits(function: Function) -> tuple[str, ...]:
    vendor = (f"CUSTOM_PCI_{_VENDORS[function.vendor_id]}",) if function.vendor_id in _VENDORS else ()
    return (
        *vendor,
        names.custom("PCI_PRODUCT_ID", function.product_id),
        names.custom("PCI", function.vendor_id, function.product_id),
    )
