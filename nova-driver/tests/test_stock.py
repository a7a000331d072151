"""What doc/nova-limits.rst says of Nova itself. A failure on a new release means that the page is out of date."""

import datetime

import nova.context
import nova.version
import pytest
from oslo_utils import timeutils
from oslo_utils.fixture import TimeFixture

from cloud import STOCK
from standins import mdev, pci

GPU = "0000:5e:00.0"


def test_the_stock_driver_loses_functions_in_a_rescue_and_at_a_host_boot(start_host, configure):
    host = start_host(driver=STOCK)
    rescued, resumed = host.boot(pci(GPU, managed=False)), host.boot(pci("0000:5f:00.0"))
    assert rescued.xml.xpath("devices/hostdev/@managed") == ["yes"]
    rescued.act("rescue", {})
    assert rescued.status == "RESCUE", rescued.fault
    assert rescued.functions == []

    configure(resume_guests_state_on_host_boot=True)
    host.power_cycle(STOCK)
    assert resumed.status == "ACTIVE"
    assert resumed.functions == []
    resumed.hard_reboot()
    assert resumed.functions == ["0000:5f:00.0"]


def test_the_stock_driver_does_not_attach_mtty(start_host):
    server = start_host(driver=STOCK).boot(mdev("mtty", "mtty-1"), pci(GPU))
    if int(nova.version.version_string().split(".")[0]) >= 34:
        assert server.status == "ERROR"
    else:
        assert server.status == "ACTIVE"
        assert server.xml.findall("devices/hostdev") == []


@pytest.mark.parametrize("action", ["migrate", "suspend"])
def test_the_api_refuses_to_move_or_suspend(cloud, host, action):
    server = host.boot(pci(GPU))
    reply = cloud.api.api_post(f"/servers/{server.id}/action", {action: None}, check_response_status=[400])
    assert "accelerators" in str(reply.body)


def test_a_create_without_networks_fails(cloud, host, monkeypatch):
    monkeypatch.setattr(cloud.api, "microversion", "2.36")
    flavor = cloud._create_flavor(name="no-networks", extra_spec={"accel:device_profile": host.offer(pci(GPU))})
    server = cloud._wait_for_state_change(
        cloud.api.post_server({"server": cloud._build_server(flavor_id=flavor)}), "ERROR"
    )
    assert "Failure getting accelerator requests" in server["fault"]["message"]


def test_a_delayed_offload_sticks_until_the_state_is_reset(cloud, host, configure):
    configure(shelved_offload_time=1)
    server = host.boot(pci(GPU))
    server.act("shelve")
    with TimeFixture(timeutils.utcnow() + datetime.timedelta(hours=1)):
        host.service.manager._poll_shelved_instances(nova.context.get_admin_context())
    assert cloud.api.get_server(server.id)["OS-EXT-STS:task_state"] == "shelving_offloading"

    server.act("os-resetState", {"state": "error"})
    server.forget_xml()
    server.hard_reboot()
    assert server.status == "ACTIVE"
    assert server.functions == [GPU]


def test_a_server_without_arqs_cannot_be_shelved(cloud, host):
    server = host.boot(pci(GPU))
    cloud.accelerators.arqs.remove(*server.arqs)
    server.act("shelve")
    assert cloud.api.get_server(server.id)["OS-EXT-STS:task_state"] == "shelving"
