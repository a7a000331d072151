"""Nothing is offered that the host uses, or that a guest could not be given."""

import pytest

from accelsvc.drivers.kernel import network, sysfs
from accelsvc.model.inventory import Health
from tests.host import trees
from tests.host.scans import device, devices, free_places, is_withheld

CARD = "0000:3b:00.0"
RULE = f"driver: pci, match: {{address: '{CARD}'}}"
FUNCTION = f"sys/devices/pci0000:3b/{CARD}"
# A directory under the function, and the disk's own where that is elsewhere.
DISKS = {
    "nvme": ("nvme/nvme0/nvme0n1", None),
    "multipath": ("nvme/nvme3/nvme2c3n1", "sys/devices/virtual/nvme-subsystem/nvme-subsys2/nvme2n1"),
    "sata": ("ata1/host0/target0:0:0/0:0:0:0/block/sda", None),
    "virtio": ("virtio2/block/vda", None),
    "usb": ("usb1/1-1/1-1:1.0/host6/target6:0:0/6:0:0:0/block/sdb", None),
    "vmd": ("pci10000:00/10000:00:02.0/10000:01:00.0/nvme/nvme0/nvme0n1", None),
}
USES = {
    "held by md0": ("{part}/holders/md0", ""),
    "mounted on /srv": ("proc/self/mountinfo", "30 1 259:7 / /srv rw - vfat /dev/disk/by-label/x rw"),
    "mounted on /": ("proc/1/mountinfo", "30 1 259:7 / / rw - ext4 /dev/root rw"),
    "swap": ("proc/swaps", "Filename Type Size Used Priority\n/dev/{name} partition 8 0 -2"),
    "mounted as xfs": ("sys/fs/xfs/{name}/stats", ""),
    "mounted as btrfs": ("sys/fs/btrfs/1f0c/devices/{name}", ""),
}


@pytest.mark.parametrize("layout", DISKS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("on_partition", [False, True])
def test_a_disk_that_the_host_uses_is_withheld(host, tmp_path, layout, use, on_partition):
    below, elsewhere = DISKS[layout]
    host.function(CARD, "144d", "a808", "010400", "storage", **{f"{below}/size": 8})
    part = elsewhere or f"{FUNCTION}/{below}"
    if on_partition:
        part += f"/{part.rpartition('/')[2]}p2"
    host.write(tmp_path, {f"{part}/dev": "259:7", "proc/self/mountinfo": "29 1 259:70 / / rw - ext4 /dev/other rw"})
    assert free_places(device(host, RULE)) == [CARD]
    name = part.rpartition("/")[2]
    path, text = (template.format(part=part, name=name) for template in USES[use])
    host.write(tmp_path, {path: text})
    assert is_withheld(device(host, RULE), f"{name} is {use}")


def test_of_two_like_drives_the_hosts_is_withheld(recorded):
    found = devices(recorded("nvme-host-disk-same-id"), "driver: pci, match: {vendor_id: 144d, product_id: a808}")
    assert is_withheld(found["0000:03:00.0"], "nvme0n1p3 is held by dm-0")
    assert free_places(found["0000:05:00.0"]) == ["0000:05:00.0"]


@pytest.mark.parametrize(
    ("pci_class", "word", "expected"),
    [("010601", "", True), ("010802", "", True), ("010601", ", one_time_use: false", False), ("120000", "", False)],
)
def test_storage_that_cannot_be_erased_is_for_one_guest(host, pci_class, word, expected):
    host.function(CARD, "144d", "a808", pci_class)
    assert device(host, RULE + word).one_time_use is expected


@pytest.mark.parametrize(
    ("pci_class", "files", "expected"),
    [("0c0400", {}, True), ("0c0330", {"usb1/host0/block/sdb/size": 8}, True), ("0c0330", {}, False)],
)
def test_fibre_channel_and_any_controller_with_a_disk_are_storage(host, pci_class, files, expected):
    host.function(CARD, "1912", "0014", pci_class, "some_driver", **files)
    assert device(host, RULE).one_time_use is expected


@pytest.mark.parametrize("ids", [("1a03", "2000"), ("102b", "0536"), ("19e5", "1711")])
def test_a_bmcs_console_goes_only_to_its_exact_address_even_if_the_host_booted_on_a_gpu(host, ids):
    host.function(CARD, *ids, "030000", boot_vga=0)
    assert is_withheld(device(host, f"driver: pci, match: {{vendor_id: '{ids[0]}'}}"), "BMC")
    assert free_places(device(host, f"driver: pci, match: {{address: '{CARD}'}}")) == [CARD]


@pytest.mark.parametrize("below", ["net/eth1", "virtio0/net/eth1"])
@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("operstate", "up", "is up"), ("flags", "0x1003", "is up"), ("upper_bond0/ifindex", 9, "is a part of bond0")],
)
def test_a_vf_that_the_host_uses_is_withheld_alone(host, below, name, value, reason):
    host.function(CARD, "8086", "1572", "020000", "i40e", **{"net/eth0/operstate": "up"})
    vfs = host.enable_vfs(CARD, 2, "154c", "iavf")
    for vf in vfs:
        host.set(vf, **{f"{below}/operstate": "down", f"{below}/flags": "0x1002"})
    host.set(vfs[0], **{f"{below}/{name}": value})
    nic = device(host, "driver: pci, match: {product_id: 154c}")
    assert f"eth1 {reason}" in nic.places[0].blocked
    assert free_places(nic) == vfs[1:]


