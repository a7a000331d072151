import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from accelsvc.model.inventory import MAX_PLACES, Health
from tests.host import trees
from tests.host.scans import device, devices, figures, free_places, is_withheld, scan, scanner

CARD = "0000:00:02.0"
MTTY = "driver: mdev, match: {parent: mtty}"
MBOCHS = "driver: mdev, match: {parent: mbochs}"
SMALL_AND_MEDIUM = "types: {mbochs-small: {memory_mb: 4}, mbochs-medium: {memory_mb: 16}}"


def test_only_the_files_that_the_kernel_guarantees_are_needed(host):
    host.mdev_type(host.function(CARD, "8086", "3e92", "030000", "i915"), "i915-GVTg_V5_4", 1)
    card = device(host, "driver: mdev, match: {vendor_id: 8086}, type: I915-gvtg_v5_4")
    assert figures(card) == (1, 0, 1)
    assert card.offers[0].sizes[0].type_id == "i915-GVTg_V5_4"
    assert card.offers[0].traits == ("CUSTOM_MDEV_I915_GVTG_V5_4",)


def test_a_parent_with_more_than_the_limit_offers_the_limit(host):
    host.mdev_type(host.root / "devices/vfio_ap/matrix", "vfio_ap-passthrough", 65536)
    assert (
        device(host, "driver: mdev, match: {parent: matrix}, type: vfio_ap-passthrough").offers[0].total == MAX_PLACES
    )


def test_a_pci_parent_whose_driver_is_late_is_not_ready(host):
    host.function(CARD, "8086", "3e92", "030000")
    host.function("0000:00:1f.0", "8086", "a304", "0c0500")
    assert not devices(host, "driver: mdev, match: {vendor_id: 8086}, type: x")
    card = device(host, "driver: mdev, match: {product_id: 3e92}, type: x")
    assert is_withheld(card, "no mdev types", health=Health.NOT_READY)


def test_count_class_and_traits_come_from_the_rule(host):
    host.mtty()
    rule = f"{MTTY}, type: mtty-1, count: 8, resource_class: custom_serial, traits: [CUSTOM_LAB, OWNER_CYBORG]"
    (offer,) = device(host, rule).offers
    assert offer.total == 8
    assert offer.capacity == 24
    assert offer.resource_class == "CUSTOM_SERIAL"
    assert offer.extra_traits == ("CUSTOM_LAB",)


def test_an_mdev_whose_removal_blocks_still_counts(host):
    host.mtty()
    uuid = host.add_mdev("mtty", "mtty-1")
    host.begin_removal(uuid)
    parent = device(host, f"{MTTY}, type: mtty-1")
    assert figures(parent) == (24, 1, 23)
    assert parent.occupants[0].uuid == uuid


def test_an_mdev_that_is_being_created_adds_no_capacity(host):
    host.mtty()
    (host.path("mtty") / "00000000-0000-4000-8000-000000000001").mkdir()
    assert device(host, f"{MTTY}, type: mtty-1").offers[0].capacity == 24


def test_siblings_that_leave_no_room_are_named(host):
    host.mdpy()
    for _ in range(4):
        host.add_mdev("mdpy", "mdpy-hd")
    assert "mdpy-hd" in device(host, "driver: mdev, match: {parent: mdpy}, type: mdpy-vga").offers[0].blocked


def test_a_name_that_two_types_share_is_refused(host):
    for type_id in ("a-1", "a-2"):
        host.mdev_type(host.virtual_parent("a"), type_id, 1, name="Serial")
    assert is_withheld(device(host, "driver: mdev, match: {parent: a}, type: serial"), "a-1 or a-2")


def test_vfs_that_state_no_limit_are_not_added_up(host):
    host.function(CARD, "1002", "74a1", driver="gim")
    vfs = host.enable_vfs(CARD, 4)
    for vf in vfs:
        host.mdev_type(host.path(vf), "gpu-1", 1)
    rule = "driver: mdev, match: {vendor_id: 1002}, type: gpu-1"
    assert figures(device(host, rule)) == (1, 0, 1)
    assert figures(device(host, rule + ", count: 3")) == (3, 0, 3)
    assert free_places(device(host, f"driver: mdev, match: {{parent: '{vfs[2]}'}}, type: gpu-1")) == [vfs[2]]


