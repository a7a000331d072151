"""Each snapshot gives what its `expect` says, or for a capture, what the kernel would allow."""

import pytest

from accelsvc.drivers.base import UNPREPARED
from accelsvc.model.inventory import Health
from tests.host.scans import device, devices, figures, free_places, is_withheld, scan

T4_USED, T4_EMPTY = "0000:3b:00.0", "0000:af:00.0"
L40S_USED, L40S_EMPTY = "0000:26:00.0", "0000:e3:00.0"


def test_t4_total_includes_the_existing_vgpus(recorded):
    found = devices(recorded("nvidia-t4"), "driver: nvidia, type: nvidia-231")
    assert {address: (d.numa_node, d.health, figures(d)) for address, d in found.items()} == {
        T4_USED: (0, Health.OK, (8, 3, 5)),
        T4_EMPTY: (1, Health.OK, (8, 0, 8)),
    }
    (offer,), (place,) = found[T4_USED].offers, found[T4_USED].places
    assert offer.resource_class == "VGPU"
    assert offer.handle_type == "MDEV"
    assert offer.traits == ("CUSTOM_NVIDIA_1EB8_T4_2Q",)
    assert place.shared
    assert place.info == {"parent": T4_USED, "domain": "0000", "bus": "3b", "device": "00", "function": "0"}


@pytest.mark.parametrize("sibling", ["nvidia-223", "nvidia-224", "nvidia-226"])
def test_t4_series_of_one_size_share_their_places(recorded, sibling):
    assert figures(devices(recorded("nvidia-t4"), f"driver: nvidia, type: {sibling}")[T4_USED]) == (8, 3, 5)


@pytest.mark.parametrize(("name", "total"), [("1Q", 16), ("4Q", 4), ("8Q", 2), ("16Q", 1)])
def test_t4_of_another_size_names_the_vgpu_in_the_way(recorded, name, total):
    found = devices(recorded("nvidia-t4"), f"driver: nvidia, type: T4-{name}")
    assert figures(found[T4_EMPTY]) == (total, 0, total)
    assert figures(found[T4_USED]) == (total, 0, 0)
    assert "GRID T4-2Q (1e2feb89-414c-443c-9027-c4d1c386bbc4)" in found[T4_USED].offers[0].blocked


def test_t4_is_not_also_offered_whole(recorded):
    found = scan(recorded("nvidia-t4"), "driver: nvidia, type: T4-2Q", "driver: pci, match: {vendor_id: 10de}")
    assert [offer.resource_class for d in found.devices for offer in d.offers] == ["VGPU", "VGPU"]
    assert is_withheld(devices(recorded("nvidia-t4"), "driver: nvidia")[T4_USED], "serves mdevs")


@pytest.mark.parametrize("rule", ["driver: nvidia", "driver: mdev, match: {vendor_id: 10de}"])
@pytest.mark.parametrize("kind", ["nvidia-560", "nvidia-570", "nvidia-581"])
def test_a40_is_one_gpu_with_room_for_seven(recorded, rule, kind):
    card = device(recorded("nvidia-a40-sriov"), f"{rule}, type: {kind}")
    assert card.address == "0000:41:00.0"
    assert card.numa_node == 0
    assert figures(card) == (12, 5, 7)
    used = {f"0000:41:{tail}" for tail in ("00.4", "00.5", "00.6", "01.5", "03.0")}
    assert {occupant.place for occupant in card.occupants} == used
    assert len(free_places(card)) == 27
    assert not {card.address, *used} & set(free_places(card))
    assert not any(place.shared for place in card.places)


@pytest.mark.parametrize(("name", "total"), [("1Q", 32), ("2Q", 24), ("8Q", 6), ("48Q", 1)])
def test_a40_keeps_the_true_total_of_a_size_that_is_ruled_out(recorded, name, total):
    card = device(recorded("nvidia-a40-sriov"), f"driver: nvidia, type: A40-{name}")
    assert figures(card) == (total, 0, 0)
    assert "A40-4Q" in card.offers[0].blocked


@pytest.mark.parametrize("name", ["nvidia-a40-sriov", "nvidia-a100-mig", "nvidia-l40s-vendor-vfio"])
@pytest.mark.parametrize("rule", ["driver: nvidia", "driver: pci, match: {vendor_id: 10de}"])
def test_neither_a_vgpu_card_nor_its_vfs_are_passed_through(recorded, name, rule):
    found = devices(recorded(name), rule)
    assert len(found) == (2 if "l40s" in name else 1)
    assert all(is_withheld(card) for card in found.values())


