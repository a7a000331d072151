"""The file that `scan` proposes can be pasted as it is, on any host."""

import random

import pytest

from tests.host import trees

SNAPSHOTS = sorted(path.name.removesuffix(".json.gz") for path in trees.SNAPSHOTS.glob("*.gz"))
# These have no accelerator that a guest could be given.
WITHOUT_OFFERS = {"nvme-host-disk-same-id", "qat-c62x-vfio-denylist", "real-h100-in-a-vm"}


def pasted(run, host):
    """What the starter file offers, by card."""
    _, seen = run(host, "-f", "json")
    status, result = run(host, "-f", "json", rules=seen["starter"])
    assert status == 0, result["problems"]
    for card in result["devices"]:
        assert card["health"] == "ok", card["reason"]
        assert not any(offer["blocked"] for offer in card["offers"])
    # A card is left out only with a word on why.
    assert all(row["address"] in seen["starter"] for row in result["unselected"])
    assert {row["address"] for row in result["devices"] + result["unselected"]} == {
        row["address"] for row in seen["unselected"]
    }
    return {card["address"]: card for card in result["devices"]}


def way(card):
    if card["offers"][0]["types"]:
        return "types"
    return "whole" if card["places"][0]["key"] == card["address"] else "vfs"


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_on_a_snapshot(run, recorded, name):
    assert run(recorded(name), "-f", "json")[1]["starter"] in run(recorded(name))[1]
    cards = pasted(run, recorded(name))
    assert any(offer["room"] for card in cards.values() for offer in card["offers"]) is (name not in WITHOUT_OFFERS)


def flex(host, address, vfs):
    host.function(address, "8086", "56c0", "038000", "i915", sriov_totalvfs=8, sriov_vf_device="56c0")
    if vfs:
        host.enable_vfs(address, vfs, driver="vfio-pci")


def t4_in_use(host, address):
    host.t4(address)
    host.add_mdev(address, "nvidia-233")


def live_nic(host, address, pci_class):
    host.function(address, "15b3", "1021", pci_class, "mlx5_core", **{"net/eth0/operstate": "up"})


# How each is built, and how the starter must offer it.
KINDS = [
    (lambda host, at: host.t4(at), "types"),
    (t4_in_use, "types"),
    (lambda host, at: host.function(at, "10de", "1eb8", driver="vfio-pci"), "whole"),
    (lambda host, at: host.function(at, "10de", "1eb8", driver="nvidia"), None),
    (lambda host, at: host.function(at, "10de", "1eb8", "030000", "nouveau", boot_vga=1), None),
    (lambda host, at: host.a40(at, 2), "types"),
    (lambda host, at: host.a40(at, 0), None),
    (lambda host, at: host.function(at, "10de", "2235", driver="vfio-pci", sriov_totalvfs=32), "whole"),
    (lambda host, at: host.l40s(at, 3), "types"),
    (lambda host, at: flex(host, at, 2), "vfs"),
    (lambda host, at: flex(host, at, 0), None),
    (lambda host, at: live_nic(host, at, "020000"), None),
    (lambda host, at: live_nic(host, at, "120000"), None),
    (lambda host, at: host.function(at, "15b3", "1021", "120000", "vfio-pci"), "whole"),
    (lambda host, at: host.function(at, "144d", "a808", "010802", "nvme"), None),
]


@pytest.mark.parametrize("seed", range(20))
def test_on_a_generated_host(run, host, seed):
    dice, expected = random.Random(seed), {}
    start = dice.randrange(len(KINDS))  # neighbours in the list are often of one model
    for bus in range(0x10, 0x15):
        build, how = KINDS[(start + dice.randrange(5)) % len(KINDS)]
        build(host, address := f"0000:{bus:02x}:00.0")
        expected |= {address: how} if how else {}
    assert {address: way(card) for address, card in pasted(run, host).items()} == expected

    for address in expected:  # as after a reboot
        if host.vfs(address):
            host.disable_vfs(address)
    after = run(host, "-f", "json")[1]["devices"]
    assert all(way(card) == expected[card["address"]] for card in after if card["health"] == "ok")


def test_like_cards_share_a_rule_that_brings_their_vfs_back(run, host):
    host.a40("0000:41:00.0", 4)
    host.a40("0000:42:00.0", 4)
    starter = run(host, "-f", "json")[1]["starter"]
    assert starter.count("driver:") == 1
    assert "vfs: 4" in starter
