"""The life of a vendor-VFIO card, with the tree following each write as NVIDIA's driver would."""

import pytest

from accelsvc.drivers import vendor_vfio
from accelsvc.model.inventory import Health
from tests.host.scans import figures, free_places
from tests.support.waiting import until

CARD = "0000:26:00.0"
UUID = "00000000-0000-4000-8000-000000000001"


def rule(name, count):
    return f"driver: nvidia, type: L40S-{name}, count: {count}, unmanaged: true"


@pytest.fixture
def writes(host, monkeypatch):
    host.l40s(CARD)
    log, set_type = [], vendor_vfio._set_type

    def followed(sysfs, vf, type_id):
        set_type(sysfs, vf, type_id)
        log.append((vf.address, type_id))
        host.follow_vgpu_types(CARD)

    monkeypatch.setattr(vendor_vfio, "_set_type", followed)
    return log


def offered(peer, count):
    return until(lambda: CARD in peer.devices and len(places := free_places(peer.devices[CARD])) == count and places)


def reboot(host, rig):
    rig.stop()
    for vf in host.vfs(CARD):
        host.set(vf, **{"nvidia/current_vgpu_type": 0})
    host.follow_vgpu_types(CARD)
    rig.peer.inventory = None


def test_nothing_is_set_without_the_operators_word(host, rig, writes):
    assert rig.start("driver: nvidia, type: L40S-8Q, count: 6").devices[CARD].health is Health.BLOCKED
    assert writes == []


def test_vfs_get_their_type_before_they_are_offered_and_a_full_card_keeps_its_name(host, rig, writes):
    foreign = host.vfs(CARD)[0]
    host.set(foreign, **{"nvidia/current_vgpu_type": 1152})
    host.follow_vgpu_types(CARD)
    peer = rig.start(rule("8Q", 6))
    places = offered(peer, 5)
    assert host.vgpu_types(CARD) == dict.fromkeys([foreign, *places], 1152)
    assert foreign not in dict(writes)
    assert not free_places(next(report.inventory for report in peer.reports if report.inventory).devices[0])
    card = rig.start().devices[CARD]
    assert (figures(card), card.offers[0].traits) == ((6, 1, 5), ("CUSTOM_NVIDIA_26B9_L40S_8Q",))


def test_a_count_above_what_the_card_takes_offers_no_more_than_it_does(host, rig, writes):
    peer = rig.start(rule("8Q", 8))
    offered(peer, 6)
    assert "takes only 6" in peer.devices[CARD].note


def test_a_vf_is_reset_between_guests_but_not_under_one(host, rig, writes):
    peer = rig.start(rule("8Q", 2))
    vf = offered(peer, 2)[0]
    host.bind(vf, "nvidia-vgpu-vfio")
    host.set(vf, enable=1)
    writes.clear()
    rig.release(UUID, "nvidia", CARD, vf, "PCI", "nvidia-1152")
    until(lambda: "a guest has it open" in peer.problems)
    assert writes == []
    host.set(vf, enable=0)
    until(lambda: not peer.pending)
    assert writes == [(vf, "nvidia-0"), (vf, "nvidia-1152")]
    assert vf in free_places(peer.devices[CARD])


@pytest.mark.parametrize("handed_out", ["nvidia-1150", ""])
def test_a_release_leaves_a_vgpu_that_something_else_has_set(host, rig, writes, handed_out):
    vf = host.vfs(CARD)[0]
    host.set(vf, **{"nvidia/current_vgpu_type": 1152})
    peer = rig.start("driver: nvidia, type: L40S-8Q")
    rig.release(UUID, "nvidia", CARD, vf, "PCI", handed_out)
    until(lambda: not peer.pending)
    assert host.vgpu_types(CARD) == {vf: 1152}


def test_a_type_change_waits_until_no_guest_holds_the_card_even_over_a_reboot(host, rig, writes):
    peer = rig.start(rule("8Q", 2))
    before = dict.fromkeys(offered(peer, 2), 1152)
    peer.held = (CARD,)
    rig.start(rule("4Q", 3))
    assert "must be empty" in peer.devices[CARD].reason
    assert host.vgpu_types(CARD) == before
    reboot(host, rig)
    rig.start()
    until(lambda: host.vgpu_types(CARD) == before)
    rig.settle()
    assert not free_places(peer.devices[CARD])
    peer.held = ()
    rig.agent.wake()
    places = offered(peer, 3)
    assert host.vgpu_types(CARD) == dict.fromkeys(places, 1150)


def test_the_same_vfs_come_back_after_a_reboot(host, rig, writes):
    host.set(host.vfs(CARD)[0], **{"nvidia/current_vgpu_type": 1152})
    host.follow_vgpu_types(CARD)
    peer = rig.start(rule("8Q", 3))
    before = offered(peer, 2)
    peer.held = (CARD,)
    reboot(host, rig)
    assert offered(rig.start(), 3)[1:] == before
