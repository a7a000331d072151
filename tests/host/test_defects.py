"""What a driver may not return, since the control plane could not store, count or publish it."""

from dataclasses import replace

import pytest

from accelsvc.model.inventory import BlockedCode, Health, Occupant, Place, Pool, Size
from tests.support import hardware
from tests.support.hardware import with_offer

POOL, CARD = hardware.t4_pool(), hardware.card()


@pytest.mark.parametrize("device", [POOL, CARD, hardware.fake(), hardware.t4()])
def test_a_sound_device_has_none(device):
    assert device.defect() is None


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        (with_offer(POOL, sizes=(Size("small", max_count=4),)), "size small needs a memory_mb"),
        (with_offer(POOL, sizes=()), "at least one size"),
        (with_offer(POOL, pool=Pool(0)), "a pool needs a memory_mb"),
        (with_offer(POOL, pool=Pool(4096)), "T4-8Q costs more"),
        (with_offer(POOL, sizes=(Size("a", memory_mb=1, millicores=1),)), "a costs more"),
        (with_offer(POOL, sizes=(Size("a", memory_mb=1), Size("b", memory_mb=1))), "same cost"),
        (with_offer(POOL, sizes=(Size("a", memory_mb=1), Size("a", memory_mb=2))), "same cost or type"),
        (with_offer(POOL, sizes=(Size("a", memory_mb=-1),)), "amount -1"),
        (with_offer(POOL, pool=Pool(2**31)), "amount 2147483648"),
        (replace(POOL, occupants=(Occupant("a", memory_mb=-5),)), "amount -5"),
        (with_offer(CARD, capacity=-1), "amount -1"),
        (with_offer(CARD, handle_type=""), "1 to 32"),
        (with_offer(CARD, key="k" * 65), "1 to 64"),
        (with_offer(CARD, sizes=(Size("t" * 256),)), "1 to 255"),
        (with_offer(CARD, resource_class="VCPU"), "not a resource class"),
        (with_offer(CARD, extra_traits=("OWNER_NOVA",)), "not a trait"),
        (replace(CARD, vendor_id="a\0"), "can be printed"),
        (replace(CARD, health=Health.BLOCKED), "without a reason"),
        (replace(CARD, places=CARD.places * 2), "same key"),
        (replace(CARD, places=(Place("a", {}, offer="other"),)), "does not have"),
        (replace(CARD, places=(Place("a", {}, blocked_code=BlockedCode.OPEN),)), "without a reason"),
    ],
)
def test_a_mistake_is_named(device, cause):
    assert cause in device.defect()
