"""Our mdevs are made from their handles, and are kept apart from Nova's own."""

import pytest
from nova.tests.fixtures import libvirt

from standins import address_fields, handle, mdev

CARD = "0000:3b:00.0"
NOVAS_CARD, NOVAS_TYPE = libvirt.MDEVCAP_DEV1_PCI_ADDR, libvirt.NVIDIA_11_VGPU_TYPE


def test_an_mdev_of_any_parent_is_made_and_attached(host, sysfs):
    of_cyborg = handle("MDEV", **address_fields("0000:af:00.0"), asked_type="nvidia-11")
    handles = [mdev("mtty", "mtty-1"), mdev("mdpy", "mdpy-vga"), mdev(CARD, "nvidia-11"), of_cyborg]
    server = host.boot(*handles)
    assert server.mdevs == [each["attach_handle_uuid"] for each in handles]
    assert [sysfs.mdevs()[uuid] for uuid in server.mdevs] == [
        ("mtty", "mtty-1"),
        ("mdpy", "mdpy-vga"),
        (CARD, "nvidia-11"),
        ("0000:af:00.0", "nvidia-11"),
    ]


def test_the_right_mdev_is_used_as_it_is(host, sysfs):
    wanted = mdev(CARD, "nvidia-11")
    sysfs.create_mdev(CARD, "nvidia-11", wanted["attach_handle_uuid"])
    sysfs.full = True
    assert host.boot(wanted).mdevs == [wanted["attach_handle_uuid"]]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [(("mtty", "mtty-1"), ("mtty", "mtty-2")), ((CARD, "nvidia-11"), ("0000:af:00.0", "nvidia-11"))],
)
def test_an_mdev_of_another_type_or_parent_is_refused_and_left_alone(host, sysfs, wanted, found):
    server = host.boot(mdev(*wanted))
    (uuid,) = server.mdevs
    server.act("os-stop")
    sysfs.remove_mdevs()
    sysfs.create_mdev(*found, uuid)
    server.act("os-start")
    assert server.status == "SHUTOFF"
    assert "exists with another type or parent" in server.fault
    assert sysfs.mdevs() == {uuid: found}


def test_no_guest_starts_when_the_kernel_refuses_the_mdev(host, sysfs, caplog):
    sysfs.full = True
    server = host.boot(mdev("mtty", "mtty-1"))
    assert server.status == "ERROR"
    assert server.xml is None
    assert "No space left on device" in caplog.text


@pytest.fixture
def host_with_novas_vgpus(start_host, configure, monkeypatch):
    configure(group="devices", enabled_mdev_types=[NOVAS_TYPE])
    cards = libvirt.HostPCIDevicesInfo(num_pfs=0, num_vfs=0, num_mdevcap=1)
    host = start_host(pci_info=cards, mdev_info=libvirt.HostMdevDevicesInfo())
    monkeypatch.setattr(host.service.driver, "_create_mdev", lambda parent, kind, uuid: list_in_libvirt(host, uuid))
    return host


def list_in_libvirt(host, uuid):
    uuid = uuid or mdev(CARD, NOVAS_TYPE)["attach_handle_uuid"]
    name = f"mdev_{uuid.replace('-', '_')}"
    host.service.driver._get_connection().mdev_info.devices[name] = libvirt.FakeMdevDevice(name, NOVAS_TYPE, NOVAS_CARD)
    return uuid


def test_nova_leaves_our_vgpu_allocation_alone(host_with_novas_vgpus):
    ours = mdev(CARD, "nvidia-11")
    server = host_with_novas_vgpus.boot(ours, resources={"VGPU": 1})
    assert server.status == "ACTIVE", server.fault
    assert server.mdevs == [ours["attach_handle_uuid"]]


def test_a_guest_keeps_an_mdev_of_novas_beside_one_of_ours(host_with_novas_vgpus):
    server = host_with_novas_vgpus.boot(mdev("mtty", "mtty-1"), extra_specs={"resources:VGPU": "1"})
    first = server.mdevs
    assert len(set(first)) == 2
    server.forget_xml()
    server.soft_reboot()
    assert server.xml is None
    server.hard_reboot()
    assert server.mdevs == first


def test_a_vgpu_of_novas_needs_no_answer_about_its_provider(host_with_novas_vgpus, unreadable_traits):
    server = host_with_novas_vgpus.boot(extra_specs={"resources:VGPU": "1"})
    assert server.status == "ACTIVE", server.fault
    assert not unreadable_traits


def test_nova_neither_counts_nor_takes_an_mdev_of_ours_on_its_own_card(cloud, host_with_novas_vgpus, sysfs):
    host = host_with_novas_vgpus
    places = host.service.driver._get_gpu_inventories()
    sysfs.add_parent("0000:81:00.0", NOVAS_TYPE)
    released = host.boot(mdev("0000:81:00.0", NOVAS_TYPE))
    ours = list_in_libvirt(host, *released.mdevs)
    cloud.api.delete_server(released.id)

    assert host.service.driver._get_gpu_inventories() == places
    (novas,) = host.boot(extra_specs={"resources:VGPU": "1"}).mdevs
    assert novas != ours
