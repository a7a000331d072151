"""The report interval stays at a minute unless a test sets it, so only a wake-up makes these pass."""

import socket
import threading

import pytest

from accelsvc import sample
from accelsvc.model.inventory import FileState, Health
from tests.host.agents import Rig
from tests.support.processes import BIN, Process, run
from tests.support.waiting import until

CARD = "0000:3b:00.0"
MTTY = "driver: mdev, match: {parent: mtty}, type: mtty-1"
UUID = "00000000-0000-4000-8000-000000000001"


def test_the_sample_host_is_offered_whole(tmp_path):
    sample.unpack(tmp_path)
    sample.unpack(tmp_path)
    rig = Rig(tmp_path)
    try:
        peer = rig.start()
    finally:
        rig.stop()
    totals = {address: (d.health, d.offers[0].total) for address, d in peer.devices.items()}
    expected = {CARD: 8, "0000:5e:00.0": 1, "0000:af:00.0": 8, "mdpy": 4, "mtty": 24}
    assert totals == {address: (Health.OK, total) for address, total in expected.items()}
    assert not peer.problems


def test_the_file_is_followed_and_a_bad_one_deselects_nothing(host, rig):
    host.mtty()
    peer = rig.start()
    assert peer.inventory.file_state is FileState.ABSENT
    assert peer.devices == {}
    rig.write(MTTY)
    until(lambda: peer.devices)
    good = peer.inventory
    for bad, cause in (("devices: [{drivr: mdev}]", "did you mean driver?"), ("", "empty")):
        rig.rules_file.write_text(bad)
        until(lambda cause=cause: cause in peer.problems)
        assert peer.inventory.devices == good.devices
        assert peer.inventory.file_digest == good.file_digest
        assert peer.inventory.file_state is FileState.LOADED
    rig.write(MTTY)
    until(lambda: peer.inventory == good)


def test_a_file_that_is_bad_from_the_start_speaks_for_no_device(rig):
    assert rig.start("driver: fak").inventory.file_state is FileState.BROKEN


@pytest.mark.parametrize(
    ("fqdn", "names"),
    [("gpu-01.lan", ("gpu-01.lan", "gpu-01")), ("gpu-01", ("gpu-01",)), ("localhost", ("gpu-01",))],
)
def test_the_root_is_sought_under_both_names(rig, monkeypatch, fqdn, names):
    monkeypatch.setattr(socket, "getfqdn", lambda: fqdn)
    assert rig.start().inventory.root_names == names


def test_reload_takes_up_new_options(rig, tmp_path):
    peer = rig.start()
    (tmp_path / "other.yaml").write_text("devices: [{driver: fake}]")
    rig.set(device_config=tmp_path / "other.yaml", resource_provider_name="gpu-01.example.org")
    rig.agent.reload()
    until(lambda: peer.devices and peer.inventory.root_names == ("gpu-01.example.org",))


def test_the_timer_finds_a_driver_that_came_late(host, rig):
    card = host.function(CARD, "10de", "1eb8", driver="nvidia")
    rig.set(report_interval=0.1)
    peer = rig.start("driver: nvidia, type: T4-2Q")
    assert peer.devices[CARD].health is Health.NOT_READY
    host.vgpu_type(card, 231, "GRID T4-2Q", 2, 8, 8)
    until(lambda: peer.devices[CARD].health is Health.OK)


def test_a_marked_card_is_unhealthy_until_the_mark_goes(host, rig):
    host.t4(CARD)
    peer = rig.start("driver: nvidia, type: T4-2Q")
    rig.health_file.write_text("3B:00.0 Xid 48\n")
    until(lambda: peer.devices[CARD].health is Health.UNHEALTHY)
    assert peer.devices[CARD].reason == "Xid 48"
    rig.health_file.write_text("")
    until(lambda: peer.devices[CARD].health is Health.OK)


def test_it_reports_soon_after_an_outage(rig):
    rig.peer.down = True
    peer = rig.start("driver: fake")
    peer.down = False
    until(lambda: peer.devices)


def test_a_place_is_clean_only_when_its_mdev_is_gone_and_stalls_no_other(host, rig):
    host.mtty()
    foreign, stuck = host.add_mdev("mtty", "mtty-1"), host.add_mdev("mtty", "mtty-1")
    host.begin_removal(stuck)
    peer = rig.start(MTTY)
    rig.release(stuck, "mdev", "mtty")
    rig.release(UUID, "mdev", "mtty")
    until(lambda: list(peer.pending) == [stuck] and stuck in peer.problems)
    rig.start()
    assert list(peer.pending) == [stuck]
    host.remove_mdev(stuck)
    until(lambda: not peer.pending)
    # The report that called it clean no longer had it.
    assert [occupant.uuid for occupant in peer.devices["mtty"].occupants] == [foreign]
    assert not peer.problems


