"""The mdev definitions that Nova makes through libvirt, and whether this process can see them."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from accelsvc.drivers.kernel.sysfs import listing

DIRECTORY = PurePosixPath("/etc/mdevctl.d")
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


def exists(uuid: str) -> bool:
    return any(uuid in listing(f"{DIRECTORY}/{parent}") for parent in listing(str(DIRECTORY)))


def are_visible(proc: Path = Path("/proc")) -> bool:
    """Whether this process sees the same /etc/mdevctl.d as libvirt. A container may have an empty one of its own.

    It is taken to be the same if it is that of the machine's first process, or was mounted in on purpose.
    """
    ours = _mount_of_directory(proc / "self")
    if ours.point != PurePosixPath("/") and ours.root != PurePosixPath("/"):
        return True
    in_first_namespace = os.readlink(proc / "self/ns/pid") == _FIRST_PID_NAMESPACE
    return in_first_namespace and ours.source == _mount_of_directory(proc / "1").source


@dataclass(frozen=True, slots=True)
class _Mount:
    device: str
    root: PurePosixPath
    point: PurePosixPath

    @property
    def source(self) -> tuple[str, PurePosixPath]:
        return self.device, self.root / DIRECTORY.relative_to(self.point)


def _mount_of_directory(process: Path) -> _Mount:
    rows = (line.split() for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines())
    mounts = [_Mount(row[2], PurePosixPath(row[3]), PurePosixPath(row[4])) for row in rows]
    above = [mount for mount in mounts if DIRECTORY.is_relative_to(mount.point)]
    # Of two mounts on one point the later covers the earlier. A chroot lists none for its root.
    chroot = _Mount("", PurePosixPath("/"), PurePosixPath("/"))
    return max(reversed(above), key=lambda mount: len(mount.point.parts), default=chroot)
