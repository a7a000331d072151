"""Stock Nova 34, with its own libvirt driver."""

import pytest

from tests.guest.compute_host import ASK_CARD, ASK_MDEV_OF_PARENT, CARD, PARENT, VARIANT


def test_a_guest_sees_a_card_and_an_mdev_and_its_delete_leaves_both_for_the_next(cloud, host, guests):
    flavor = guests.flavor(ASK_CARD, ASK_MDEV_OF_PARENT)
    first = guests.boot(flavor)
    report = guests.next_report(first)
    assert report.devices == ["edu", "mtty"]
    assert report.read == report.written
    (mdev,) = [a["attach_handle_uuid"] for a in cloud.accelerator().arqs_of(first) if a["attach_handle_type"] == "MDEV"]
    assert host.mdevs() == [mdev]
    assert host.definitions() == [mdev]
    assert host.driver_of(CARD) == "vfio-pci"
    guests.boot_finds_no_host(guests.flavor(ASK_MDEV_OF_PARENT))

    guests.delete(first)
    host.wait_for_free(PARENT, 1)
    assert host.mdevs() == []
    assert host.definitions() == []
    assert host.driver_of(CARD) == ""

    assert guests.next_report(guests.boot(flavor)).devices == ["edu", "mtty"]


@pytest.mark.parametrize("address", ["mtty", "mdpy", VARIANT])
def test_what_it_cannot_attach_is_withheld_with_the_reason(host, address):
    device = host.device(address)
    assert device["places"]["free"] == 0
    assert "accelsvc.LibvirtDriver" in device["reason"]
