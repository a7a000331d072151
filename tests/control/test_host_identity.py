"""A host is its machine, not its name."""

import shutil

import pytest

from accelsvc.agent.memory import HostMemory
from accelsvc.model.errors import ConfigError, Conflict
from tests.support import hardware
from tests.support.rig import Host, Machine

PCI = {"resources:CUSTOM_PCI": "1"}


def test_a_renamed_host_keeps_its_devices_guests_and_clean_ups(rig, tmp_path):
    host = Machine(rig, tmp_path, hardware.nic())
    instance, old_name, uuid = host.boot(PCI), host.name, host.device()["uuid"]
    host.delete(host.boot(PCI))
    before = rig.nova.arqs_of(instance)
    host.restart(name="renamed")
    assert len(host.report(hardware.nic(), root_names=("renamed",)).cleanups) == 1
    assert [item["name"] for item in rig.admin.get("/v2/hosts")["hosts"]] == ["renamed"]
    assert host.view()["hostname"] == old_name
    assert host.device()["uuid"] == uuid
    assert rig.nova.arqs_of(instance) == before
    host.clean()
    host.boot(PCI)


@pytest.mark.parametrize("keeps_an_id", [True, False])
def test_another_machine_never_takes_a_host_by_its_name(make_rig, tmp_path, keeps_an_id):
    rig = make_rig()
    host = Machine(rig, tmp_path / "first", hardware.card())
    instance = host.boot(PCI)
    rig.pass_time(86400)
    other = Host(rig, host.name, "another boot", HostMemory(tmp_path / "second") if keeps_an_id else None)
    assert "another machine has the name" in other.report(hardware.t4()).refusal
    assert host.device()["address"] == hardware.card().address
    assert "a second machine" in host.view()["problems"][0]

    host.delete(instance)
    rig.admin.ok("DELETE", f"/v2/hosts/{host.name}")
    assert other.report(hardware.t4()).refusal is None


def test_a_machine_cannot_take_the_name_of_another(make_rig, tmp_path):
    rig = make_rig()
    first, second = (Machine(rig, tmp_path / name, hardware.card()) for name in ("first", "second"))
    second.restart(name=first.name)
    assert "another has the name" in second.beat().refusal
    assert first.beat().refusal is None


def test_a_machine_that_lost_its_id_is_known_within_a_boot_and_by_the_id_after_it(make_rig, tmp_path):
    rig = make_rig()
    host = Machine(rig, tmp_path, hardware.card())
    (tmp_path / "host-id").unlink()
    host.restart()
    assert host.beat().refusal is None
    machine_id = host.view()["machine_id"]
    (tmp_path / "host-id").unlink()
    host.restart(reboot=True)
    assert "host-id" in host.beat().refusal
    (tmp_path / "host-id").write_text(f"\ufeff {machine_id.upper()}\r\n")
    host.restart()
    assert host.beat().refusal is None


@pytest.mark.parametrize("short_name_is_anothers", [False, True])
def test_a_name_that_does_not_resolve_changes_nothing(make_rig, tmp_path, short_name_is_anothers):
    rig = make_rig()
    host = Machine(rig, tmp_path, hardware.nic())
    short = f"short-{host.name}"
    if short_name_is_anothers:
        rig.placement.make_root(short)
    host.report(hardware.nic(), root_names=(short,))
    host.boot(PCI)
    assert host.view()["problems"] == []
    host.act(hardware.nic().address, "disable")
    assert host.free() == {"CUSTOM_PCI": 0}


def test_a_root_that_the_operator_names_is_taken_once_it_exists(make_rig, tmp_path):
    rig = make_rig()
    host = Machine(rig, tmp_path, hardware.card())
    name = f"named-{host.name}"
    host.report(hardware.card(), root_names=(name,), root_name_is_set=True)
    assert f"so {host.name} stays" in host.view()["problems"][0]
    root = rig.placement.make_root(name)
    rig.verify()
    assert list(rig.placement.children(root)) == [f"{name}_accel_{hardware.card().address}"]


def test_a_state_folder_that_cannot_serve_is_refused_with_the_cause(tmp_path):
    memory = HostMemory(tmp_path)
    with pytest.raises(Conflict, match="another agent"):
        HostMemory(tmp_path)
    memory.close()
    with pytest.raises(ConfigError, match=r"state_dir.*Not a directory"):
        HostMemory(tmp_path / "host-id" / "below")
    (tmp_path / "host-id").write_bytes(b"\xff")
    with pytest.raises(ConfigError, match="not a UUID"):
        HostMemory(tmp_path)


def test_a_clone_is_refused_but_a_machine_that_was_renamed_and_rebooted_is_not(make_rig, tmp_path):
    rig = make_rig()
    host = Machine(rig, tmp_path / "first", hardware.card())
    shutil.copytree(tmp_path / "first", tmp_path / "clone")
    rig.pass_time(86400)
    clone = Host(rig, "clone", "another boot", HostMemory(tmp_path / "clone"))
    assert "clone" in clone.report(hardware.card()).refusal
    host.restart(name="renamed", reboot=True)
    assert host.beat().refusal is None


def test_a_backup_from_before_a_rename_and_a_reboot_does_not_make_the_host_a_clone(make_rig, tmp_path):
    rig = make_rig()
    host = Machine(rig, tmp_path, hardware.card())
    restore = rig.back_up()
    host.restart(name="renamed")
    host.report(hardware.card(), root_names=("renamed",))
    restore()
    host.restart(reboot=True)
    assert host.beat().refusal is None
    assert [view["name"] for view in rig.admin.get("/v2/hosts")["hosts"]] == ["renamed"]


def test_a_host_that_is_installed_anew_keeps_the_drains_of_its_cards(rig, tmp_path):
    cards = hardware.card(), hardware.card("0000:5f:00.0")
    host = Machine(rig, tmp_path / "first", *cards)
    host.act(cards[0].address, "disable", reason="bad memory")
    host.state_dir = tmp_path / "second"
    host.restart(reboot=True)
    assert host.beat().refusal
    rig.admin.ok("DELETE", f"/v2/hosts/{host.name}")
    rig.settle()
    assert rig.placement.children(host.root) == {}
    assert rig.admin.get("/v2/devices")["devices"] == []
    host.beat()
    assert [device["reason"] for device in host.devices()] == ["bad memory", None]
    assert [host.free(host.index(card.address)) for card in cards] == [{"CUSTOM_PCI": 0}, {"CUSTOM_PCI": 1}]