def test_a100_split_serves_two_sizes(recorded):
    card = device(recorded("nvidia-a100-mig"), "driver: nvidia, split: {A100-3-20C: 1, A100-1-5C: 4}")
    assert figures(card, "nvidia-476") == (1, 1, 0)
    assert figures(card, "nvidia-474") == (4, 1, 3)
    assert [offer.blocked for offer in card.offers] == [None, None]
    assert card.offer("nvidia-474").traits == ("CUSTOM_NVIDIA_20F1_A100_1_5C",)


@pytest.mark.parametrize("offer", ["type: A100-1-5C, count: 5", "split: {A100-1-5C: 7}"])
def test_a100_count_that_its_other_vgpus_disprove_is_not_offered(recorded, offer):
    (declared,) = device(recorded("nvidia-a100-mig"), f"driver: nvidia, {offer}").offers
    assert "1 x A100-3-20C do not fit" in declared.blocked


def test_a100_without_a_declared_count_offers_what_sysfs_proves(recorded):
    card = device(recorded("nvidia-a100-mig"), "driver: nvidia, type: A100-1-5C")
    assert figures(card) == (2, 1, 1)
    assert "count" in card.note
    assert figures(device(recorded("nvidia-a100-mig"), "driver: nvidia, type: A100-3-20C")) == (1, 1, 0)
    assert figures(device(recorded("nvidia-a100-mig"), "driver: nvidia, type: A100-1-5C, count: 4")) == (
        4,
        1,
        3,
    )


@pytest.mark.parametrize("number", [468, 469, 470, 471, 472, 473, 475, 477, 478, 706, 1053])
def test_a100_types_without_an_instance_have_no_room(recorded, number):
    card = device(recorded("nvidia-a100-mig"), f"driver: nvidia, type: nvidia-{number}")
    assert figures(card)[1:] == (0, 0)
    assert card.offers[0].blocked


def test_l40s_needs_neither_a_count_nor_the_operators_word(recorded):
    found = devices(recorded("nvidia-l40s-vendor-vfio"), "driver: nvidia, type: L40S-8Q")
    assert {address: card.numa_node for address, card in found.items()} == {L40S_USED: 0, L40S_EMPTY: 1}
    assert figures(found[L40S_USED]) == (6, 2, 4)
    assert figures(found[L40S_EMPTY]) == (6, 0, 6)
    (offer,) = found[L40S_EMPTY].offers
    assert not offer.managed
    assert not offer.nova_attaches_unmanaged


@pytest.mark.parametrize(("name", "total"), [("1Q", 32), ("2Q", 24), ("3B", 16), ("16A", 3), ("48Q", 1)])
def test_l40s_totals_follow_its_memory_up_to_the_drivers_limit(recorded, name, total):
    card = devices(recorded("nvidia-l40s-vendor-vfio"), f"driver: nvidia, type: L40S-{name}")[L40S_EMPTY]
    assert figures(card) == (total, 0, total)


def test_h200_split_has_five_different_vfs(recorded):
    card = device(recorded("h200-vendor-vfio-two-mig-sizes"), "driver: nvidia, split: {H200X-1-18C: 4, H200X-3-71C: 1}")
    assert figures(card, "nvidia-1428") == (4, 0, 4)
    assert figures(card, "nvidia-1431") == (1, 0, 1)
    assert [place.offer for place in card.places] == ["nvidia-1428"] * 4 + ["nvidia-1431"]


@pytest.mark.parametrize("name", ["1152", "nvidia-1152", "L40S-8Q", "NVIDIA L40S-8Q"])
def test_l40s_declared_unmanaged_has_the_declared_total(recorded, name):
    rule = f"driver: nvidia, type: {name}, count: 6, unmanaged: true"
    found = devices(recorded("nvidia-l40s-vendor-vfio"), rule)
    assert figures(found[L40S_USED]) == (6, 2, 4)
    assert figures(found[L40S_EMPTY]) == (6, 0, 6)
    assert [o.place for o in found[L40S_USED].occupants] == ["0000:26:00.4", "0000:26:00.5"]
    assert {offer.handle_type for card in found.values() for offer in card.offers} == {"PCI"}
    assert all(o.nova_attaches_unmanaged and not o.managed for card in found.values() for o in card.offers)
    assert {place.blocked for place in found[L40S_EMPTY].places} == {UNPREPARED}


def test_l40s_takes_the_name_of_a_hidden_type_from_its_twin(recorded):
    rule = "driver: nvidia, type: L40S-4Q, count: 12, unmanaged: true"
    card = devices(recorded("nvidia-l40s-vendor-vfio"), rule)[L40S_USED]
    assert card.offers[0].traits == ("CUSTOM_NVIDIA_26B9_L40S_4Q",)
    assert "0000:26:00.4" in card.offers[0].blocked