def test_a_clean_up_that_is_issued_again_is_done_again(host, rig):
    host.mtty()
    peer = rig.start(MTTY)
    answer = peer.report

    def late_mdev(report):
        if report.succeeded and not (host.path("mtty") / UUID).exists():
            cleanup = peer.pending[UUID]
            answer(report)
            host.add_mdev("mtty", "mtty-1", UUID)
            peer.pending[UUID] = cleanup
            return answer(type(report)(report.host, report.boot_id, report.digest))
        return answer(report)

    peer.report = late_mdev
    rig.release(UUID, "mdev", "mtty")
    until(lambda: "still exists" in peer.problems)
    assert UUID in peer.pending


@pytest.mark.parametrize(("driver", "address"), [("nvidia", CARD), ("pci", CARD), ("nvidia", "0000:3a:00.0")])
def test_a_pci_function_is_clean_when_its_guest_lets_go(host, rig, driver, address):
    host.function(CARD, "10de", "1eb8", driver="vfio-pci", enable=1)
    peer = rig.start("driver: nvidia")
    rig.release(UUID, driver, address, CARD, "PCI")
    until(lambda: "a guest has it open" in peer.problems)
    host.set(CARD, enable=0)
    until(lambda: not peer.pending)
    assert peer.devices[CARD].places[0].blocked is None


def test_a_release_succeeds_when_the_device_is_gone_or_deselected(rig):
    peer = rig.start()
    kinds = [("mdev", "MDEV", CARD), ("nvidia", "MDEV", CARD), ("nvidia", "PCI", CARD), ("pci", "PCI", CARD)]
    for number, (driver, handle_type, place) in enumerate([*kinds, ("nvidia", "PCI", "0000:3b:00.4")]):
        rig.release(f"{UUID[:-1]}{number}", driver, CARD, place, handle_type)
    until(lambda: not peer.pending)


@pytest.mark.parametrize("is_excluded", [False, True])
def test_a_drive_that_the_operator_has_taken_back_is_not_cleaned_until_it_is_selected_again(host, rig, is_excluded):
    host.function(CARD, "144d", "a808", "010802")
    rule, exclude = (f"{kind}, match: {{address: '{CARD}'}}" for kind in ("driver: pci", "exclude: true"))
    peer = rig.start(*[exclude, rule] * is_excluded)
    rig.release(UUID, "pci", CARD, handle_type="PCI", stateful=True)
    until(lambda: "is not erased while" in peer.problems)
    assert peer.pending
    rig.write(rule)
    until(lambda: not peer.pending)


def test_a_place_of_a_driver_that_is_not_installed_is_not_called_clean(rig):
    peer = rig.start()
    rig.release(UUID, "gone", CARD)
    until(lambda: "gone" in peer.problems)
    assert peer.pending


def test_a_refused_agent_cleans_nothing(host, rig):
    host.mtty()
    host.add_mdev("mtty", "mtty-1", UUID)
    peer = rig.start(MTTY)
    rig.release(UUID, "mdev", "mtty")
    until(lambda: peer.problems)
    peer.refusal = "another machine has this name"
    rig.settle()
    host.remove_mdev(UUID)
    until(lambda: not any(thread.name == "task" for thread in threading.enumerate()))
    rig.settle()
    assert not any(report.succeeded for report in peer.reports)


def test_the_command_refuses_a_twin_and_stops_while_the_broker_is_down(tmp_path):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        (conf := tmp_path / "accelsvc.conf").write_text(
            f"[DEFAULT]\ntransport_url = rabbit://guest:guest@127.0.0.1:{dead.getsockname()[1]}/\n"
            f"log_file = {tmp_path}/log\n[agent]\nsysfs_root = {tmp_path}\ndevice_config = {tmp_path}/none\n"
            f"state_dir = {tmp_path}/state\n"
        )
        command = [BIN / "accelsvc-agent", "--config-file", conf]
        with Process(tmp_path / "output", command, lambda: "Rules:" in (tmp_path / "log").read_text()) as first:
            twin = run(*command, check=False, timeout=60)
            assert twin.returncode == 2
            assert twin.stderr.count("\n") == 1
            assert "already runs on this machine" in twin.stderr
            assert first.terminate() == 0
