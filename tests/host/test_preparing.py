"""A driver's slow work beside the reports, with a driver whose every step the test holds."""

import threading

import pytest

from accelsvc.drivers import registry
from accelsvc.drivers.base import UNPREPARED, Candidate, Driver
from accelsvc.model.inventory import Device, Offer, Place
from accelsvc.rpc.wire import TaskResult
from tests.host.agents import until
from tests.host.scans import free_places

RULE = "driver: fake"


class Shelves:
    """Two shelves of two bays, of which `a-2` starts unprepared."""

    def __init__(self):
        self.unprepared, self.calls, self.failure = {"a-2"}, [], None
        self.hung, self.resume = set(), threading.Event()

    def work(self, *call):
        self.calls.append(call)
        if call[:2] in self.hung:
            self.resume.wait()


@pytest.fixture
def shelves(monkeypatch):
    shelves = Shelves()

    class ShelfDriver(Driver):
        def discover(self):
            return [Candidate("a"), Candidate("b")]

        def describe(self, address, selected, rule):
            keys = f"{address}-1", f"{address}-2"
            places = tuple(Place(key, {}, blocked=UNPREPARED if key in shelves.unprepared else None) for key in keys)
            return Device("shelf", address, places=places, offers=(Offer("CUSTOM_BAY", "TEST_PCI", 2),))

        def prepare(self, device, held):
            if shelves.failure:
                raise shelves.failure
            shelves.unprepared -= {place.key for place in device.places if place.blocked == UNPREPARED}
            shelves.work("prepare", device.address, held)
            return True

        def clean(self, cleanup):
            shelves.work("clean", cleanup.place)

    monkeypatch.setattr(registry, "load", lambda name: ShelfDriver)
    yield shelves
    shelves.resume.set()


def free(peer, address):
    return free_places(peer.devices[address])


def test_a_hung_prepare_holds_up_no_report_and_no_other_device(rig, shelves):
    shelves.hung = {("prepare", "a")}
    peer = rig.start(RULE)
    until(lambda: "cannot prepare a yet" in peer.problems)
    shelves.unprepared.add("b-1")
    rig.release("uuid", "fake", "b", "b-2")
    until(lambda: not peer.pending and not shelves.unprepared and len(free(peer, "b")) == 2)
    assert [call for call in shelves.calls if call[1] == "a"] == [("prepare", "a", False)]


def test_no_guest_can_get_a_device_whose_driver_was_told_that_it_has_none(rig, shelves):
    shelves.hung = {("prepare", "a")}
    peer = rig.start(RULE)
    until(lambda: shelves.calls)
    rig.settle()
    assert free(peer, "a") == []
    shelves.resume.set()
    until(lambda: free(peer, "a") == ["a-1", "a-2"])
    assert not peer.problems


def test_a_bind_that_races_with_the_closing_report_is_seen(rig, shelves):
    peer, answer = rig.peer, rig.peer.report

    def bind_at_the_last_moment(report):
        reply = answer(report)
        if peer.devices and not free(peer, "a"):
            peer.held = ("a",)  # committed after the conductor had read the bindings for its reply
        return reply

    peer.report = bind_at_the_last_moment
    rig.start(RULE)
    until(lambda: shelves.calls)
    assert shelves.calls == [("prepare", "a", True)]


def test_a_held_device_keeps_serving_but_not_from_the_place_in_the_works(rig, shelves):
    shelves.hung, rig.peer.held = {("prepare", "a")}, ("a",)
    peer = rig.start(RULE)
    until(lambda: shelves.calls)
    rig.settle()
    assert free(peer, "a") == ["a-1"]


def test_a_clean_up_waits_for_its_devices_prepare(rig, shelves):
    shelves.hung, rig.peer.held = {("prepare", "a")}, ("a",)
    peer = rig.start(RULE)
    until(lambda: shelves.calls)
    rig.release("uuid", "fake", "a", "a-1")
    until(lambda: "cannot clean a-1 yet" in peer.problems)
    assert shelves.calls == [("prepare", "a", True)]
    shelves.resume.set()
    until(lambda: not peer.pending)


def test_a_prepare_waits_for_its_devices_clean_up_but_other_clean_ups_do_not(rig, shelves):
    shelves.hung = {("clean", "b-1")}
    peer = rig.start(RULE)
    rig.release("hung", "fake", "b", "b-1")
    until(lambda: ("clean", "b-1") in shelves.calls)
    shelves.unprepared.add("b-2")
    rig.release("quick", "fake", "b", "b-2")
    until(lambda: list(peer.pending) == ["hung"] and "cannot prepare b yet" in peer.problems)
    assert "b-2" in shelves.unprepared
    shelves.resume.set()
    until(lambda: not shelves.unprepared)


def test_a_failure_is_shown_leaves_the_good_places_on_offer_and_is_retried(rig, shelves):
    shelves.failure = OSError("the bay is jammed")
    peer = rig.start(RULE)
    until(lambda: peer.problems == "cannot prepare a: the bay is jammed" and free(peer, "a") == ["a-1"])
    shelves.failure = None
    until(lambda: len(free(peer, "a")) == 2)
    assert not peer.problems


def test_the_conductor_hears_once_why_a_task_is_overdue(rig, shelves):
    shelves.hung = {("clean", "b-1")}
    peer = rig.start(RULE)
    rig.release("uuid", "fake", "b", "b-1")
    until(lambda: "cannot clean" in peer.problems)
    rig.settle()
    shelves.resume.set()
    until(lambda: not peer.pending)
    results = [result for report in peer.reports for result in report.results]
    assert results == [TaskResult("uuid", "its driver is still at work"), TaskResult("uuid")]
