"""The oslo.privsep daemon, which starts on first use, and what it does as root for any driver.

An entry point trusts no argument. Operators' sudoers files name `context` in this module, so it must not move.
"""

import errno
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from oslo_config import cfg
from oslo_privsep import capabilities, daemon, priv_context

from accelsvc.drivers.base import NotClean
from accelsvc.drivers.kernel import serial_numbers
from accelsvc.drivers.kernel.sysfs import UUID, live_function

P = ParamSpec("P")
R = TypeVar("R")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MDEVCTL_TIMEOUT = 2  # seconds
_STARTING = threading.Lock()


def _helper_command() -> str:
    """Always the same command, without configuration files, so that sudoers can allow just this."""
    helper = shutil.which("privsep-helper", path=f"{os.path.dirname(sys.executable)}:{SYSTEM_PATH}")
    sudo = ["sudo", "-n"] if os.geteuid() else []
    return shlex.join([*sudo, helper or "privsep-helper"])


context = priv_context.PrivContext(
    "accelsvc.drivers",
    cfg_section="accelsvc_privsep",
    pypath=f"{__name__}.context",
    capabilities=[capabilities.CAP_DAC_OVERRIDE, capabilities.CAP_SYS_ADMIN],
)
# oslo.privsep reads only the global configuration, in which `$` would start a substitution.
cfg.CONF.set_default("helper_command", _helper_command().replace("$", "$$"), group="accelsvc_privsep")
# Erasing a drive, or reading a card that hangs, keeps a thread for long. Threads start only as they are needed.
cfg.CONF.set_default("thread_pool_size", 256, group="accelsvc_privsep")


def run(entrypoint: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call an entry point. Raises `NotClean`, with advice, if the daemon does not start."""
    try:
        with _STARTING:  # or oslo.privsep warns in each thread but the first
            if context.client_mode and context.channel is None:
                context.start()
        return entrypoint(*args, **kwargs)
    except daemon.FailedToDropPrivileges:
        raise NotClean("privsep-helper did not start; see the agent's log and its sudoers file") from None


@context.entrypoint
def mdevctl(action: str, uuid: str) -> str:
    """Returns what mdevctl wrote to stderr. If it blocks it is left running, so that it ties up no thread."""
    if action not in ("undefine", "stop") or not UUID.fullmatch(uuid):
        raise ValueError(f"refusing mdevctl {action!r} {uuid!r}")
    if not (program := shutil.which("mdevctl", path=SYSTEM_PATH)):
        return "it is not installed"
    process = subprocess.Popen(
        [program, action, "--uuid", uuid],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env={"PATH": SYSTEM_PATH},
        umask=0o022,
        errors="replace",
    )
    try:
        return " ".join(process.communicate(timeout=_MDEVCTL_TIMEOUT)[1].split())
    except subprocess.TimeoutExpired:
        return "it is still running"


@context.entrypoint
def is_group_open(group: str) -> bool:
    return is_group_busy(group)


def is_group_busy(group: str) -> bool:
    """Whether a guest has this IOMMU group open, which makes a second open fail. False without /dev/vfio."""
    if not (group.isascii() and group.isdigit()):
        return False
    try:
        os.close(os.open(f"/dev/vfio/{group}", os.O_RDONLY))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


@context.entrypoint
def serial_number(kind: str, address: str) -> str:
    _, function = live_function(address)
    return {"pcie": serial_numbers.pcie, "vpd": serial_numbers.vpd}[kind](function)