@pytest.mark.parametrize(
    "rule", ["driver: nvidia", "driver: pci, match: {vendor_id: 10de}", "driver: pci, match: {class: 03}"]
)
def test_passthrough_host_has_three_gpus_of_which_two_can_be_had(recorded, rule):
    found = devices(recorded("passthrough-mixed"), rule)
    if "class" in rule:
        assert is_withheld(found.pop("0000:03:00.0"), "boot display")
    assert {address: (d.product_id, d.numa_node, figures(d)[2]) for address, d in found.items()} == {
        "0000:18:00.0": ("1eb1", 0, 1),
        "0000:86:00.0": ("1eb1", 1, 0),
        "0000:d8:00.0": ("1eb8", 1, 1),
    }
    assert is_withheld(found["0000:86:00.0"], "0000:86:00.1 (snd_hda_intel)", "86:00.2", "86:00.3")


def test_passthrough_vfs_are_places_of_their_pf(recorded):
    nic = device(recorded("passthrough-mixed"), "driver: pci, match: {vendor_id: 8086, product_id: 154c}")
    assert nic.identity == ("0000:3b:00.0", "8086", "1572")
    assert nic.type == "NIC"
    assert free_places(nic) == [f"0000:3b:02.{n}" for n in range(4)]
    assert nic.offers[0].traits == ("CUSTOM_PCI_INTEL", "CUSTOM_PCI_PRODUCT_ID_154C", "CUSTOM_PCI_8086_154C")
    assert is_withheld(device(recorded("passthrough-mixed"), "driver: pci, match: {product_id: 1572}"), "VFs")


@pytest.mark.parametrize("address", ["10000:00:02.0", "10000:01:00.0"])
def test_passthrough_wide_domain_is_refused(recorded, address):
    assert is_withheld(device(recorded("passthrough-mixed"), f"driver: pci, match: {{address: '{address}'}}"), "ffff")
    assert not devices(recorded("passthrough-mixed"), f"driver: pci, match: {{address: '{address[1:]}'}}")


def test_nothing_is_offered_without_a_rule(recorded):
    found = scan(recorded("passthrough-mixed"))
    assert found.devices == []
    assert found.problems == []
    assert ("0000:d8:00.0", "10de", "1eb8") in found.unselected


@pytest.mark.parametrize(
    ("name", "parent", "kind", "expected"),
    [
        ("kernel-idle", "mtty", "mtty-1", (24, 0, 24)),
        ("kernel-idle", "mtty", "Dual port serial", (12, 0, 12)),
        ("kernel-idle", "mdpy", "mdpy-hd", (4, 0, 4)),
        ("kernel-mdevs", "mtty", "mtty-1", (20, 1, 19)),
        ("kernel-mdevs", "mtty", "mtty-2", (11, 2, 9)),
        ("kernel-mdevs", "mdpy", "mdpy-xga", (3, 0, 3)),
        ("kernel-mdevs", "mbochs", "mbochs-large", (3, 0, 3)),
        ("kernel-pci-parent", "81:00.0", "pci-1", (22, 1, 21)),
    ],
)
def test_sample_parents_drain_their_siblings(recorded, name, parent, kind, expected):
    assert figures(device(recorded(name), f"driver: mdev, match: {{parent: '{parent}'}}, type: {kind}")) == expected


def test_a_parent_off_pci_gets_no_invented_address(recorded):
    mtty = device(recorded("kernel-idle"), "driver: mdev, match: {parent: mtty}, type: mtty-1")
    assert mtty.places[0].info == {"parent": "mtty"}
    assert mtty.numa_node is None
    assert mtty.offers[0].resource_class == "CUSTOM_MDEV"
    assert mtty.offers[0].traits == ("CUSTOM_MDEV_MTTY_1",)
    assert mtty.note is None


def test_vfs_with_the_ids_of_their_pf_are_offered_in_its_stead(recorded):
    rule = "driver: pci, match: {vendor_id: 1b36, product_id: 0010}"
    assert free_places(device(recorded("kernel-vfs"), rule)) == [f"0000:01:00.{n}" for n in (1, 2, 3)]
    assert is_withheld(device(recorded("kernel-idle"), rule), "could mean them", health=Health.NOT_READY)
    assert free_places(device(recorded("kernel-idle"), "driver: pci, match: {address: 01:00.0}")) == ["0000:01:00.0"]


def test_one_iommu_group_goes_to_one_guest(recorded):
    first, second = devices(recorded("kernel-idle"), "driver: pci, match: {product_id: 0005}").values()
    assert figures(first) == (1, 0, 1)
    assert is_withheld(second, "IOMMU group with 0000:00:04.0")
