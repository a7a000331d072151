"""The serial numbers that tell a host's cards apart."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from accelsvc.drivers.base import Host
from accelsvc.drivers.kernel import serial_numbers
from accelsvc.drivers.kernel.readings import Pending, Unread
from accelsvc.drivers.kernel.sysfs import Function
from accelsvc.drivers.shared import drive_records

# Seconds that a scan waits for a first read. The longer wait lets privsep start before the first report.
_PATIENCE = {"pcie": 3.0, "vpd": 0.2}
_LONGEST = 64  # characters


def of_cards(host: Host, cards: list[Function], others: Iterable[Function]) -> dict[str, tuple[str, ...]]:
    """By address, those that can be read now and that no other function has. `others` are the rest of the host."""
    models = {card.model for card in cards}
    twins = [other for other in others if other.model in models and not other.physfn]
    # Some cards hang when their VPD is read, so those that the host keeps are not asked. Nor are those that a guest
    # has open, as the two would share one address register.
    idle = [card for card in cards if not card.is_open]
    found = [*_registers(host, "pcie", cards + twins), *_registers(host, "vpd", idle)]
    for card in cards + twins:
        if card.is_nvme and _is_real(number := drive_records.serial(host, card)):
            found.append((card.address, f"nvme:{number}"))
    owners = Counter(serial for _, serial in found)
    return {
        card.address: tuple(sorted(serial for at, serial in found if at == card.address and owners[serial] == 1))
        for card in cards
    }


def _registers(host: Host, kind: str, cards: list[Function]) -> list[tuple[str, str]]:
    numbers, readings, undecided = {}, {}, set()
    for card in cards:
        with suppress(OSError):
            if not host.sysfs.is_live:
                numbers[card] = serial_numbers.pcie(card) if kind == "pcie" else serial_numbers.vpd(card)
            elif host.can_be_root and not card.is_off_the_bus:
                readings[card] = host.readings.ask((kind, card.instance), partial(_read_as_root, kind, card.address))
    for card, reading in readings.items():
        try:
            numbers[card] = reading.result(_PATIENCE[kind])
        except Pending:
            undecided.add(card.model)  # it may turn out to share its number with the others of its model
        except Unread:
            continue
    return [
        (card.address, f"{kind}:{number}/{card.address[-1]}")
        for card, number in numbers.items()
        if _is_real(number) and card.model not in undecided
    ]


def _read_as_root(kind: str, address: str) -> str:
    from accelsvc.drivers import privileged  # slow to import

    return privileged.run(privileged.serial_number, kind, address)


def _is_real(number: str) -> bool:
    """Makers fill an unused field with zeroes, ones, or a mix of the two."""
    return len(number) <= _LONGEST and number.isascii() and number.isprintable() and bool(number.strip("0fF -"))
