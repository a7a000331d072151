"""A guest keeps its devices whenever Nova builds its XML."""

import threading

import pytest

from cloud import IMAGE, STOCK
from standins import mdev, pci

GPU = "0000:5e:00.0"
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


def test_a_host_boot_waits_for_the_api_and_for_the_parent(cloud, host, server, sysfs, configure):
    configure(resume_guests_state_on_host_boot=True)
    cloud.accelerators.errors = [503, 500]
    sysfs.remove_parent("mtty")
    threading.Timer(2, sysfs.add_parent, ["mtty"]).start()
    host.power_cycle()
    assert server.status == "ACTIVE"
    assert server.functions == [GPU]
    assert not cloud.accelerators.errors


def test_a_host_boot_waits_only_once_and_then_starts_only_other_guests(cloud, host, server, configure):
    second, plain = host.boot(pci("0000:5f:00.0")), host.boot()
    plain.forget_xml()
    configure(resume_guests_state_on_host_boot=True, arq_binding_timeout=1)
    cloud.accelerators.errors = [503] * 1000
    host.power_cycle()
    assert server.status == second.status == "ERROR"
    assert server.xml is None
    assert plain.status == "ACTIVE"
    assert plain.xml is not None

    cloud.accelerators.errors.clear()
    server.hard_reboot()
    assert server.status == "ACTIVE"
    assert server.functions == [GPU]


def test_a_host_boot_gives_up_on_a_parent_sooner_than_on_the_api(cloud, host, server, sysfs, configure, monkeypatch):
    monkeypatch.setattr("nova.virt.accelsvc._PARENT_SECONDS", 0)
    configure(resume_guests_state_on_host_boot=True, arq_binding_timeout=60)
    sysfs.remove_parent("mtty")
    cloud.accelerators.errors = [503, 503]
    before = cloud.accelerators.service_lists
    host.power_cycle()
    assert server.status == "ERROR"
    assert cloud.accelerators.service_lists == before + 3


def test_a_user_does_not_wait_for_an_api_that_is_down(cloud, server):
    cloud.accelerators.errors = [503]
    server.hard_reboot()
    assert "the accelerator API could not be read" in server.fault


def test_a_withdrawn_handle_is_not_attached_at_a_host_boot(cloud, host, server, configure):
    configure(resume_guests_state_on_host_boot=True)
    cloud.accelerators.errors = [409]
    host.power_cycle()
    assert server.status == "ERROR"
    assert server.xml is None


def test_a_changed_handle_replaces_the_old_one(server):
    gpu, serial = server.arqs
    gpu.update(pci("0000:60:00.0"))
    serial.update(mdev("mdpy", "mdpy-vga"))
    server.act("rescue", {})
    assert server.functions == ["0000:60:00.0"]
    assert server.mdevs == [serial["attach_handle_uuid"]]


def test_a_soft_reboot_stays_soft_until_a_handle_changes(server):
    server.soft_reboot()
    assert server.fault == ""
    assert server.xml is None

    gpu, serial = server.arqs
    gpu.update(pci("0000:60:00.0"))
    server.soft_reboot()
    assert server.functions == ["0000:60:00.0"]

    serial.update(mdev("mdpy", "mdpy-vga"))
    server.soft_reboot()
    assert server.mdevs == [serial["attach_handle_uuid"]]


def test_a_soft_reboot_is_refused_after_a_release(cloud, server):
    cloud.accelerators.arqs.remove(server.arqs[0])
    server.soft_reboot()
    assert "only 1 of its 2 accelerator requests are left" in server.fault
    assert server.status == "ACTIVE"


def test_a_soft_reboot_drops_a_function_that_no_arq_holds(cloud, start_host):
    host = start_host(driver=STOCK)  # which does not record how many ARQs there were
    server = host.boot(pci(GPU), pci("0000:5e:00.1"))
    assert len(server.functions) == 2
    host.restart()
    cloud.accelerators.arqs.remove(server.arqs[1])
    server.soft_reboot()
    assert server.functions == [GPU]


def test_a_server_in_error_is_bound_anew_by_shelving_once_its_state_is_reset(cloud, host, server, configure):
    configure(resume_guests_state_on_host_boot=True)
    cloud.accelerators.arqs.remove(server.arqs[0])
    host.power_cycle()
    server.act("shelve")
    assert server.status == "ERROR"

    server.act("os-resetState", {"state": "active"})
    server.act("shelve")
    server.act("unshelve")
    assert server.status == "ACTIVE"
    assert server.functions == [GPU]


def test_unrescue_does_not_start_the_saved_xml_with_a_device_that_has_moved(server):
    server.act("rescue", {})
    server.forget_xml()
    server.arqs[0].update(pci("0000:60:00.0"))
    server.act("unrescue")
    assert "a hard reboot attaches them" in server.fault
    assert server.status == "ERROR"
    assert server.xml is None

    server.hard_reboot()
    assert server.status == "ACTIVE"
    assert server.functions == ["0000:60:00.0"]


def test_an_evacuation_ignores_the_allocation_on_the_host_that_it_leaves(cloud, host, start_host, server):
    target = start_host()
    target.offer(pci("0000:61:00.0"), profile=server.arqs[0]["device_profile_name"])
    (service,) = cloud.api.get_services(host=host.name)
    cloud.api.put_service(service["id"], {"forced_down": True})
    server.act("evacuate", {"host": target.name})
    assert server.fault == ""
    assert server.functions == ["0000:61:00.0"]


def test_a_guest_of_the_stock_driver_is_taken_over(start_host, configure):
    host = start_host(driver=STOCK)
    whole, robbed = (host.boot(pci(GPU), pci("0000:5f:00.0"), resources={"PGPU": 2}) for _ in range(2))
    host.cloud.accelerators.arqs.remove(robbed.arqs[0])
    whole.forget_xml()
    configure(resume_guests_state_on_host_boot=True)
    host.power_cycle()
    assert whole.functions == [GPU, "0000:5f:00.0"]
    assert robbed.status == "ERROR"


def test_a_guest_without_accelerators_needs_no_accelerator_api(cloud, host):
    before = cloud.accelerators.service_lists
    server = host.boot()
    server.hard_reboot()
    assert server.status == "ACTIVE"
    assert cloud.accelerators.service_lists == before
