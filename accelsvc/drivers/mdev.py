"""Any mdev parent, on PCI or not."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from accelsvc.drivers import cards, mediated, parents, removal, vgpu
from accelsvc.drivers.base import Candidate, Driver, Host, Misconfigured
from accelsvc.drivers.sysfs import Parent, Sysfs
from accelsvc.model import names, pci
from accelsvc.model.inventory import Cleanup, Device, Size
from accelsvc.model.rules import Match, Rule


class MdevDriver(Driver):
    keys = frozenset({"type", "split", "pool"})

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._plain_parents = parents.Describer()

    @classmethod
    def check(cls, rule: Rule) -> None:
        if rule.match == Match():
            raise Misconfigured("the mdev driver needs a match")
        if not rule.wants_types:
            raise Misconfigured("the mdev driver needs a type, a split or a pool")

    def discover(self) -> Iterator[Candidate]:
        registered = set(self.host.sysfs.parent_names())
        functions = list(cards.candidates(self.host.sysfs))
        serving = {function.device_address for function in functions if function.address in registered}
        for function in functions:
            # Any other function may be a parent whose driver is not up yet.
            serves = function.device_address in serving
            yield replace(function, parent=function.address, only_by_name=not serves, accelerator=serves)
        for name in sorted(registered):
            if not pci.is_address(name):
                yield Candidate(name, parent=name)

    def identify(self, address: str) -> Device:
        if pci.is_address(address):
            return cards.identify(self.host.sysfs.function(address))
        return Device("mdev", address, type="MDEV", model=address)

    def describe(self, address: str, selected: Sequence[Candidate], rule: Rule) -> Device:
        device = self.identify(address)
        if not (found := mediated.parents_of(self.host.sysfs, address)):
            return cards.not_ready(device, "it shows no mdev types; its driver may not be loaded yet")
        card_trait = (
            names.custom("PCI", device.vendor_id, device.product_id)
            if device.vendor_id
            else names.custom("MDEV", address)
        )
        naming = mediated.Naming("CUSTOM_MDEV", card_trait, lambda kind: (names.custom("MDEV", kind.id),))
        if found[0].name == address and not _states_limits(found[0]):
            return self._plain_parents.describe(device, found[0], rule, naming)
        device = vgpu.Card(device, found, naming).describe(rule)
        # Every VF counts against the card, but the rule may have picked only some of them.
        chosen = {candidate.address for candidate in selected}
        if address in chosen:
            return device
        return replace(device, places=tuple(place for place in device.places if place.key in chosen))

    def types(self, address: str) -> list[Size]:
        return mediated.listed(mediated.parents_of(self.host.sysfs, address))

    def clean(self, cleanup: Cleanup) -> None:
        removal.remove(Sysfs(self.host.sysfs.root), cleanup.place, cleanup.uuid)


def _states_limits(parent: Parent) -> bool:
    return any(kind.max_instance for kind in parent.types.values())
