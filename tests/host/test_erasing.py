"""The pci driver with NVMe drives. All of it runs, privsep's side included, down to the ioctls."""

import random
import shutil
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from accelsvc.agent.scanning import Scanner
from accelsvc.common.backoff import Backoff
from accelsvc.drivers import privileged
from accelsvc.drivers.base import UNPREPARED, Host, NotClean
from accelsvc.drivers.kernel import disks, nvme, sysfs
from accelsvc.drivers.pci import erasing, storage
from accelsvc.drivers.pci import privileged as pci_privileged
from accelsvc.drivers.sriov.privileged import write_count
from accelsvc.model.inventory import Cleanup
from tests.host.emulated_drive import CAPACITY, Drive
from tests.host.scans import device, free_places, is_withheld

ADDRESS = "fffe:3b:00.0"
RULE = f"driver: pci, match: {{address: '{ADDRESS}'}}"
RELEASED = Cleanup("binding", "pci", ADDRESS, ADDRESS, "PCI", stateful=True, serials=("nvme:S1",))
DIRTY = b"\x5a" * CAPACITY


@pytest.fixture
def drive(host, monkeypatch):
    drive = Drive(host, ADDRESS)
    monkeypatch.setattr(sysfs, "LIVE", host.root.resolve())
    monkeypatch.setattr(disks, "open_node", drive.open_node)
    for module in (nvme, erasing):
        monkeypatch.setattr(module, "fcntl", SimpleNamespace(ioctl=drive.ioctl))
    monkeypatch.setattr(pci_privileged, "is_group_busy", lambda group: False)
    monkeypatch.setattr(privileged.context, "client_mode", False)
    monkeypatch.setattr(erasing, "POLL", 0)
    monkeypatch.setattr(storage, "_PATIENCE", 60)
    return drive


def agent(host):
    return Scanner(Host("gpu-01", host.root, host.root.parent / "state", lambda: None))


def clean(host, cleanup=RELEASED):
    agent(host).driver("pci").clean(cleanup)


def look(host):
    return device(host, RULE, using=agent(host))


@pytest.mark.parametrize(
    ("sanitize", "traits", "commands"),
    [(0, {"WZS"}, []), (2, {"BES", "WZS"}, [2]), (3, {"CES", "BES", "WZS"}, [4])],
)
def test_a_drive_is_erased_by_the_best_method_that_its_traits_name(host, drive, sanitize, traits, commands):
    drive.sanitize = sanitize
    offered = look(host)
    assert free_places(offered) == [ADDRESS]
    assert offered.stateful
    assert not offered.one_time_use
    assert {trait[8:] for trait in offered.offers[0].traits if trait.startswith("HW_NVME_")} == traits
    drive.media[:] = DIRTY
    clean(host)
    assert drive.sanitized_with == commands
    assert not any(drive.media)


@pytest.mark.parametrize("seed", range(12))
def test_no_layout_of_namespaces_hides_data_or_capacity(host, drive, seed):
    rng = random.Random(seed)
    drive.sanitize, drive.media[:] = rng.choice([0, 0, 1]), DIRTY
    cuts = sorted({0, CAPACITY, *rng.sample(range(0, CAPACITY, 512), rng.randrange(4))})
    drive.namespaces = {n: range(*cuts[n - 1 : n + 1]) for n in range(1, len(cuts)) if rng.random() < 0.7}
    drive.attached = {n for n in drive.namespaces if rng.random() < 0.6}
    drive.rescan()
    clean(host)
    assert not any(drive.media)
    assert [drive.namespaces[n] for n in drive.attached] == [range(CAPACITY)]


def test_a_restarted_agent_waits_for_the_sanitize_that_is_running(host, drive):
    drive.sanitize, drive.media[:], drive.status, drive.polls_left = 1, DIRTY, 2, 5
    clean(host)
    assert drive.sanitized_with == []
    assert not any(drive.media)


def test_an_earlier_sanitize_counts_for_nothing(host, drive):
    drive.sanitize, drive.media[:], drive.status = 1, DIRTY, 1
    clean(host)
    assert not any(drive.media)


def test_a_failed_sanitize_is_neither_made_up_for_nor_repeated_at_once(host, drive, monkeypatch):
    monkeypatch.setattr(storage, "_RETRY", Backoff(first=600, longest=600))
    drive.sanitize, drive.media[:], drive.outcome = 1, DIRTY, 3
    driver = agent(host).driver("pci")
    for _ in range(2):
        with pytest.raises(NotClean, match="its erase failed: the drive reports that its sanitize failed"):
            driver.clean(RELEASED)
    assert drive.sanitized_with == [4]
    assert drive.media == DIRTY


def test_a_namespace_that_the_kernel_shows_in_part_is_never_called_clean(host, drive, monkeypatch):
    monkeypatch.setattr(erasing, "SCAN_TIMEOUT", 0)
    monkeypatch.setattr(drive, "rescan", lambda: host.write(drive.controller, {"nvme0n1/size": 0}))
    with pytest.raises(NotClean, match="does not show all of its namespaces"):
        clean(host)


CHANGES = {
    "serial number is S2": lambda host, drive: host.write(drive.controller, {"serial": "S2"}),
    "held by dm-0": lambda host, drive: host.write(drive.controller, {"nvme0n1/holders/dm-0": ""}),
    "in a pool": lambda host, drive: setattr(drive, "claimed", True),
    "a guest has it open": lambda host, drive: (host.bind(ADDRESS, "vfio-pci"), host.set(ADDRESS, enable=1)),
    "VFs are enabled": lambda host, drive: host.enable_vfs(ADDRESS, 1),
    "same serial number": lambda host, drive: Drive(host, "fffe:3c:00.0"),
    "absent": lambda host, drive: host.unplug(ADDRESS),
    "other hardware": lambda host, drive: host.set(ADDRESS, **{"class": "0x030200"}),
}


