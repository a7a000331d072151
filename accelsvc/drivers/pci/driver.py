"""The `pci` driver: passes through a function, or its VFs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from accelsvc.drivers.base import Candidate, Driver, Misconfigured
from accelsvc.drivers.kernel.sysfs import Function, Sysfs
from accelsvc.drivers.nvidia import vfs as nvidia_vfs
from accelsvc.drivers.shared import cards, passthrough
from accelsvc.model import names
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
    specificity = 0

    @classmethod
    def check(cls, rule: Rule) -> None:
        if rule.match == Match():
            raise Misconfigured("the pci driver needs a match")
        cards.check_addresses(rule)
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
        return passthrough.describe(
            sysfs, card, functions, rule, "CUSTOM_PCI", _traits(functions[0]), nvidia_vfs.is_vgpu
        )

    def suggest_match(self, address: str) -> dict[str, str]:
        """A card is never offered beside its VFs, whose product id may differ from its own."""
        sysfs = self.host.sysfs
        card = sysfs.function(address)
        offered = sysfs.function(card.vfs[0]) if card.vfs else card
        return {"vendor_id": offered.vendor_id, "product_id": offered.product_id}

    def clean(self, cleanup: Cleanup) -> None:
        passthrough.clean(Sysfs(self.host.sysfs.root), cleanup.place)

    def _card_and_vfs_to_come(self, candidate: Candidate) -> Iterator[Candidate]:
        sysfs = self.host.sysfs
        card = sysfs.function(candidate.address)
        yield replace(
            candidate, only_by_name=card.pci_class.startswith("06") or bool(passthrough.main_function(sysfs, card))
        )
        if card.possible_vfs and not card.vfs:
            # A stand-in for the VFs that are not enabled, so that a rule for them finds the card not ready.
            product_id = card.attribute("sriov_vf_device").zfill(4)
            yield replace(
                candidate, address="", card=card.address, parent=card.address, product_id=product_id, group=""
            )


def _traits(function: Function) -> tuple[str, ...]:
    vendor = (f"CUSTOM_PCI_{_VENDORS[function.vendor_id]}",) if function.vendor_id in _VENDORS else ()
    return (
        *vendor,
        names.custom("PCI_PRODUCT_ID", function.product_id),
        names.custom("PCI", function.vendor_id, function.product_id),
    )
