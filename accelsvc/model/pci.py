"""PCI addresses and ids, from the ways that people write them to the way that the kernel does."""

import re

_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([01][0-9a-f])\.([0-7])")
_HEX = re.compile(r"(?:0x)?([0-9a-f]+)")
_GLOB = re.compile(r"(?:[0-9a-f*?]|\[!?[0-9a-f-]+\])+")
_WIDTH_AND_MOST = ((4, 0xFFFFFFFF), (2, 0xFF), (2, 0x1F), (1, 7))


def is_address(name: str) -> bool:
    return _ADDRESS.fullmatch(name) is not None


def is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def handle_fields(address: str) -> dict[str, str]:
    """The four fields of an attach handle. Nova pastes them into libvirt's names as they are."""
    return dict(zip(("domain", "bus", "device", "function"), re.split("[:.]", address), strict=True))


def device_name(text: str) -> str:
    """A PCI address or a glob of them, padded and with its domain. Without a colon it is another name."""
    if ":" not in text:
        return text.lower()
    wrong = ValueError(f"{text!r} is not a PCI address such as 0000:3b:00.0")
    *outer, last = text.lower().split(":")
    fields = [*outer, *last.split(".", 1)]
    open_ended = "." not in last
    if open_ended and not last.endswith("*"):
        raise wrong
    if len(outer) == 1 and not (open_ended and len(outer[0].removeprefix("0x")) >= 4):
        fields.insert(0, "0")
    if len(outer) > 2:
        raise wrong
    padded = []
    for field, (width, most) in zip(fields, _WIDTH_AND_MOST, strict=False):
        if (number := _HEX.fullmatch(field)) and int(number[1], 16) <= most:
            padded.append(f"{int(number[1], 16):0{width}x}")
        elif is_glob(field) and _GLOB.fullmatch(field):
            padded.append(field)
        else:
            raise wrong
    return ":".join(padded[:3]) + "".join(f".{function}" for function in padded[3:])


def device_id(text: str) -> str:
    """A vendor or product id. Fewer than four digits may be what a YAML tool made of `0010`."""
    if not re.fullmatch(r"0x[0-9a-f]{1,4}|[0-9a-f]{4}", text.lower()):
        raise ValueError(f"{text!r} is not four hex digits, such as 10de")
    return f"{int(text, 16):04x}"


def device_class(text: str) -> str:
    """A class code, or its first two or four digits."""
    if not (digits := re.fullmatch(r"(?:0x)?((?:[0-9a-f]{2}){1,3})", text.lower())):
        raise ValueError(f"{text!r} is not a class of two, four or six hex digits, such as 0302")
    return digits[1]


def moved(address: str, old_card: str, new_card: str) -> str:
    """Where a function of a card is once the card's address has changed. A VF keeps its distance from its PF."""
    if not all(map(is_address, (address, old_card, new_card))):
        return new_card if address == old_card else address
    number = (_routing_id(address) - _routing_id(old_card) + _routing_id(new_card)) % 0x10000
    return f"{handle_fields(new_card)['domain']}:{number >> 8:02x}:{number >> 3 & 0x1F:02x}.{number & 7}"


def _routing_id(address: str) -> int:
    fields = handle_fields(address)
    return int(fields["bus"], 16) << 8 | int(fields["device"], 16) << 3 | int(fields["function"], 16)
