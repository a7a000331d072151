"""Cyborg's `[pci] passthrough_whitelist` as the matches of pci rules."""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from accelsvc.model import pci

MAX_GLOBS = 1024  # of one entry
# The width and the largest value of each field of an address.
_FIELDS = {"domain": (4, 0xFFFF), "bus": (2, 0xFF), "slot": (2, 0x1F), "function": (1, 7)}
_ANYWHERE = "*:*:*.*"

Match = dict[str, list[str]]


def matches(lines: Iterable[str]) -> tuple[list[Match], list[str]]:
    """Also returns why any entry was left out. Raises `ValueError` for a line that Cyborg would refuse too."""
    left_out = []
    # A card is offered by one rule, so entries that pick VFs one by one must become one.
    addresses: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for line in filter(None, lines):
        for entry in _entries(line):
            ids = _hex(entry.get("vendor_id", "*"), 4, 0xFFFF), _hex(entry.get("product_id", "*"), 4, 0xFFFF)
            globs = _addresses(entry.get("address") or "")
            if entry.get("devname"):
                left_out.append(f"{json.dumps(entry)}: a rule cannot match an interface's name; give its address")
            elif ids == ("*", "*") and globs == [_ANYWHERE]:
                left_out.append(f"{json.dumps(entry)}: it takes every PCI function; name the devices")
            elif not globs:
                left_out.append(f"{json.dumps(entry)}: no address fits it")
            else:
                addresses[ids] |= dict.fromkeys(globs)
    found = []
    for ids, where in addresses.items():
        match = {key: [value] for key, value in zip(("vendor_id", "product_id"), ids, strict=True) if value != "*"}
        found.append(match if _ANYWHERE in where else match | {"address": sorted(where)})
    return found, left_out


def as_globs(names: Iterable[str]) -> list[str]:
    """Fewer globs that fit just the same names: those that differ only in their last character become one."""
    endings = defaultdict(list)
    for name in sorted(set(names)):
        if name[-1].isalnum() and not pci.is_glob(name):
            endings[name[:-1]].append(name[-1])
        else:
            endings[name].append("")
    globs = []
    for stem, last in endings.items():
        globs += [stem + end for end in last] if len(last) < 3 or "" in last else [f"{stem}[{''.join(last)}]"]
    return globs


def _entries(line: str) -> list[dict[str, object]]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"{line[:200]!r} is not a JSON object or a list of them")
    return entries


def _hex(text: object, width: int, most: int) -> str:
    if text == "*":
        return "*"
    if not (isinstance(text, str) and re.fullmatch(r"\s*(0x)?[0-9a-f]+\s*", text, re.I) and int(text, 16) <= most):
        raise ValueError(f"{text!r} is not * or a hex number up to {most:x}, in quotes")
    return f"{int(text, 16):0{width}x}"


def _addresses(address: object) -> list[str]:
    if isinstance(address, dict):
        choices = [_fitting(str(address.get(name, ".*")), *limits) for name, limits in _FIELDS.items()]
    else:
        # Cyborg reads the fields from the right, and one that is left out or empty fits anything.
        start, _, function = str(address).partition(".")
        fields = [*["*"] * (2 - start.count(":")), *start.split(":"), function]
        if len(fields) > len(_FIELDS):
            raise ValueError(f"{address!r} is not a PCI address such as 0000:3b:00.0")
        choices = [[_hex(text.strip() or "*", *limits)] for text, limits in zip(fields, _FIELDS.values(), strict=True)]
    if math.prod(map(len, choices)) > MAX_GLOBS:
        raise ValueError(f"{json.dumps(address)} would need more than {MAX_GLOBS} globs; write it more simply")
    return ["{}:{}:{}.{}".format(*fields) for fields in product(*choices)]


@functools.cache
def _fitting(pattern: str, width: int, most: int) -> list[str]:
    """Globs for the values of a field whose start fits the regular expression."""
    try:
        regex = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern[:200]!r} is not a regular expression: {error}") from None
    values = [text for number in range(most + 1) if regex.match(text := f"{number:0{width}x}")]
    return ["*"] if len(values) > most else as_globs(values)
