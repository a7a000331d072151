"""The serial numbers in a PCI function's own registers. Only root can read them. Each is empty if there is none."""

import struct
from typing import BinaryIO

from accelsvc.drivers.kernel.sysfs import Function

_FIRST_EXTENDED_CAPABILITY, _DEVICE_SERIAL_NUMBER = 0x100, 3
_VPD_NAME, _VPD_READ_ONLY = 0x82, 0x90


def pcie(function: Function) -> str:
    """The Device Serial Number capability, as 16 hex digits. Reading it changes nothing on the device."""
    if shown := function.attribute("serial_number"):  # only recent kernels have this file
        return shown.replace("-", "")
    try:
        with open(f"{function.path}/config", "rb", buffering=0) as config:
            return _find_capability(config)
    except FileNotFoundError:
        return ""


def vpd(function: Function) -> str:
    """The SN field of the Vital Product Data, from the section that a guest cannot write. It can take seconds."""
    try:
        with open(f"{function.path}/vpd", "rb", buffering=0) as file:
            tag, fields = _vpd_section(file)
            if tag == _VPD_NAME:
                tag, fields = _vpd_section(file)
    except FileNotFoundError:
        return ""
    while tag == _VPD_READ_ONLY and len(fields) >= 3:
        end = 3 + fields[2]
        if fields.startswith(b"SN"):
            return fields[3:end].decode("ascii", "replace").strip("\0 ")
        fields = fields[end:]
    return ""


def _find_capability(config: BinaryIO) -> str:
    offset, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while offset >= _FIRST_EXTENDED_CAPABILITY and offset not in seen:
        seen.add(offset)
        config.seek(offset)
        header = int.from_bytes(config.read(4), "little")
        if header & 0xFFFF == _DEVICE_SERIAL_NUMBER:
            return config.read(8)[::-1].hex()
        offset = header >> 20 & 0xFFC
    return ""


def _vpd_section(file: BinaryIO) -> tuple[int, bytes]:
    tag, length = struct.unpack("<BH", file.read(3).ljust(3, b"\0"))
    return tag, file.read(length) if tag in (_VPD_NAME, _VPD_READ_ONLY) else b""