@pytest.mark.parametrize("sanitize", [0, 1])
@pytest.mark.parametrize("reason", CHANGES)
def test_what_must_not_be_erased_is_neither_touched_nor_called_clean(host, drive, reason, sanitize):
    drive.sanitize, drive.media[:] = sanitize, DIRTY
    CHANGES[reason](host, drive)
    with pytest.raises(NotClean, match=reason):
        clean(host)
    assert drive.media == DIRTY
    assert drive.sanitized_with == []


def on_vfio(host, drive, monkeypatch):
    """Move the drive to vfio-pci, where it shows no serial number, and let the agent move it to and fro."""
    hidden = host.root.parent / "nvme"

    def rebind(address, driver):
        host.bind(address, driver)
        shutil.move(*(hidden, drive.controller.parent)[:: 1 if driver == "nvme" else -1])

    monkeypatch.setattr(pci_privileged, "_rebind", rebind)
    monkeypatch.setattr(pci_privileged, "SETTLE", 0)
    rebind(ADDRESS, "vfio-pci")


@pytest.mark.parametrize(("serial", "is_erased"), [("S1", False), ("S2", True)])
def test_a_drive_that_was_never_inspected_is_compared_with_the_others(host, drive, monkeypatch, serial, is_erased):
    drive.media[:] = DIRTY
    Drive(host, "fffe:3c:00.0", serial)
    on_vfio(host, drive, monkeypatch)
    with nullcontext() if is_erased else pytest.raises(NotClean, match="same serial number"):
        clean(host, replace(RELEASED, serials=()))
    assert drive.media == (bytes(CAPACITY) if is_erased else DIRTY)


def test_a_drive_with_two_ports_waits_until_a_like_function_is_known_to_be_another(host, drive):
    drive.multi_port = True
    other = host.function("fffe:3c:00.0", "144d", "a808", "010802", "vfio-pci")
    assert is_withheld(look(host), "may be its second port")
    drive.media[:] = DIRTY
    with pytest.raises(NotClean, match="may be its second port"):
        clean(host)
    assert drive.media == DIRTY
    host.write(other, {"nvme/nvme1/serial": "S2"})
    clean(host)
    assert not any(drive.media)


def test_a_drive_with_one_port_does_not_mind_a_like_function(host, drive):
    host.function("fffe:3c:00.0", "144d", "a808", "010802", "vfio-pci")
    assert free_places(look(host)) == [ADDRESS]


def test_a_vf_whose_disk_is_in_a_pool_is_not_removed(host, drive):
    pf = "fffe:5e:00.0"
    host.function(pf, "144d", "a824", "010802", "nvme")
    (vf,) = host.enable_vfs(pf, 1)
    host.set(vf, **{"nvme/nvme1/nvme1n1/size": 8})
    drive.claimed = True
    with pytest.raises(NotClean, match="the host uses the disk of a VF: nvme1n1"):
        write_count(pf, 0)
    assert (host.path(pf) / "sriov_numvfs").read_text().strip() == "1"


def test_a_drive_where_a_guest_had_something_else_is_not_erased(host, drive):
    drive.media[:] = DIRTY
    with pytest.raises(NotClean, match="not known to have had"):
        clean(host, replace(RELEASED, stateful=False, serials=()))
    assert drive.media == DIRTY


def test_a_binding_without_serial_numbers_still_has_its_drive_erased(host, drive):
    drive.media[:] = DIRTY
    clean(host, replace(RELEASED, serials=()))
    assert not any(drive.media)


def test_a_vf_is_for_one_guest_and_its_release_erases_nothing(host, drive):
    drive.media[:] = DIRTY
    (vf,) = host.enable_vfs(ADDRESS, 1)
    assert device(host, f"driver: pci, match: {{parent: '{ADDRESS}'}}", using=agent(host)).one_time_use
    clean(host, replace(RELEASED, place=vf))
    with pytest.raises(NotClean, match="not a whole NVMe drive"):
        pci_privileged.erase_drive(vf, [])
    assert drive.media == DIRTY


def test_a_drive_that_is_not_blank_or_not_free_is_withheld(host, drive):
    drive.media[510:512], drive.media[446:462] = b"\x55\xaa", bytes.fromhex("00000200830000000100000010000000")
    assert is_withheld(look(host), "nvme0n1 holds data (dos)")
    drive.claimed = True
    assert is_withheld(look(host), "in a pool")
    drive.namespaces[2] = range(0)
    assert is_withheld(look(host), "namespace 2 is detached")


def test_traits_and_serial_number_outlast_vfio_and_a_restart(host, drive):
    before = look(host)
    host.bind(ADDRESS, "vfio-pci")
    shutil.rmtree(drive.controller.parent)
    assert before.serials == ("nvme:S1",)
    assert look(host) == before


def test_a_drive_on_vfio_is_inspected_anew_after_a_reboot_and_keeps_its_traits_meanwhile(host, drive, monkeypatch):
    before = look(host)
    host.bind(ADDRESS, "vfio-pci")
    shutil.rmtree(drive.controller.parent)
    monkeypatch.setattr(sysfs.Function, "instance", "another boot")
    after = look(host)
    assert after.places[0].blocked == UNPREPARED
    assert after.offers == before.offers
    assert after.serials == ()
