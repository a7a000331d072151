"""What the host's drivers have made of a PCI function, however deep: a disk may be behind SCSI, USB or VMD."""

import os
import re
from dataclasses import dataclass, field

from accelsvc.drivers.kernel.sysfs import Function, Sysfs, listing

_NAMESPACE = re.compile(r"nvme(\d+)(c\d+)?(n\d+)")
# Large directories that hold none of these.
_BARREN = frozenset({"power", "msi_irqs", "mdev_supported_types", "hwmon", "sriov", "sriov_admin", "vfio-dev"})


@dataclass(slots=True)
class Children:
    """Directories in sysfs, by the kernel's name for their class."""

    block: list[str] = field(default_factory=list)  # whole disks
    net: list[str] = field(default_factory=list)
    infiniband: list[str] = field(default_factory=list)
    drm: list[str] = field(default_factory=list)
    has_hidden_interface: bool = False  # sysfs shows only those of one network namespace


def of(sysfs: Sysfs, function: Function) -> Children:
    found = Children()
    classes = {"block": found.block, "net": found.net, "infiniband": found.infiniband, "drm": found.drm}
    pending = [function.path]
    while pending:
        for entry in _directories(pending.pop()):
            if entry.name in classes:
                members = listing(entry.path)
                classes[entry.name] += [f"{entry.path}/{name}" for name in members]
                found.has_hidden_interface |= entry.name == "net" and not members
            elif namespace := _NAMESPACE.fullmatch(entry.name):
                # With multipath the controller has only a hidden path, and the disk belongs to its subsystem.
                system, is_path, number = namespace.groups()
                disk = f"{sysfs.root}/devices/virtual/nvme-subsystem/nvme-subsys{system}/nvme{system}{number}"
                found.block.append(disk if is_path else entry.path)
            elif entry.name not in _BARREN:
                pending.append(entry.path)
    return found


def _directories(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []
