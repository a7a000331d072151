"""One guest serves all tests, since Python is slow in it. Each test puts back what it changes."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.kernel.guest import Guest, Service

TOOLS = ("qemu-system-x86_64", "busybox", "depmod", "gcc-12", "make", "xz", "apt-get")
RULES = """
version: 1
devices:
  - {driver: mdev, match: {parent: mtty}, type: mtty-1}
  - {driver: mdev, match: {parent: mdpy}, type: mdpy-xga}
  - driver: mdev
    match: {parent: mbochs}
    pool:
      memory_mb: 256
      types: {mbochs-small: {memory_mb: 4}, mbochs-medium: {memory_mb: 16}, mbochs-large: {memory_mb: 64}}
  - {driver: mdev, match: {address: "81:00.0"}, type: pci-2}
  - {driver: pci, match: {address: "00:03.0"}}
  - {driver: pci, match: {parent: "01:00.0"}}
"""


def unavailable(reason):
    (pytest.fail if os.environ.get("ACCELSVC_TESTS_REQUIRE_ALL") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def guest():
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [tool for tool in TOOLS if not shutil.which(tool, path=path)]:
        unavailable(f"the emulated machine needs {', '.join(missing)}")
    if (platform.freedesktop_os_release().get("VERSION_CODENAME"), platform.machine()) != (
        "bookworm",
        "x86_64",
    ):
        unavailable("the emulated machine is built from the packages of a Debian 12 host on amd64")
    machine = Guest()
    try:
        machine.run("modprobe -a mtty mdpy mbochs mtty_pci vfio-pci")
        yield machine
    finally:
        machine.power_off()


@pytest.fixture(scope="session")
def running(guest):
    warm_up()
    guest.write("/etc/devices.yaml", RULES)
    service = Service(guest)
    service.start()
    return service


@pytest.fixture
def service(running):
    yield running
    print(running.log())


@pytest.fixture(scope="session")
def nova_python():
    """A command that runs Python in the guest with both Nova and libvirt's bindings."""
    from tests.cloud import venv

    if sys.version_info[:2] != (3, 11):
        unavailable("Debian 12's libvirt bindings need Python 3.11")
    venv.install()
    script = "import nova.objects as o; o.register_all(); import nova.virt.libvirt.driver, nova.virt.fake"
    subprocess.run([venv.BIN / "python", "-c", script], check=True, capture_output=True)
    return f"PYTHONPATH=/run/bindings {venv.BIN}/python"


def warm_up():
    """The guest cannot save compiled modules, and compiles very slowly."""
    script = "import accelsvc.cmd.standalone, accelsvc.drivers.privileged, placement.deploy"
    subprocess.run([sys.executable, "-c", script], check=True)
