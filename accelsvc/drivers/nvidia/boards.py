"""How many time-sliced vGPUs a board takes, for the layout whose sysfs does not say.

A board is known by its name in its vGPU types, since some share a PCI id. The figures agree with the
example configuration of NVIDIA/vgpu-device-manager.
"""

import re

from accelsvc.drivers.kernel.sysfs import MdevType

# Board, gigabytes and series: `L40S-8Q`.
_NAME = re.compile(r"(?P<board>.+)-(?P<gb>[1-9]\d*)[A-Z]?")
_MOST_VGPUS = 32  # the host driver's limit for one GPU without MIG
_BOARDS_BY_GB = {
    16: ("A2", "A16"),
    24: ("A10", "A30", "L2", "L4", "RTXA5000", "RTXA5500"),
    32: ("RTX5000-Ada",),
    40: ("A100", "A100X", "A800"),
    48: ("A40", "L20", "L40", "L40S", "RTXA6000", "RTX5880-Ada", "RTX6000-Ada"),
    64: ("H100XS",),
    80: ("A100D", "A100DX", "A800D", "A800DX", "H100", "H100XM", "H800", "H800XM"),
    94: ("H100L", "H100XL", "H800L"),
    96: ("GH200", "H20", "RTX Pro 6000 Blackwell DC"),
    141: ("H20X", "H200", "H200X"),
    144: ("GH200L",),
    180: ("B200X",),
}
_MEMORY_GB = {board: gb for gb, boards in _BOARDS_BY_GB.items() for board in boards}
# By the board's and the type's gigabytes, where NVIDIA allows fewer than would fit.
_EXCEPTIONS = {(141, 8): 16}


def most_vgpus(kind: MdevType) -> int | None:
    """On one GPU that serves only this size. None for a board that is not known here, or a MIG-backed type."""
    name = _NAME.fullmatch(kind.short_name)
    if not name or name["board"] not in _MEMORY_GB:
        return None
    whole, size = _MEMORY_GB[name["board"]], int(name["gb"])
    return _EXCEPTIONS.get((whole, size), min(whole // size, _MOST_VGPUS))
