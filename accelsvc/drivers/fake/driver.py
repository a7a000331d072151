"""The `fake` driver: one device, whose places have made-up PCI addresses."""

from collections.abc import Sequence
from dataclasses import replace

from accelsvc.drivers.base import Candidate, Driver
from accelsvc.model import pci
from accelsvc.model.inventory import Device, Offer, Place
from accelsvc.model.rules import Rule

DEVICE = Device("fake", "fake", "abcd", "abcd", "FPGA", "Fake device", needs_cleaning=False)
_FIRST_BUS = 0x0C


class FakeDriver(Driver):
    def discover(self) -> list[Candidate]:
        return [Candidate(DEVICE.address, vendor_id=DEVICE.vendor_id, product_id=DEVICE.product_id, accelerator=False)]

    def identify(self, address: str) -> Device:
        return DEVICE

    def describe(self, address: str, selected: Sequence[Candidate], rule: Rule) -> Device:
        numbers = range(1, (rule.count or 16) + 1)
        addresses = [f"0000:{_FIRST_BUS + n // 256:02x}:{n // 8 % 32:02x}.{n % 8}" for n in numbers]
        return replace(
            DEVICE,
            places=tuple(Place(key, pci.handle_fields(key)) for key in addresses),
            offers=(Offer("FPGA", "TEST_PCI", len(addresses), traits=("CUSTOM_FAKE_DEVICE",)),),
        )
