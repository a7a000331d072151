"""A device is its hardware, not its address. Where that cannot be told, marks cover all that it could be."""

from dataclasses import replace

import pytest

from accelsvc.model.inventory import Health, Identity
from tests.support import hardware
from tests.support.hardware import address_in, card
from tests.support.rig import Machine

PCI = {"resources:CUSTOM_PCI": "1"}
A, B, C = "0000:10:00.0", "0000:11:00.0", "0000:12:00.0"
BY = {"serial": lambda n: {"serials": (f"pcie:{n}/0",)}, "slot": lambda n: {"location": f"0000:00:0{n}.0/00.0"}}


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def machine(rig, tmp_path):
    return lambda *devices: Machine(rig, tmp_path, *devices)


def handle_refusal(rig, instance):
    reply = rig.nova("GET", f"/v2/accelerator_requests?instance={instance}")
    assert reply.code == "accelerator.arq.device_replaced"
    return reply.fault


def is_on_sale(host, address):
    index = host.index(address)
    offered = any(host.free(index).values())
    if not offered:
        assert host.try_boot(PCI, index=index, allocate=False)[1].status == 409
    return offered


@pytest.mark.parametrize("by", BY)
def test_guests_and_drains_follow_cards_that_change_places(rig, machine, by):
    one, two = BY[by](1), BY[by](2)
    host = machine(hardware.nic(A, **one), hardware.nic(B, **two))
    instance, uuid, provider = host.boot(PCI), host.at(A)["uuid"], host.provider(0)
    host.act(B, "disable")
    host.report(hardware.nic(A, **two), hardware.nic(B, **one))
    assert address_in(rig.nova.arqs_of(instance)[0]) == "0000:11:01.0"
    assert host.at(B)["uuid"] == uuid
    assert rig.placement.children(host.root)[f"{host.name}_accel_{B}"] == provider
    assert host.view()["problems"] == []
    assert not is_on_sale(host, A)
    assert address_in(rig.nova.arqs_of(host.boot(PCI, index=host.index(B)))[0]) == "0000:11:01.1"


def mark(host, how, **identity):
    """Mark the card at A."""
    if how == "drain":
        host.act(A, "disable", reason="fan fault")
    elif how == "health":
        host.report(card(A, health=Health.UNHEALTHY, reason="Xid 48", health_mark="Xid 48", **identity))
    else:
        instance = host.boot(PCI)
        host.report(card(A, one_time_use=True, **identity))  # the rule gains it under the guest
        host.delete(instance), host.clean()


CHANGES = {
    "reflash": lambda **more: card(A, "5005", **more),
    "renumbering": lambda **more: card(B, **more),
    "VFs": lambda **more: hardware.with_offer(hardware.on_vfs(card(A, **more), 2), capacity=2),
}


