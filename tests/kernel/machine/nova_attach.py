"""Runs in the guest: hands the ARQs on its input to Nova's libvirt driver, as a server's start does."""

import json
import sys

import nova.conf
from nova import objects

objects.register_all()

from nova.virt import fake  # noqa: E402
from nova.virt.libvirt import driver  # noqa: E402

nova.conf.CONF([], project="nova", default_config_files=[])
libvirt_driver = driver.LibvirtDriver(fake.FakeVirtAPI())
# Nova's own connection is to the QEMU driver, which is slow to open and not needed for an mdev.
connection = driver.libvirt.open("nodedev:///system")
libvirt_driver._host.get_connection = lambda: connection
print(json.dumps(libvirt_driver._allocate_cyborg_mdevs(json.load(sys.stdin))))
