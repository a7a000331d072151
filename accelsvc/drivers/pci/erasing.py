"""Erasing a whole NVMe drive. It runs as root, and is safe to begin again at any point."""

import fcntl
import os
import struct
import time
from collections.abc import Callable

from accelsvc.drivers.kernel import disks
from accelsvc.drivers.kernel.nvme import Controller, Sanitize
from accelsvc.drivers.kernel.sysfs import optional

POLL, SCAN_TIMEOUT = 0.5, 30  # seconds
_BLKRRPART, _BLKZEROOUT = 0x125F, 0x127F
_CHUNK = 1 << 30  # bytes; a process cannot be killed during one request

Disks = Callable[[], list[str]]  # lists the drive's disks as they are now


def erase(controller: Controller, its_disks: Disks) -> None:
    """Raises `disks.Claimed` if the host uses any of it. A sanitize that fails is never made up for with zeroes."""
    features = controller.features()
    can_sanitize = features.crypto_erase or features.block_erase
    if not (can_sanitize and controller.is_sanitizing()):
        with disks.claim(its_disks()):
            if can_sanitize:
                controller.start_sanitize(Sanitize.CRYPTO_ERASE if features.crypto_erase else Sanitize.BLOCK_ERASE)
    if can_sanitize:
        # One that was already running is as good as a new one, since the drive takes no writes meanwhile.
        while controller.is_sanitizing():
            time.sleep(POLL)
        if not controller.is_sanitized():
            raise OSError("the drive reports that its sanitize failed")
    with disks.claim(its_disks()):
        _expose_everything(controller)
    controller.rescan()
    with disks.claim(wait_for_disks(controller, its_disks), os.O_RDWR) as opened:
        for disk, descriptor in opened.items():
            if not can_sanitize:
                _write_zeroes(descriptor, disks.size(disk))
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            fcntl.ioctl(descriptor, _BLKRRPART)  # so that the kernel forgets the guest's partitions


def wait_for_disks(controller: Controller, its_disks: Disks) -> list[str]:
    """The drive's disks, once each attached namespace has one of its full size."""
    expected = {str(namespace): controller.size(namespace) for namespace in controller.attached()}
    deadline = time.monotonic() + SCAN_TIMEOUT
    while True:
        found = its_disks()
        if {optional(f"{disk}/nsid"): disks.size(disk) for disk in found} == expected:
            return found
        if time.monotonic() > deadline:
            raise OSError("the kernel does not show all of its namespaces in full; one may have an unusual format")
        time.sleep(POLL)


def _expose_everything(controller: Controller) -> None:
    """Undo what a guest did to the namespaces, which could hide data from us and capacity from the next guest."""
    features = controller.features()
    if not features.manages_namespaces:
        return
    namespaces = controller.namespaces()
    if features.capacity and (len(namespaces) != 1 or features.unallocated):
        for namespace in namespaces:
            controller.delete(namespace)
        controller.create(features.capacity)
    for namespace in sorted({*controller.namespaces()} - {*controller.attached()}):
        controller.attach(namespace)


def _write_zeroes(descriptor: int, size: int) -> None:
    """The kernel sends Write Zeroes, or plain writes to a drive that lacks that command."""
    for start in range(0, size, _CHUNK):
        fcntl.ioctl(descriptor, _BLKZEROOUT, struct.pack("QQ", start, min(_CHUNK, size - start)))
    os.fsync(descriptor)
