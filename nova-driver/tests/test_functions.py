"""PCI functions in the guest's XML, and what real libvirt makes of it."""

import copy
import os
import random
import shutil
import subprocess
import tempfile
import uuid

import pytest
from lxml import etree
from nova.tests.fixtures import NeutronFixture, libvirt

from cloud import STOCK, address_of
from standins import mdev, pci

GPU = ["0000:5e:00.0", "0000:5e:00.1", "0000:5e:00.3"]
SECOND_GPU = ["0001:5e:00.0", "0001:5e:00.1"]
VFS = ["0000:3c:02.0", "0000:3c:02.1"]
WITHOUT_FUNCTION_0 = ["0000:d8:00.1", "0000:d8:00.2"]
ALONE = ["0000:d9:00.0"]
PORTS_VF = "0000:81:00.1"  # of Nova's libvirt fixture
NETWORK = NeutronFixture.network_1["id"]


def test_only_managed_false_keeps_libvirt_from_rebinding(host):
    others = {"physical_network": None, "stateful": False, "numa_node": 1}
    server = host.boot(pci("0000:01:00.4", managed=False, **others), pci(GPU[0], managed=True), pci(ALONE[0]))
    assert server.functions == ["0000:01:00.4", GPU[0], ALONE[0]]
    assert server.xml.xpath("devices/hostdev/@managed") == ["no", "yes", "yes"]


@pytest.fixture(params=[("pc", 0), ("q35", 0), ("q35", 8)], ids=str)
def crowded(request, host, sysfs, configure):
    machine, spare_ports = request.param
    configure(group="libvirt", hw_machine_type=[f"x86_64={machine}"], num_pcie_ports=spare_ports)
    sysfs.add_vfs("0000:3c:00.0", *VFS)
    addresses = GPU + SECOND_GPU + VFS + WITHOUT_FUNCTION_0 + ALONE
    random.Random(str(request.param)).shuffle(addresses)
    server = host.boot(*map(pci, addresses), mdev("mtty", "mtty-1"), networks=[{"uuid": NETWORK}])
    assert server.xml.find("os/type").get("machine") == machine
    return server


def guest_addresses(domain):
    placed = domain.xpath("devices/hostdev[@type='pci'][address]")
    return {address_of(each.find("source/address")): address_of(each.find("address")) for each in placed}


def test_the_functions_of_a_card_share_a_guest_slot(crowded):
    asked = guest_addresses(crowded.xml)
    assert sorted(asked) == GPU + SECOND_GPU
    first_functions = crowded.xml.xpath("devices/hostdev[address/@multifunction='on']/source/address")
    assert sorted(map(address_of, first_functions)) == [GPU[0], SECOND_GPU[0]]

    defined = define_in_real_libvirt(crowded.xml)
    given = guest_addresses(defined)
    slots = {}
    for source, address in sorted(given.items()):
        slots.setdefault(address[:-2], []).append(source)
    assert sorted(slots.values()) == sorted([GPU, SECOND_GPU, *([each] for each in VFS + WITHOUT_FUNCTION_0 + ALONE)])
    assert [given[source][-1] for source in GPU] == ["0", "1", "3"]
    if "q35" in defined.find("os/type").get("machine"):
        bus = int(given[GPU[0]].split(":")[1], 16)
        assert defined.xpath(f"devices/controller[@type='pci'][@index={bus}]/@model") == ["pcie-root-port"]


def define_in_real_libvirt(domain):
    """Have libvirt's QEMU driver, embedded in virsh, check the XML against its schema and place every device."""
    if not (shutil.which("virsh") and shutil.which("qemu-system-x86_64")):
        (pytest.fail if os.environ.get("ACCELSVC_TESTS_REQUIRE_ALL") else pytest.skip)("needs virsh and QEMU")
    domain = copy.deepcopy(domain)
    domain.set("type", "qemu")
    etree.strip_elements(domain, "disk", "cpu")  # the fixtures' disks and processor are made up
    # For root, libvirt insists on an account that only its daemon's package creates.
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chmod(home, 0o777)
        etree.ElementTree(domain).write(f"{home}/guest.xml")
        commands = f"define --validate {home}/guest.xml; dumpxml {domain.findtext('uuid')}"
        virsh = ["virsh", "--quiet", "--connect", f"qemu:///embed?root={home}", commands]
        environment = {"HOME": home, "PATH": os.defpath}
        result = subprocess.run(virsh, user=user, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return etree.fromstring(result.stdout)


@pytest.fixture
def nic_host(start_host):
    return start_host(pci_info=libvirt.HostPCIDevicesInfo(num_pfs=1, num_vfs=1))


def boot_with_port(host, *flavors_handles):
    profile = host.offer(pci(PORTS_VF, physical_network=None), resources={"CUSTOM_NIC": 1})
    port = copy.deepcopy(host.cloud.neutron.ports_with_accelerator[0])
    port |= {"id": str(uuid.uuid4()), "device_profile": profile, "binding:vif_type": "hw_veb"}
    host.cloud.neutron._ports[port["id"]] = port | {"binding:vif_details": {"vlan": 100}}
    return host.boot(*flavors_handles, networks=[{"port": port["id"]}])


@pytest.mark.parametrize("functions", [[], GPU[:1]])
def test_a_ports_vf_is_attached_once(nic_host, functions):
    server = boot_with_port(nic_host, *map(pci, functions))
    assert server.status == "ACTIVE", server.fault
    server.act("os-stop")
    server.forget_xml()
    server.act("os-start")
    assert server.status == "ACTIVE", server.fault
    assert server.functions == functions
    assert [address_of(each) for each in server.xml.iterfind("devices/interface/source/address")] == [PORTS_VF]


def test_the_stock_driver_attaches_it_twice(nic_host):
    server = boot_with_port(nic_host, pci(GPU[0]))
    nic_host.restart(STOCK)
    server.hard_reboot()
    assert PORTS_VF in server.functions
    assert [address_of(each) for each in server.xml.iterfind("devices/interface/source/address")] == [PORTS_VF]


def test_a_port_whose_vf_was_released_is_not_plugged(cloud, nic_host):
    server = boot_with_port(nic_host)
    server.act("os-stop")
    cloud.accelerators.arqs.remove(*server.arqs)
    server.act("os-start")
    assert server.status == "SHUTOFF"
    assert "one of its ports" in server.fault
