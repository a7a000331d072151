"""What tells one card from another: serial numbers, slots, and the rest of the host."""

import random
import struct
import threading

import pytest

from accelsvc.drivers.kernel import serial_numbers
from accelsvc.drivers.kernel.readings import Pending, Readings, Unread
from accelsvc.drivers.kernel.sysfs import Sysfs
from tests.host.scans import device, devices, scan
from tests.support.waiting import until

CARD, TWIN = "0000:3b:00.0", "0000:af:00.0"
RULE = "driver: pci, match: {vendor_id: 1d0f}"


def card(host, address, number=None, vpd=None, **files):
    path = host.function(address, "1d0f", "f010", "120000", **files)
    if number is not None:
        error_reporting = struct.pack("<I", 0x14820001).ljust(0x48, b"\0")
        (path / "config").write_bytes(bytes(0x100) + error_reporting + struct.pack("<IQ", 0x00010003, number))
    if vpd is not None:
        fields = b"PN\x02P1SN" + bytes([len(vpd)]) + vpd
        (path / "vpd").write_bytes(b"\x82\x04\x00Card\x90" + struct.pack("<H", len(fields)) + fields + b"\x78")
    return path


@pytest.mark.parametrize("rule", [RULE, "exclude: true, match: {vendor_id: 1d0f}"])
def test_a_card_has_its_serial_numbers_however_it_is_described(host, rule):
    card(host, "0000:3b:00.1", 0x0011223344556677, b"MT2048X01  ")
    assert device(host, rule).serials == ("pcie:0011223344556677/1", "vpd:MT2048X01/1")


def test_the_kernels_own_file_gives_the_same_number(host):
    card(host, CARD, serial_number="00-11-22-33-44-55-66-77")
    assert device(host, RULE).serials == ("pcie:0011223344556677/0",)


def test_a_drive_has_its_controllers_number(host):
    host.function(CARD, "1d0f", "a808", "010802", "nvme", **{"nvme/nvme3/serial": "S4EV01      "})
    assert device(host, RULE).serials == ("nvme:S4EV01",)


@pytest.mark.parametrize(("number", "vpd"), [(0, b"0000"), (2**64 - 1, b"\xff\xff"), (0xFFFF000000, b"  ")])
def test_a_placeholder_is_no_serial_number(host, number, vpd):
    card(host, CARD, number, vpd)
    assert device(host, RULE).serials == ()


def test_a_number_that_two_cards_share_is_dropped_even_if_one_is_not_selected(host):
    card(host, CARD, 7, b"A1")
    card(host, TWIN, 7, b"A2")
    assert [d.serials for d in devices(host, RULE).values()] == [("vpd:A1/0",), ("vpd:A2/0",)]
    assert device(host, f"driver: pci, match: {{address: '{CARD}'}}").serials == ("vpd:A1/0",)


def test_the_vpd_of_a_card_that_a_guest_has_open_is_left_alone(host):
    card(host, CARD, 7, b"A1", driver="vfio-pci", enable=1)
    assert device(host, RULE).serials == ("pcie:0000000000000007/0",)


def test_any_bytes_in_the_registers_are_read_to_an_end(host):
    path, rng = card(host, CARD), random.Random(1)
    function = Sysfs(host.root).function(CARD)
    for _ in range(200):
        (path / "config").write_bytes(rng.randbytes(rng.choice([64, 256, 4096])))
        (path / "vpd").write_bytes(rng.choice([b"", b"\x82", b"\x90", b"\x90\x09\x00SN"]) + rng.randbytes(9))
        assert len(serial_numbers.pcie(function)) <= 16
        assert len(serial_numbers.vpd(function)) <= 9


@pytest.mark.parametrize("buses", [("01", "02", "03"), ("11", "12", "17")])
def test_a_location_outlasts_a_renumbering(host, buses):
    address = f"0000:{buses[2]}:00.0"
    slot = host.root / f"devices/pci0000:00/0000:00:02.0/0000:{buses[0]}:00.0/0000:{buses[1]}:08.0"
    slot.mkdir(parents=True)
    host.link(host.root / "bus/pci/devices" / address, card(host, address).rename(slot / address))
    card(host, "0000:00:05.0")
    assert [d.location for d in devices(host, RULE).values()] == ["", "0000:00:02.0/00.0/08.0/00.0"]


def test_every_other_function_is_listed_and_a_place_knows_its_iommu_mates(host):
    card(host, CARD, group=7)
    host.function("0000:3a:00.0", "8086", "2030", "060400", "pcieport", group=7)
    host.function("0000:3b:00.1", "10de", "10f8", "040300", group=7)
    host.function(TWIN, "8086", "1572", "020000")
    (vf,) = host.enable_vfs(TWIN, 1)
    found = scan(host, RULE)
    assert [identity.address for identity in found.unselected] == ["0000:3a:00.0", "0000:3b:00.1", TWIN, vf]
    assert found.devices[0].places[0].iommu_mates == ("0000:3b:00.1",)


def test_a_read_that_hangs_holds_up_nobody_and_is_announced_when_it_ends():
    release, news, reads = threading.Event(), threading.Event(), []
    readings = Readings(news.set)

    def read():
        reads.append(release.wait())
        return "A1"

    for _ in range(2):
        with pytest.raises(Pending):
            readings.ask("vpd", read).result(0.01)
    release.set()
    until(news.is_set)
    assert readings.ask("vpd", read).result(0) == "A1"
    assert len(reads) == 1


def test_a_read_that_fails_takes_back_the_answer_before_it():
    readings = Readings(lambda: None)
    assert readings.ask("disk", lambda: "free", 0).result(60) == "free"
    with pytest.raises(Unread, match="division"):
        readings.ask("disk", lambda: 1 / 0, 0).result(60)
