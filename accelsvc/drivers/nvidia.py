"""NVIDIA cards: whole, or as vGPUs in whichever of the three layouts a card shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from accelsvc.drivers import cards, mediated, passthrough, removal, vendor_vfio, vgpu
from accelsvc.drivers.base import Candidate, Driver, Host, Misconfigured
from accelsvc.drivers.pci import check_addresses
from accelsvc.drivers.sysfs import Function, MdevType, Sysfs
from accelsvc.model import names
from accelsvc.model.inventory import Cleanup, Device, Size
from accelsvc.model.rules import Cost, Rule


class NvidiaDriver(Driver):
    keys = frozenset({"type", "split", "pool", "geometry", "managed", "unmanaged"})

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._vendor_vfio = vendor_vfio.Cards(host)

    @classmethod
    def check(cls, rule: Rule) -> None:
        check_addresses(rule)
        if not rule.wants_types:
            passthrough.check(rule)
        if rule.pool and (rule.unmanaged or not rule.managed):
            raise Misconfigured("a pool hands out mdevs, which are neither managed nor unmanaged")
        if rule.pool and (rule.pool.memory_mb or any(cost != Cost() for cost in rule.pool.types.values())):
            raise Misconfigured("pool: the sizes of an NVIDIA card come from sysfs, so list only its types")

    def discover(self) -> Iterator[Candidate]:
        for found in cards.candidates(self.host.sysfs):
            is_gpu = found.vendor_id == cards.NVIDIA and found.pci_class.startswith("03")
            if found.error or (is_gpu and not found.card):
                yield replace(found, parent=found.address)

    def identify(self, address: str) -> Device:
        return cards.identify(self.host.sysfs.function(address))

    def describe(self, address: str, selected: Sequence[Candidate], rule: Rule) -> Device:
        sysfs = self.host.sysfs
        card = sysfs.function(address)
        card_trait = names.custom("NVIDIA", card.product_id)
        if not rule.wants_types:
            return passthrough.describe(sysfs, card, [card], rule, "PGPU", (card_trait,))
        device = cards.identify(card)
        naming = mediated.Naming("VGPU", card_trait, lambda kind: _type_traits(card, kind))
        if found := mediated.parents_of(sysfs, address):
            return vgpu.Card(device, found, naming).describe(rule)
        if any(vendor_vfio.is_vgpu(sysfs, vf) for vf in card.vfs):
            return self._vendor_vfio.describe(device, rule, naming)
        return cards.not_ready(device, _why_no_types(card))

    def types(self, address: str) -> list[Size]:
        if found := mediated.parents_of(self.host.sysfs, address):
            return mediated.listed(found)
        return [Size(kind.id, kind.name) for kind in self._vendor_vfio.creatable(address).values()]

    def prepare(self, device: Device, held: bool) -> bool:
        return self._vendor_vfio.prepare(device, held)

    def clean(self, cleanup: Cleanup) -> None:
        sysfs = Sysfs(self.host.sysfs.root)
        if cleanup.handle_type == "MDEV":
            removal.remove(sysfs, cleanup.place, cleanup.uuid)
        elif cleanup.type_id and vendor_vfio.is_vgpu(sysfs, cleanup.place):
            self._vendor_vfio.clean(sysfs, cleanup.place, cleanup.type_id)
        else:
            passthrough.clean(sysfs, cleanup.place)


def _type_traits(card: Function, kind: MdevType) -> tuple[str, ...]:
    """Cyborg takes the name's second word. Where a board's name has spaces that is the same for all types."""
    words = kind.name.split()[1:] or [kind.label]
    spellings = (names.custom("NVIDIA", card.product_id, *part) for part in (words[:1], words))
    return tuple(dict.fromkeys(spellings))


def _why_no_types(card: Function) -> str:
    if card.driver != "nvidia":
        return f"its driver is {card.driver or 'not loaded'}, and vGPUs need NVIDIA's vGPU host driver"
    if card.possible_vfs and not card.vfs:
        return (
            "it shows no vGPU types yet; start the vGPU manager and, on Ampere or later, "
            f"run sriov-manage -e {card.address}"
        )
    return "it shows no vGPU types yet; start the vGPU manager"
