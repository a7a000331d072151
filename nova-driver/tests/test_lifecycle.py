"""A guest keeps its devices whenever Nova builds its XML."""

import pytest

from standins import mdev, pci

GPU = "0000:5e:00.0"
IMAGE = "155d900f-4e14-4e4c-a73d-069cbf4541e6"  # of Nova's Glance fixture
ACTIONS = {
    "hard reboot": ([("reboot", {"type": "HARD"})], "ACTIVE"),
    "stop and start": ([("os-stop",), ("os-start",)], "ACTIVE"),
    "rebuild": ([("rebuild", {"imageRef": IMAGE})], "ACTIVE"),
    "rescue": ([("rescue", {})], "RESCUE"),
    "unrescue": ([("rescue", {}), ("unrescue",)], "ACTIVE"),
    "unshelve": ([("shelve",), ("unshelve",)], "ACTIVE"),
}


@pytest.fixture
def serial():
    return mdev("mtty", "mtty-2")


@pytest.fixture
def server(host, serial):
    server = host.boot(pci(GPU, managed=False), serial)
    assert server.status == "ACTIVE", server.fault
    server.forget_xml()
    return server


@pytest.mark.parametrize("name", ACTIONS)
def test_devices_are_kept_and_a_lost_mdev_is_made_again(server, serial, sysfs, name):
    steps, status = ACTIONS[name]
    for step in steps:
        sysfs.remove_mdevs()
        server.act(*step)
    assert server.status == status, server.fault
    assert server.functions == [GPU]
    assert server.mdevs == [serial["attach_handle_uuid"]]
    assert sysfs.mdevs() == {serial["attach_handle_uuid"]: ("mtty", "mtty-2")}


def test_devices_are_kept_through_a_host_boot(host, server, serial, sysfs, configure):
    configure(resume_guests_state_on_host_boot=True)
    host.power_cycle()
    assert server.status == "ACTIVE"
    assert server.functions == [GPU]
    assert server.xml.xpath("devices/hostdev[@type='pci']/@managed") == ["no"]
    assert server.mdevs == list(sysfs.mdevs()) == [serial["attach_handle_uuid"]]
