"""The two ways to change a card's VFs, which run as root and trust no argument."""

import subprocess

from accelsvc.drivers.base import NotClean
from accelsvc.drivers.kernel import children, disks
from accelsvc.drivers.kernel.sysfs import live_function
from accelsvc.drivers.privileged import SYSTEM_PATH, context

_SRIOV_MANAGE = "/usr/lib/nvidia/sriov-manage"


@context.entrypoint
def write_count(address: str, count: int) -> None:
    sysfs, card = live_function(address)
    # Only root can tell that the disk of a VF is in a ZFS pool, or is otherwise opened exclusively.
    try:
        with disks.claim([disk for vf in card.vfs for disk in children.of(sysfs, sysfs.function(vf)).block]):
            pass
    except disks.Claimed as claimed:
        raise NotClean(f"the host uses the disk of a VF: {claimed}") from None
    with open(f"{card.path}/sriov_numvfs", "w") as file:
        file.write(f"{count:d}")


@context.entrypoint
def sriov_manage(address: str, enable: bool) -> str:
    """Returns what it printed. It has no time limit: killed halfway, it would leave the card without its driver."""
    _, card = live_function(address)
    command = [_SRIOV_MANAGE, "-e" if enable else "-d", card.address]
    try:
        ended = subprocess.run(command, capture_output=True, env={"PATH": SYSTEM_PATH}, errors="replace")
    except FileNotFoundError:
        return f"{_SRIOV_MANAGE} is not installed; it comes with NVIDIA's vGPU host driver"
    return " ".join(f"{ended.stdout} {ended.stderr}".split())[-300:]
