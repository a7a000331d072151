from dataclasses import replace

import pytest

from accelsvc.model.inventory import FileState, Health, HostReport
from accelsvc.model.report_changes import compare
from tests.model.records import binding, stored
from tests.support import hardware

CARD, OTHER = hardware.card(), hardware.card(product="5005")


@pytest.mark.parametrize(
    ("device", "report"),
    [
        (stored(CARD), HostReport((CARD,))),
        (stored(CARD), HostReport(failed_drivers=("pci",))),
        (stored(CARD), HostReport(failed_addresses=(CARD.address,))),
        (stored(CARD), HostReport(file_state=FileState.BROKEN)),
        (stored(CARD, adopted=True), HostReport(file_state=FileState.ABSENT)),
    ],
)
def test_reports_that_change_nothing(device, report):
    changes = compare([device], report)
    assert [*changes.updates, *changes.added, *changes.hand_overs] == []


@pytest.mark.parametrize(
    ("device", "report", "reason", "replaced"),
    [
        (stored(CARD), HostReport(), "no longer finds it", False),
        (stored(CARD), HostReport(unselected=(CARD.identity,)), "no rule", False),
        (stored(CARD), HostReport((OTHER,)), "other hardware", True),
        (stored(CARD), HostReport(unselected=(OTHER.identity,)), "other hardware", True),
        (stored(CARD, replaced=True), HostReport(), "other hardware", True),
    ],
)
def test_why_a_device_is_missing(device, report, reason, replaced):
    (update,) = compare([device], report).updates
    assert update.facts.health is Health.MISSING
    assert reason in update.facts.reason
    assert update.replaced == replaced


def test_a_guests_mdev_is_stored_but_is_no_news():
    (update,) = compare([stored(hardware.t4())], HostReport((hardware.with_mdevs(hardware.t4(), "mdev"),))).updates
    assert not update.is_news


def test_a_function_that_becomes_a_place_of_its_card_hands_over_its_bindings():
    function, card = stored(CARD, binding(CARD)), replace(hardware.card("0000:5d:00.0"), places=CARD.places)
    (hand_over,) = compare([function], HostReport((card,))).hand_overs
    assert hand_over.function == function
    assert hand_over.card == card
