"""All that runs as root, in an oslo.privsep daemon that starts on first use. It trusts no argument."""

import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from oslo_privsep import capabilities, daemon, priv_context

from accelsvc.drivers.base import NotClean
from accelsvc.drivers.sysfs import UUID
from accelsvc.model import pci

P = ParamSpec("P")
R = TypeVar("R")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PATIENCE = 2


class _Context(priv_context.PrivContext):
    def helper_command(self, sockpath: str) -> list[str]:
        """Always the same command, without configuration files, so that sudoers can allow just this."""
        path = f"{os.path.dirname(sys.executable)}:{_SYSTEM_PATH}"
        helper = shutil.which("privsep-helper", path=path) or "privsep-helper"
        sudo = ["sudo", "-n"] if os.geteuid() else []
        return [*sudo, helper, "--privsep_context", f"{__name__}.context", "--privsep_sock_path", sockpath]


context = _Context(
    __name__,
    cfg_section="accelsvc_privsep",
    capabilities=[capabilities.CAP_DAC_OVERRIDE, capabilities.CAP_SYS_ADMIN],
)


def run(entrypoint: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    try:
        if context.channel is None:
            context.start()
    except (daemon.FailedToDropPrivileges, OSError):
        raise NotClean("privsep-helper did not start; see the agent's log and its sudoers file") from None
    return entrypoint(*args, **kwargs)


@context.entrypoint
def mdevctl(action: str, uuid: str) -> str:
    """Returns its complaint, if any. One that blocks is left to finish, and keeps no thread waiting."""
    if action not in ("undefine", "stop") or not UUID.fullmatch(uuid):
        raise ValueError(f"refusing mdevctl {action!r} {uuid!r}")
    if not (program := shutil.which("mdevctl", path=_SYSTEM_PATH)):
        return "it is not installed"
    process = subprocess.Popen(
        [program, action, "--uuid", uuid],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env={"PATH": _SYSTEM_PATH},
        umask=0o022,
        errors="replace",
    )
    try:
        return " ".join(process.communicate(timeout=_PATIENCE)[1].split())
    except subprocess.TimeoutExpired:
        return "it is still running"


@context.entrypoint
def is_group_open(group: str) -> bool:
    """A VFIO group can be opened only once. False also where its device file cannot be seen."""
    if not (group.isascii() and group.isdigit()):
        return False
    try:
        os.close(os.open(f"/dev/vfio/{group}", os.O_RDONLY))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


@context.entrypoint
def set_vgpu_type(address: str, number: int) -> None:
    if not pci.is_address(address):
        raise ValueError(f"refusing the address {address!r}")
    with open(f"/sys/bus/pci/devices/{address}/nvidia/current_vgpu_type", "w") as file:
        file.write(f"{number:d}")
