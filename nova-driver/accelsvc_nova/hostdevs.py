"""The guest's <hostdev> elements for PCI handles."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from nova.virt.libvirt import config

from accelsvc_nova.arqs import Arq

# Nova gives no device a guest address, and libvirt fills the root bus from below, around the slots that are taken.
_HIGHEST_SLOT = 0x1E


class _Function(config.LibvirtConfigGuestHostdevPCI):  # type: ignore[misc]
    """Nova's element, which can also say where the guest sees it."""

    def __init__(self, arq: Arq) -> None:
        super().__init__()
        self.domain, self.bus, self.slot, self.function = source_of(arq)
        self.managed = "yes" if arq.info.get("managed", True) else "no"
        self.guest_address: dict[str, str] = {}

    def format_dom(self) -> Any:
        element = super().format_dom()
        if self.guest_address:
            element.append(element.makeelement("address", self.guest_address))
        return element


def source_of(arq: Arq) -> tuple[str, ...]:
    return tuple(f"{int(arq.info[key], 16):#x}" for key in ("domain", "bus", "device", "function"))


def add_functions(guest: Any, arqs: list[Arq], sysfs: Path) -> None:
    """Add them all. The functions of one card share a guest slot, where its driver looks for them."""
    by_host_slot: dict[tuple[str, ...], list[_Function]] = defaultdict(list)
    for arq in arqs:
        function = _Function(arq)
        guest.add_device(function)
        if not (sysfs / f"bus/pci/devices/{arq.address}/physfn").is_symlink():  # a VF is a device by itself
            by_host_slot[source_of(arq)[:3]].append(function)
    cards = [
        functions
        for _, functions in sorted(by_host_slot.items())
        if len(functions) > 1 and any(function.function == "0x0" for function in functions)
    ]
    for number, functions in enumerate(cards):
        bus, slot = _take_slot(guest, number)
        for function in functions:
            function.guest_address = {"type": "pci", "bus": hex(bus), "slot": hex(slot), "function": function.function}
            if function.function == "0x0":
                function.guest_address["multifunction"] = "on"


def _take_slot(guest: Any, number: int) -> tuple[int, int]:
    machine = guest.os_mach_type or ""
    if "q35" not in machine and not machine.startswith("virt"):
        return 0, _HIGHEST_SLOT - number
    # A PCI Express card needs a root port of its own, whose index is the number of the bus behind it.
    port = config.LibvirtConfigGuestPCIeRootPortController()
    port.index = number + 1
    guest.add_device(port)
    return port.index, 0


def in_xml(xml: str) -> tuple[set[str], set[str]]:
    """The host's addresses of a guest's PCI functions, and the UUIDs of its mdevs."""
    guest = config.LibvirtConfigGuest()
    guest.parse_str(xml)
    functions = [device for device in guest.devices if isinstance(device, config.LibvirtConfigGuestHostdevPCI)]
    mdevs = {device.uuid for device in guest.devices if isinstance(device, config.LibvirtConfigGuestHostdevMDEV)}
    return {_spelled((each.domain, each.bus, each.slot, each.function)) for each in functions}, mdevs


def addresses_of(arqs: list[Arq]) -> set[str]:
    return {_spelled(source_of(arq)) for arq in arqs}


def _spelled(source: tuple[str, ...]) -> str:
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(part, 16) for part in source))