@pytest.mark.parametrize("identity", [{}, BY["serial"](1)], ids=["no serial", "serial"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("how", ["drain", "health", "one_time_use"])
def test_a_mark_outlasts_a_change_until_an_operator_lifts_it(rig, machine, how, change, identity):
    host = machine(card(A, **identity))
    mark(host, how, **identity)
    changed = CHANGES[change](**identity)
    host.report(changed, has_health_file=False)
    rig.pass_time(86401), host.beat()
    assert not is_on_sale(host, changed.address)
    (shown,) = host.marks(changed.address)
    assert shown["reason"]
    host.act(changed.address, "enable" if shown["lifted_by"] == "device restore" else "clear")
    assert is_on_sale(host, changed.address)


def test_a_card_with_another_serial_number_starts_unmarked(machine):
    host = machine(card(A, **BY["serial"](1)))
    mark(host, "one_time_use", **BY["serial"](1))
    host.report(card(A, one_time_use=True, **BY["serial"](2)))
    assert is_on_sale(host, A)
    host.report(card(B, one_time_use=True, **BY["serial"](1)))
    assert not is_on_sale(host, B)


def test_a_serial_number_that_cannot_be_read_for_a_while_is_remembered(machine):
    host = machine(card(A, serials=("nvme:one",), stateful=True))
    instance = host.boot(PCI)
    host.report(card(A, stateful=True))
    host.delete(instance)
    assert [cleanup.serials for cleanup in host.beat().cleanups] == [("nvme:one",)]
    assert host.report(card(A, serials=("nvme:two",), stateful=True)).cleanups == ()


def test_cards_that_may_have_moved_along_by_one_are_all_withheld(rig, machine):
    host = machine(card(A), card(B))
    instance = host.boot(PCI, index=1)
    host.report(card(B), card(C))
    assert "cannot be told" in handle_refusal(rig, instance)
    assert not is_on_sale(host, C)
    host.delete(instance)
    assert host.beat().cleanups == ()


def test_pulling_a_drained_card_marks_no_other(rig, machine):
    host = machine(card(A), card(B), card(C))
    instance = host.boot(PCI, index=1)
    host.act(A, "disable")
    host.report(card(B), card(C))
    assert address_in(rig.nova.arqs_of(instance)[0]) == B
    assert is_on_sale(host, C)


def test_only_a_health_file_without_the_device_or_an_operator_lifts_its_mark(machine):
    host = machine(card(A))
    mark(host, "health")
    host.report(card(A), has_health_file=False)
    assert host.at(A)["health"] == "unhealthy"
    assert "Xid 48" in host.at(A)["reason"]
    host.report(card(A), has_health_file=True)
    assert is_on_sale(host, A)


@pytest.mark.parametrize(
    "report",
    [
        {"unselected": (Identity(A, "8086", "2030"),)},
        {"devices": (replace(hardware.nic(B), places=(hardware.place(A),)),)},
        {"unselected": (Identity(A, "8086", "2030"),), "failed_drivers": ("pci",)},
    ],
    ids=["a bridge", "a VF of another card", "while its driver fails"],
)
def test_no_handle_is_served_for_whatever_has_taken_the_address(rig, machine, report):
    host = machine(card(A, location="0000:00:01.0/00.0"))
    instance = host.boot(PCI)
    host.report(*report.pop("devices", ()), **report)
    assert "replaced" in handle_refusal(rig, instance)


def test_no_handle_is_served_for_what_has_taken_the_address_of_a_vf(rig, machine):
    host = machine(hardware.nic(A))
    instance = host.boot(PCI)
    host.report(unselected=(Identity("0000:10:01.0", "8086", "2030"),))
    assert "replaced" in handle_refusal(rig, instance)


def test_an_operator_can_give_a_server_the_card_that_replaced_its_own(rig, machine):
    host = machine(card(A, **BY["serial"](1)))
    instance, old = host.boot(PCI), host.at(A)["uuid"]
    host.report(card(A, **BY["serial"](2)))
    assert "replaced" in handle_refusal(rig, instance)
    assert not is_on_sale(host, A)
    rig.admin.ok("POST", f"/v2/devices/{old}/clear", {"force": True})
    rig.settle()
    assert address_in(rig.nova.arqs_of(instance)[0]) == A
    assert not is_on_sale(host, A)
    host.delete(instance), host.clean()
    assert is_on_sale(host, A)


def test_an_iommu_group_serves_one_server_though_its_function_is_no_longer_selected(rig, machine):
    user, management = "0000:10:00.1", A
    host = machine(card(user))
    instance = host.boot(PCI)
    mate = replace(card(management, "5000"), places=(replace(hardware.place(management), iommu_mates=(user,)),))
    host.report(mate, unselected=(card(user).identity,))
    assert not is_on_sale(host, management)
    assert instance in host.at(management)["reason"]
    host.delete(instance), host.clean()
    assert is_on_sale(host, management)


@pytest.mark.parametrize("how", ["drain", "one_time_use"])
def test_a_mark_outlasts_a_reflash_back_to_an_earlier_id(machine, how):
    slot = BY["slot"](1) | {"one_time_use": True}
    host = machine(card(A, **slot))
    host.report(card(A, "5005", **slot))
    if how == "drain":
        host.act(A, "disable")
    else:
        host.delete(host.boot(PCI, index=host.index(A))), host.clean()
    host.report(card(A, **slot))
    assert not is_on_sale(host, A)


def test_renumbered_root_buses_do_not_give_a_server_its_neighbours_card(rig, machine):
    def under_root(bus):
        return card(f"0000:{bus + 1:02x}:00.0", location=f"0000:{bus:02x}:01.1/00.0")

    host = machine(under_root(0x20), under_root(0x40))
    instance = host.boot(PCI, index=1)
    host.report(under_root(0x40), under_root(0x60))
    assert "cannot be told" in handle_refusal(rig, instance)


def test_a_boards_serial_number_that_shows_on_its_devices_in_turn_moves_no_handle(rig, machine):
    first, second, board = BY["slot"](1), BY["slot"](2), {"serials": ("vpd:X/0",)}
    host = machine(card(A, **first), card(B, **second, **board))
    instance = host.boot(PCI, index=1)
    host.report(card(A, **first, **board), card(B, **second))
    assert address_in(rig.nova.arqs_of(instance)[0]) == B


def test_a_disk_whose_server_got_its_successor_is_withheld_when_it_returns(rig, machine):
    old, new = (card(A, serials=(f"nvme:{n}",), stateful=True) for n in range(2))
    host = machine(old)
    host.boot(PCI)
    path = f"/v2/devices/{host.at(A)['uuid']}/clear"
    host.report(replace(new, product_id="5005"))
    assert "same model" in rig.admin("POST", path, {"force": True}).fault
    host.report(new)
    rig.admin.ok("POST", path, {"force": True})
    host.report(new, card(B, serials=old.serials, stateful=True))
    assert "not been wiped" in host.at(B)["reason"]


def test_a_leak_is_still_reaped_after_its_rule_gains_one_time_use(rig, machine, nova):
    host = machine(card(A))
    leaked = host.boot(PCI, allocate=False)
    nova.put(leaked, "another host")
    host.report(card(A, one_time_use=True))
    rig.reap()
    assert rig.nova.arqs_of(leaked) == []


def test_drives_that_share_a_pcie_serial_number_are_told_apart_by_their_own(machine):
    def drive(serial):
        return card(A, serials=(f"nvme:{serial}", "pcie:on-every-unit/0"), stateful=True)

    host = machine(drive("one"))
    host.delete(host.boot(PCI))
    assert host.report(drive("two")).cleanups == ()
    assert [cleanup.serials[0] for cleanup in host.report(drive("one")).cleanups] == ["nvme:one"]
