"""What the agent makes of its rules and its health file when they are bad or gone, and of its own name."""

import time
from dataclasses import replace

import pytest

from accelsvc.model.inventory import FileState, Health
from tests.host.scans import scan, scanner
from tests.support.waiting import until

CARD = "0000:3b:00.0"
T4 = "driver: nvidia, type: T4-2Q"


def test_the_last_good_rules_outlast_a_restart(host, rig):
    host.t4(CARD)
    host.t4("0000:af:00.0")
    digest = rig.start(T4).inventory.file_digest
    rig.stop()
    host.unplug("0000:af:00.0")
    rig.health_file.write_text(f"{CARD} Xid 48\n")
    peer = rig.start("driver: nvidai")
    assert peer.inventory.file_state is FileState.LOADED
    assert peer.inventory.file_digest == digest
    assert {address: device.health for address, device in peer.devices.items()} == {CARD: Health.UNHEALTHY}
    assert "did you mean nvidia?" in peer.problems


def test_the_rules_of_a_file_that_was_removed_do_not_come_back(host, rig):
    host.t4(CARD)
    peer = rig.start(T4)
    rig.rules_file.unlink()
    until(lambda: not peer.devices)
    assert rig.start("driver: nvidai").inventory.file_state is FileState.BROKEN


def test_without_any_good_rules_a_clean_up_that_is_not_believed_waits_for_them(host, rig):
    host.t4(CARD)
    peer = rig.start("driver: nvidai")
    answer, claims = peer.report, []

    def doubt_what_no_scan_shows(report):
        claims.extend(report.succeeded)
        return answer(report if peer.devices else replace(report, results=()))

    peer.report = doubt_what_no_scan_shows
    rig.release("00000000-0000-4000-8000-000000000001", "nvidia", CARD)
    until(lambda: claims)
    rig.settle()
    time.sleep(0.3)
    seen = len(peer.reports)
    time.sleep(1.5)
    assert len(peer.reports) == seen
    rig.write(T4)
    until(lambda: not peer.pending)


def test_only_a_file_that_was_understood_says_that_a_card_is_well(host, rig):
    host.a40(CARD, 4)
    vf = host.vfs(CARD)[1]
    peer = rig.start("driver: nvidia, type: A40-4Q")
    assert not peer.inventory.has_health_file
    for text, mark, is_whole in [
        (f"{CARD} Xid 48", "Xid 48", True),
        (f"{vf} stuck", f"{vf}: stuck", True),
        ("3b:zz.0 garbled", f"{vf}: stuck", False),
        ("", None, True),
    ]:
        rig.health_file.write_text(text)
        rig.agent.reload()
        rig.settle()
        assert peer.devices[CARD].health_mark == mark
        assert peer.inventory.has_health_file is is_whole
    rig.health_file.unlink()
    until(lambda: not peer.inventory.has_health_file)


@pytest.mark.parametrize(
    ("glob", "name", "applies"),
    [
        ("gpu-07", "gpu-07.dc1.example", True),
        ("gpu-07.dc1.example", "GPU-07", True),
        ("gpu-07.dc1", "gpu-07.dc1.example", True),
        ("*-07", "gpu-07.dc1.example", True),
        ("*.example", "gpu-07.dc1.example", True),
        ("gpu-07", "gpu-070.dc1.example", False),
        ("gpu-07.dc2.example", "gpu-07.dc1.example", False),
        ("*.dc2.example", "gpu-07.dc1.example", False),
    ],
)
def test_an_exclude_applies_with_or_without_the_domain(host, glob, name, applies):
    host.t4(CARD)
    (card,) = scan(host, f"exclude: true, hosts: '{glob}'", T4, using=scanner(host, name)).devices
    assert card.health is (Health.BLOCKED if applies else Health.OK)


def test_a_rule_that_offers_needs_the_hosts_own_name_and_says_so(host):
    host.t4(CARD)
    found = scan(host, f"{T4}, hosts: gpu-07", f"{T4}, hosts: gpu-08", using=scanner(host, "gpu-07.dc1.example"))
    assert found.devices == []
    (problem,) = found.problems
    assert problem.startswith("rule 1 is not applied: this host is gpu-07.dc1.example")