def test_an_unreadable_parent_keeps_its_last_state_and_hides_no_other(host):
    host.mtty()
    host.mdpy()
    host.set("mtty", **{"mdev_supported_types/mtty-1/available_instances": "many"})
    found = scan(host, f"{MTTY}, type: mtty-1", "driver: mdev, match: {parent: mdpy}, type: mdpy-hd")
    assert [d.address for d in found.devices] == ["mdpy"]
    assert found.failed_addresses == ["mtty"]


def test_a_split_that_fills_the_parent_holds_as_it_is_used(host):
    host.mtty()
    rule, same = f"{MTTY}, split: {{mtty-1: 4, mtty-2: 10}}", scanner(host)
    for type_id in ["mtty-1", "mtty-2"] * 4 + ["mtty-2"] * 6:
        assert device(host, rule, using=same).health is Health.OK
        uuid = host.add_mdev("mtty", type_id)
    host.begin_removal(uuid)
    assert device(host, rule, using=same).health is Health.OK


def test_a_split_that_does_not_fit_is_withheld(host):
    host.mtty()
    assert is_withheld(device(host, f"{MTTY}, split: {{mtty-1: 5, mtty-2: 10}}"), "whole split")
    host.mbochs()
    rule, same = f"{MBOCHS}, split: {{mbochs-small: 32, mbochs-medium: 8}}", scanner(host)
    assert device(host, rule, using=same).health is Health.OK
    host.add_mdev("mbochs", "mbochs-large")
    assert is_withheld(device(host, rule, using=same), "whole split")


def test_pool_with_millicores(host):
    host.mbochs()
    types = "{mbochs-small: {memory_mb: 4, millicores: 100}, mbochs-large: {memory_mb: 64, millicores: 250}}"
    host.add_mdev("mbochs", "mbochs-large")
    parent = device(host, f"{MBOCHS}, pool: {{memory_mb: 256, millicores: 1000, types: {types}}}")
    (offer,), (occupant,) = parent.offers, parent.occupants
    assert [size.max_count for size in offer.sizes] == [10, 4]
    assert offer.capacity == 10
    assert offer.pool.one_size is False
    assert offer.traits == ("CUSTOM_MDEV_MBOCHS", "CUSTOM_ACCEL_SIZE_4_100", "CUSTOM_ACCEL_SIZE_64_250")
    assert occupant.memory_mb == 64
    assert occupant.millicores == 250


def test_pool_works_out_what_an_undeclared_type_takes(host):
    host.mbochs()
    for type_id in ("mbochs-large", "mbochs-large", "mbochs-small"):
        host.add_mdev("mbochs", type_id)
    parent = device(host, f"{MBOCHS}, pool: {{memory_mb: 256, {SMALL_AND_MEDIUM}}}")
    assert sorted(occupant.memory_mb for occupant in parent.occupants) == [4, 64, 64]


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        (f"memory_mb: 512, {SMALL_AND_MEDIUM}", "promises 128 more of mbochs-small"),
        ("memory_mb: 256, types: {mbochs-large: {memory_mb: 32}}", "has room for 4"),
        ("types: [mbochs-large]", "need a memory_mb"),
    ],
)
def test_pool_that_sysfs_cannot_deliver_is_withheld(host, pool, cause):
    host.mbochs()
    assert is_withheld(device(host, f"{MBOCHS}, pool: {{{pool}}}"), cause)


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    costs=st.lists(st.integers(1, 70), min_size=2, max_size=2, unique=True),
    memory=st.integers(70, 300),
    foreign=st.lists(st.sampled_from(list(trees.BUDGETS[3][1])), max_size=4),
    honest=st.booleans(),
)
def test_a_pool_that_is_offered_never_promises_more_than_is_available(tmp_path_factory, costs, memory, foreign, honest):
    host = trees.Host(tmp_path_factory.mktemp("pool"))
    host.mbochs()
    for type_id in foreign:
        host.add_mdev("mbochs", type_id)
    small, medium, memory = (4, 16, min(memory, 256)) if honest else (*costs, memory)
    types = f"{{mbochs-small: {{memory_mb: {small}}}, mbochs-medium: {{memory_mb: {medium}}}}}"
    parent = device(host, f"{MBOCHS}, pool: {{memory_mb: {memory}, types: {types}}}")
    assert parent.health is Health.OK or not honest
    if parent.health is Health.OK:
        left = memory - sum(occupant.memory_mb for occupant in parent.occupants)
        for size in parent.offers[0].sizes:
            assert left // size.memory_mb <= host.available("mbochs", size.type_id)
