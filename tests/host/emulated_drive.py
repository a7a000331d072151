"""A stand-in for an NVMe drive and its kernel driver, at the level of ioctls. No device is opened."""

import errno
import os
import shutil
import struct
from ctypes import memmove, string_at
from pathlib import Path

BLOCK, CAPACITY = 512, 64 * 512
INVALID = 0x4002


class Drive:
    """`media` is the whole flash, and each namespace a range of it, so a deleted one leaves its data behind."""

    def __init__(self, host, address, serial="S1", sanitize=0):
        self.host, self.address, self.sanitize = host, address, sanitize
        files = {"nvme/nvme0/serial": serial, "nvme/nvme0/state": "live", "driver_override": "(null)"}
        self.controller = host.function(address, "144d", "a808", "010802", "nvme", **files) / "nvme/nvme0"
        self.media = bytearray(CAPACITY)
        self.namespaces, self.attached = {1: range(CAPACITY)}, {1}
        self.sanitized_with, self.status, self.outcome, self.polls_left = [], 0, 1, 0
        self.multi_port = False
        self.claimed = False  # by the host
        self._nodes = {}
        self.rescan()

    def rescan(self):
        for disk in self.controller.glob("nvme0n*"):
            shutil.rmtree(disk)
        for n in self.attached:
            self.host.write(self.controller / f"nvme0n{n}", {"nsid": n, "size": len(self.namespaces[n]) // 512})

    def open_node(self, directory, flags):
        if flags & os.O_EXCL and self.claimed:
            raise OSError(errno.EBUSY, "busy")
        name, node = Path(directory).name, self.host.root.parent / "node"
        extent = self.namespaces[int(name[6:])] if name != "nvme0" else range(0)
        node.unlink(missing_ok=True)
        node.write_bytes(self.media[extent.start : extent.stop])
        descriptor = os.open(node, os.O_RDWR)
        self._nodes[descriptor] = extent
        return descriptor

    def ioctl(self, descriptor, request, argument=None):
        if request == 0x4E46:
            self.rescan()
        elif request == 0x127F:
            start, length = struct.unpack("QQ", argument)
            start += self._nodes[descriptor].start
            self.media[start : start + length] = bytes(length)
        elif request == 0xC0484E41:
            fields = struct.unpack("<BBHIIIQQII6III", argument)
            opcode, nsid, pointer, length, cdw10 = (fields[n] for n in (0, 3, 7, 9, 10))
            answer = self._admin(opcode, nsid, cdw10, string_at(pointer, length) if length else b"")
            if isinstance(answer, int):
                return answer
            memmove(pointer, bytes(answer).ljust(length, b"\0"), length)
        return 0

    def _admin(self, opcode, nsid, cdw10, data):
        if opcode == 0x06:
            return self._identify(cdw10, nsid)
        if opcode == 0x02 and cdw10 & 0xFF == 0x81:
            self.polls_left -= 1
            if self.status == 2 and self.polls_left < 0:
                self.status = self.outcome
                if self.outcome == 1:
                    self.media[:] = bytes(CAPACITY)
            return struct.pack("<HH", 0, self.status)
        if self.status == 2:
            return 0x1D  # sanitize in progress
        if opcode == 0x84 and self.sanitize & {4: 1, 2: 2}[cdw10]:
            self.sanitized_with.append(cdw10)
            self.status, self.polls_left = 2, 3
        elif opcode == 0x0D and cdw10 == 1:
            del self.namespaces[nsid]
            self.attached.discard(nsid)
        elif opcode == 0x0D and not self.namespaces and data[26] == 1:
            self.namespaces[1] = range(int.from_bytes(data[:8], "little") * BLOCK)
        elif opcode == 0x15 and cdw10 == 0 and data[:4] == b"\x01\x00\x07\x00":
            self.attached.add(nsid)
        else:
            return INVALID
        return 0

    def _identify(self, cns, nsid):
        page = bytearray(4096)
        if cns == 1:
            page[76] = self.multi_port
            page[78], page[256], page[328], page[520] = 7, 8, self.sanitize, 8
            struct.pack_into("<Q8xQ", page, 280, CAPACITY, CAPACITY - sum(map(len, self.namespaces.values())))
        elif cns == 0:
            struct.pack_into("<Q", page, 0, len(self.namespaces.get(nsid, ())) // BLOCK)
            page[25], page[26], page[128:136] = 1, 1, b"\x08\x00\x09\x00\x00\x00\x09\x00"  # format 0 has metadata
        else:
            return b"".join(struct.pack("<I", n) for n in sorted({2: self.attached, 0x10: self.namespaces}[cns]))
        return page
