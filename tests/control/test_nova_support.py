"""A host is offered only what its Nova can attach, and a handle tells Nova how to attach it."""

from dataclasses import replace
from uuid import uuid4

import pytest

from accelsvc.clients.placement import Placement
from accelsvc.conductor import driver_watch
from accelsvc.model.inventory import Place
from tests.support import hardware

VGPU, PCI = {"resources:VGPU": "1"}, {"resources:CUSTOM_PCI": "1"}
NOVA_33, NOVA_34 = ["COMPUTE_ACCELERATORS"], ["COMPUTE_ACCELERATORS", "OWNER_NOVA"]
DRIVER = "CUSTOM_ACCELSVC_DRIVER"
UNMANAGED = hardware.with_offer(hardware.card(), managed=False)
MTTY = replace(hardware.t4(), address="mtty", places=(Place("mtty", {"parent": "mtty"}, shared=True),))


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.placement.ok("PUT", f"/traits/{DRIVER}")
    return rig


def host_with(rig, root_traits, *devices):
    host = rig.host()
    rig.placement.set_part(host.root, "traits", root_traits)
    host.report(*devices)
    return host


@pytest.mark.parametrize(
    ("device", "group", "stock_nova", "cause"),
    [
        (hardware.t4(), VGPU, NOVA_33, "older than 34"),
        (MTTY, VGPU, NOVA_34, "not a PCI device"),
        (UNMANAGED, PCI, NOVA_34, "rebind"),
    ],
    ids=["mdev", "mtty", "unmanaged"],
)
def test_a_device_is_offered_only_while_its_nova_can_attach_it(rig, device, group, stock_nova, cause):
    host = host_with(rig, stock_nova, device, hardware.card("0000:d8:00.0"))
    assert not any(host.free(0).values())
    assert host.free(1) == {"CUSTOM_PCI": 1}
    assert cause in host.devices()[0]["reason"]
    assert "accelsvc.LibvirtDriver" in host.try_boot(group, allocate=False)[1].fault
    assert not host.beat().nova_attaches_unmanaged

    rig.placement.set_part(host.root, "traits", [*stock_nova, DRIVER])
    rig.pass_time(11), rig.settle()
    assert host.beat().nova_attaches_unmanaged
    instance = host.boot(group)

    rig.placement.set_part(host.root, "traits", stock_nova)
    driver_watch.check(rig.db, Placement(rig.conf))
    rig.settle()
    assert cause in host.devices()[0]["reason"]
    assert not any(host.free(0).values())
    assert rig.nova.arqs_of(instance)[0]["attach_handle_type"]


def test_the_operators_word_is_enough_for_an_unmanaged_function(rig):
    host = host_with(rig, NOVA_33, hardware.with_offer(UNMANAGED, nova_attaches_unmanaged=True))
    assert rig.nova.arqs_of(host.boot(PCI))[0]["attach_handle_info"]["managed"] is False


def test_with_our_driver_a_class_may_be_shared_with_novas_mdevs_but_a_card_may_not(rig):
    host = host_with(rig, [*NOVA_34, DRIVER], hardware.t4(), hardware.t4("0000:d8:00.0"))
    rig.placement.make_provider(f"{host.name}_pci_0000_d8_00_0", host.root, {"VGPU": 4})
    rig.verify()
    assert [host.free(index) for index in range(2)] == [{"VGPU": 8}, {"VGPU": 0}]


ADDRESS = {"domain": "0000", "bus": "5e", "device": "00", "function": "0"}
MDEV = ADDRESS | {"asked_type": "nvidia-231"}
FUNCTION = ADDRESS | {"physical_network": None}
PLAIN = {"stateful": False, "numa_node": None}


@pytest.mark.parametrize(
    ("device", "group", "before", "added"),
    [
        (hardware.card(), PCI, FUNCTION, PLAIN | {"managed": True}),
        (UNMANAGED, PCI, FUNCTION | {"managed": False}, PLAIN),
        (hardware.card(stateful=True, numa_node=1), PCI, FUNCTION, {"managed": True, "stateful": True, "numa_node": 1}),
        (hardware.t4("0000:5e:00.0"), VGPU, MDEV, {"stateful": False, "numa_node": 0}),
    ],
    ids=["plain", "unmanaged", "disk", "mdev"],
)
def test_the_keys_of_a_handle_at_each_version(rig, device, group, before, added):
    instance = host_with(rig, [*NOVA_34, DRIVER], device).boot(group)
    for caller in (rig.nova, rig.admin.at("2.3")):
        assert caller.arqs_of(instance)[0]["attach_handle_info"] == before
    assert rig.admin.at("2.4").arqs_of(instance)[0]["attach_handle_info"] == before | added


@pytest.mark.parametrize("arqs", [0, 1])
def test_an_allocation_that_stays_larger_than_its_arqs_is_a_problem_of_the_host(rig, arqs):
    host, instance = rig.host(hardware.t4()), str(uuid4())
    host.boot(VGPU)
    assert rig.placement.allocate(instance, {host.root: {"VCPU": 1}, host.provider(): {"VGPU": 2}})
    if arqs:
        host.boot(VGPU, allocate=False, instance=instance)
    rig.verify()
    assert host.view()["problems"] == []  # Nova may be about to bind it
    rig.set(orphan_grace=0), rig.verify()
    (problem,) = host.view()["problems"]
    assert f"server {instance} has an allocation" in problem

    host.report(hardware.t4(), hardware.card())  # a pass that looks only at the new card
    assert host.view()["problems"] == [problem]
    host.delete(instance)
    rig.pass_time(61), rig.settle()
    assert host.view()["problems"] == []
