"""Installing the driver, and starting and stopping nova-compute with it."""

import importlib.metadata
import logging

import nova.context
import nova.virt.driver
import pytest
from nova.virt.libvirt import LibvirtDriver

from accelsvc_nova.arqs import Api
from cloud import OURS, STOCK

TRAIT = "CUSTOM_ACCELSVC_DRIVER"


def test_the_distribution_requires_nothing_and_keeps_out_of_other_packages():
    distribution = importlib.metadata.distribution("accelsvc-nova")
    assert not distribution.requires
    top_level = {file.parts[0] for file in distribution.files if not file.parts[0].endswith(".dist-info")}
    assert top_level == {"accelsvc_nova", "accelsvc_nova.pth"}


def test_the_trait_is_there_only_while_the_driver_is(cloud, host):
    assert TRAIT in host.traits()
    cloud._set_provider_traits(host.root, [*host.traits(), "HW_NIC_SRIOV"])
    others = set(host.traits()) - {TRAIT}
    host.restart(STOCK)
    assert set(host.traits()) == others
    host.restart(OURS)
    assert set(host.traits()) == others | {TRAIT}


def test_a_late_periodic_task_does_not_bring_the_trait_back(host):
    host.service.driver.cleanup_host(host.name)
    host.service.manager.reportclient.clear_provider_cache()
    host.service.manager.update_available_resource(nova.context.get_admin_context())
    assert TRAIT not in host.traits()


def test_a_failed_start_does_not_make_up_a_node_uuid(host, monkeypatch):
    driver = nova.virt.driver.load_compute_driver(host.service.manager.virtapi, OURS)
    monkeypatch.setattr("nova.virt.node.get_local_node_uuid", lambda: pytest.fail("it writes a compute_id file"))
    driver.cleanup_host(host.name)


def refusal(caplog):
    with pytest.raises(SystemExit, match="1"):
        nova.virt.driver.load_compute_driver(None, OURS)
    (record,) = (record for record in caplog.records if record.levelno >= logging.ERROR)
    assert not record.exc_info
    assert "\n" not in record.getMessage()
    return record.getMessage()


def test_a_nova_with_other_methods_is_refused_in_one_line(cloud, monkeypatch, caplog):
    monkeypatch.delattr(LibvirtDriver, "_vgpu_allocations")
    monkeypatch.setattr(LibvirtDriver, "_get_guest_config", lambda self, context, instance: None)
    assert "does not recognise _get_guest_config, _vgpu_allocations of Nova 3" in refusal(caplog)


def test_a_nova_without_service_credentials_is_refused_in_one_line(configure, caplog):
    configure(group="service_user", auth_type=None)
    assert "[service_user]" in refusal(caplog)


@pytest.mark.parametrize("path", [None, "", "/v2/"], ids=["catalog", "unversioned", "slash"])
def test_the_api_is_found_as_nova_finds_it(cloud, configure, path):
    configure(group="cyborg", endpoint_override=None if path is None else cloud.accelerators.url + path)
    before = cloud.accelerators.service_lists
    assert Api().bound_arqs("no-such-server", "host") == []
    assert cloud.accelerators.service_lists == before + 1
