"""Whether the host uses a disk. A disk is named by its directory in sysfs."""

import errno
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os.path import basename
from pathlib import Path

from accelsvc.drivers.kernel.sysfs import Sysfs, listing, optional, read

_NOTHING_FOUND = 2  # blkid's exit status


class Claimed(Exception):
    """Something else has the disk to itself."""


def size(disk: str) -> int:
    """In bytes. Sysfs counts 512 at a time, whatever the disk's blocks are."""
    return int(optional(f"{disk}/size") or 0) * 512


def visible_use(sysfs: Sysfs, disk: str) -> str | None:
    """A use that anyone can see. `claim` also finds the others, such as a ZFS pool or a container's mount."""
    proc = sysfs.root.parent / "proc"
    mounts = [row for process in ("self", "1") for row in _rows(proc / process / "mountinfo")]
    swaps = {basename(row[0]) for row in _rows(proc / "swaps")}
    file_systems = f"{sysfs.root}/fs"
    for part in (disk, *(f"{disk}/{name}" for name in listing(disk) if name.startswith(basename(disk)))):
        name, number = basename(part), optional(f"{part}/dev")
        if holders := listing(f"{part}/holders"):
            return f"{name} is held by {holders[0]}"
        if point := next((row[4] for row in mounts if row[2] == number), None):
            return f"{name} is mounted on {point}"
        if name in swaps:
            return f"{name} is swap"
        # These lists are the same in every container, and btrfs is in no mount table under its disks' numbers.
        for kind in ("ext4", "xfs", "f2fs"):
            if os.path.isdir(f"{file_systems}/{kind}/{name}"):
                return f"{name} is mounted as {kind}"
        for volume in listing(f"{file_systems}/btrfs"):
            if name in listing(f"{file_systems}/btrfs/{volume}/devices"):
                return f"{name} is mounted as btrfs"
    return None


@contextmanager
def claim(disks: Iterable[str], mode: int = os.O_RDONLY) -> Iterator[dict[str, int]]:
    """As root, open those that have a medium. The kernel refuses while anything has mounted, swaps on or has pooled
    any part of one, and allows none of that until they are closed."""
    with ExitStack() as stack:
        opened = {}
        for disk in filter(size, disks):
            try:
                opened[disk] = open_node(disk, mode | os.O_EXCL)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    raise Claimed(f"{basename(disk)} is mounted, in a pool or held by a program") from None
                raise
            stack.callback(os.close, opened[disk])
        yield opened


def contents(disk: str) -> str | None:
    """As root, name the file system, pool or partition table that is on it, whether or not that is active."""
    if not (blkid := shutil.which("blkid", path="/usr/sbin:/sbin:/usr/bin:/bin")):
        raise OSError("blkid is not installed")
    descriptor = open_node(disk, os.O_RDONLY)
    try:
        os.pread(descriptor, 512, 0)  # blkid would take a disk that it cannot read for a blank one
        argv = [blkid, "--probe", "-o", "value", "-s", "TYPE", "-s", "PTTYPE", "/proc/self/fd/0"]
        answer = subprocess.run(argv, stdin=descriptor, capture_output=True, errors="replace")
    finally:
        os.close(descriptor)
    if answer.returncode == _NOTHING_FOUND and not answer.stderr:
        return None
    return f"{basename(disk)} holds data ({' '.join(answer.stdout.split())[:40] or 'of an unknown kind'})"


def open_node(directory: str, flags: int) -> int:
    """Open the node of a device in sysfs. A container's /dev may be out of date, so its numbers are compared."""
    node = f"/dev/{basename(directory).replace('!', '/')}"
    try:
        descriptor = os.open(node, flags)
    except FileNotFoundError:
        raise OSError(f"there is no {node}; in a container, mount the host's /dev") from None
    number = os.fstat(descriptor).st_rdev
    if f"{os.major(number)}:{os.minor(number)}" != read(f"{directory}/dev"):
        os.close(descriptor)
        raise OSError(f"{node} is another device than sysfs says; in a container, mount the host's /dev")
    return descriptor


def _rows(table: Path) -> list[list[str]]:
    with suppress(FileNotFoundError, PermissionError):
        return [line.split() for line in table.read_text(errors="replace").split("\n") if line]
    return []
