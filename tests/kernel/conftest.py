"""One guest serves all tests, since Python is slow in it. Each test puts back what it changes."""

import pytest

from tests.kernel.guest import Guest, Service, compile_outside, require_libvirt_bindings, require_machine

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


@pytest.fixture(scope="session")
def guest():
    require_machine()
    machine = Guest()
    try:
        machine.run("modprobe -a mtty mdpy mbochs mtty_pci vfio-pci")
        yield machine
    finally:
        machine.power_off()


@pytest.fixture(scope="session")
def running(guest):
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

    require_libvirt_bindings()
    venv.install()
    compile_outside(venv.ROOT / "lib")
    return f"PYTHONPATH=/opt/libvirt-python {venv.BIN}/python"
