"""Admin commands for an NVMe controller, as the NVMe base specification lays them out. They need root."""

import ctypes
import fcntl
import struct
from dataclasses import dataclass
from enum import IntEnum

_ADMIN_COMMAND, _RESCAN = 0xC0484E41, 0x4E46  # ioctls
_COMMAND = struct.Struct("<BxxxI16xQ4xII20xII")  # of nvme_passthru_cmd: opcode, nsid, buffer, length, cdw10, ms, result
_PAGE, _ALL_NAMESPACES, _TIMEOUT_MS = 4096, 0xFFFFFFFF, 600_000


class Opcode(IntEnum):
    GET_LOG_PAGE = 0x02
    IDENTIFY = 0x06
    NAMESPACE_MANAGEMENT = 0x0D
    NAMESPACE_ATTACHMENT = 0x15
    SANITIZE = 0x84


class Page(IntEnum):
    """What Identify returns."""

    NAMESPACE = 0x00
    CONTROLLER = 0x01
    ATTACHED_NAMESPACES = 0x02
    ALL_NAMESPACES = 0x10


class Sanitize(IntEnum):
    BLOCK_ERASE = 2
    CRYPTO_ERASE = 4


@dataclass(frozen=True, slots=True)
class Features:
    controller_id: int
    multi_port: bool  # it may have more than one PCIe port
    crypto_erase: bool
    block_erase: bool
    write_zeroes: bool
    manages_namespaces: bool
    capacity: int  # bytes; 0 if it does not say
    unallocated: int  # bytes that are in no namespace


class Controller:
    """Every method raises `OSError` if the drive refuses."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def features(self) -> Features:
        page = self._identify(Page.CONTROLLER)
        return Features(
            controller_id=_number(page, 78, 2),
            multi_port=bool(page[76] & 1),
            crypto_erase=bool(page[328] & 1),
            block_erase=bool(page[328] & 2),
            write_zeroes=bool(page[520] & 8),
            manages_namespaces=bool(page[256] & 8),
            capacity=_number(page, 280, 16),
            unallocated=_number(page, 296, 16),
        )

    def attached(self) -> list[int]:
        return self._namespaces(Page.ATTACHED_NAMESPACES)

    def namespaces(self) -> list[int]:
        """Those that are detached as well."""
        return self._namespaces(Page.ALL_NAMESPACES) if self.features().manages_namespaces else self.attached()

    def size(self, namespace: int) -> int:
        """In bytes."""
        page = self._identify(Page.NAMESPACE, namespace)
        block_format = page[26] & 0x0F | (page[26] & 0x60) >> 1
        return _number(page, 0, 8) << page[130 + 4 * block_format]

    def delete(self, namespace: int) -> None:
        self._send(Opcode.NAMESPACE_MANAGEMENT, namespace, 1)

    def create(self, size: int) -> None:
        """A namespace in the first block format that has no metadata and that Linux can use."""
        page = self._identify(Page.NAMESPACE, _ALL_NAMESPACES)
        formats = struct.iter_unpack("<HBx", page[128 : 132 + 4 * min(page[25], 15)])
        for index, (metadata, exponent) in enumerate(formats):
            if not metadata and 9 <= exponent <= 12:
                blocks = size >> exponent
                self._send(Opcode.NAMESPACE_MANAGEMENT, 0, 0, struct.pack("<QQ10xB", blocks, blocks, index))
                return
        raise OSError("it has no plain block format")

    def attach(self, namespace: int) -> None:
        self._send(Opcode.NAMESPACE_ATTACHMENT, namespace, 0, struct.pack("<HH", 1, self.features().controller_id))

    def rescan(self) -> None:
        """Have the kernel bring its disks in line with the namespaces, in the background."""
        fcntl.ioctl(self._descriptor, _RESCAN)

    def start_sanitize(self, action: Sanitize) -> None:
        self._send(Opcode.SANITIZE, 0, action)

    def is_sanitizing(self) -> bool:
        return self._sanitize_status() == 2

    def is_sanitized(self) -> bool:
        """Whether the latest sanitize succeeded, however long ago that was."""
        return self._sanitize_status() in (1, 4)

    def _sanitize_status(self) -> int:
        log, words = 0x81, 128
        return self._send(Opcode.GET_LOG_PAGE, _ALL_NAMESPACES, log | (words - 1) << 16, b"", 4 * words)[2] & 7

    def _namespaces(self, page: Page) -> list[int]:
        found: list[int] = []
        while True:
            listed = struct.unpack("<1024I", self._identify(page, last := max(found, default=0)))
            more = [namespace for namespace in listed if namespace > last]
            found += more
            if len(more) < len(listed):
                return found

    def _identify(self, page: Page, namespace: int = 0) -> bytes:
        return self._send(Opcode.IDENTIFY, namespace, page, b"")

    def _send(self, opcode: Opcode, namespace: int, cdw10: int, data: bytes | None = None, size: int = _PAGE) -> bytes:
        buffer = ctypes.create_string_buffer(data or b"", size)
        pointer, length = (0, 0) if data is None else (ctypes.addressof(buffer), size)
        command = bytearray(_COMMAND.pack(opcode, namespace, pointer, length, cdw10, _TIMEOUT_MS, 0))
        if status := fcntl.ioctl(self._descriptor, _ADMIN_COMMAND, command):
            raise OSError(f"it answers the command {opcode.name} with the status {status:#x}")
        return buffer.raw


def _number(page: bytes, offset: int, length: int) -> int:
    return int.from_bytes(page[offset : offset + length], "little")