@pytest.mark.parametrize(("name", "reason"), [("lo", "has the address 127.0.0.1"), ("elsewhere0", "namespace")])
def test_an_interface_that_is_down_is_withheld_if_it_may_have_an_address(host, monkeypatch, name, reason):
    monkeypatch.setattr(sysfs, "LIVE", host.root.resolve())
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    host.function(CARD, "8086", "1572", "020000", "i40e", **{f"net/{name}/operstate": "down"})
    assert is_withheld(device(host, RULE), reason)
    monkeypatch.setattr(network, "addresses", lambda: {name: []})
    assert free_places(device(host, RULE)) == [CARD]


def test_an_interface_that_a_container_has_is_withheld(host):
    (host.function(CARD, "8086", "1572", "020000", "i40e") / "net").mkdir()
    assert is_withheld(device(host, RULE), "another network namespace")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (
            {"infiniband/mlx5_0/ports/1/link_layer": "InfiniBand", "infiniband/mlx5_0/ports/1/state": "4: ACTIVE"},
            "mlx5",
        ),
        ({"drm/card1/card1-DP-1/enabled": "enabled"}, "card1-DP-1"),
        ({"iommu_group/reserved_regions": "0x7b800000 0x7fffffff direct"}, "RMRR"),
    ],
)
def test_other_uses_and_refusals(host, files, reason):
    host.function(CARD, "15b3", "101b", "020700", "some_driver")
    host.set(CARD, **{"iommu_group/reserved_regions": "0x0 0xffffff direct-relaxable\n0xfee00000 0xfeefffff msi"})
    assert free_places(device(host, RULE)) == [CARD]
    host.set(CARD, **files)
    assert is_withheld(device(host, RULE), reason)


@pytest.mark.parametrize("rule", [RULE, "driver: nvidia"])
def test_a_whole_gpu_must_be_off_nvidias_driver(host, rule):
    host.function(CARD, "10de", "2330", driver="nvidia")
    assert is_withheld(device(host, rule), "may not let go")
    host.bind(CARD, "vfio-pci")
    assert free_places(device(host, rule)) == [CARD]


def test_what_vfio_pci_denies_is_withheld_until_its_list_is_off(tmp_path):
    host = trees.snapshot("qat-c62x-vfio-denylist", tmp_path / "sys")
    rule = "driver: pci, match: {vendor_id: 8086, product_id: 37c9}"
    assert is_withheld(device(host, rule), "deny list")
    host.write(host.root, {"module/vfio_pci/parameters/disable_denylist": "Y"})
    assert len(free_places(device(host, rule))) == 16


def test_a_management_function_goes_only_to_a_rule_that_names_it(recorded):
    host = recorded("alveo-u200-two-pfs")
    assert free_places(device(host, "driver: pci, match: {vendor_id: 10ee}")) == ["0000:01:00.1"]
    assert free_places(device(host, "driver: pci, match: {product_id: 5000}")) == ["0000:01:00.0"]


@pytest.mark.parametrize(
    "match",
    [
        "product_id: 56c0",
        "class: 0380",
        "address: '4d:00.*'",
        "address: ['4d:00.0', '4d:00.1', '4d:00.2', '4d:00.3', '4d:00.4']",
    ],
)
def test_a_rule_that_could_mean_vfs_never_falls_back_to_their_card(tmp_path, match):
    host = trees.snapshot("intel-gpu-vfs-share-the-pf-id", tmp_path / "sys")
    rule = f"driver: pci, match: {{{match}}}"
    assert len(free_places(device(host, rule))) == 4
    host.disable_vfs("0000:4d:00.0")
    assert is_withheld(device(host, rule), "VFs are not enabled", health=Health.NOT_READY)


def test_an_nvswitch_is_no_bridge_to_a_rule_that_names_it(host):
    host.function(CARD, "10de", "22a3", "068000", "vfio-pci")
    assert not devices(host, "driver: pci, match: {vendor_id: 10de}")
    assert free_places(device(host, RULE)) == [CARD]
