import pytest

from accelsvc.agent.reporting import Reporter
from accelsvc.model.errors import Unavailable
from accelsvc.model.inventory import HostReport
from accelsvc.rpc import wire
from tests.host.agents import Peer

FIRST, SECOND = HostReport(problems=("a",)), HostReport(problems=("b",))


def sent(peer):
    return [report.inventory for report in peer.reports]


def test_the_inventory_is_sent_only_when_asked_for_or_changed():
    reporter = Reporter("host", "boot", peer := Peer())
    for inventory in (FIRST, FIRST, SECOND, SECOND):
        assert not reporter.report(inventory).resend
    assert sent(peer) == [None, FIRST, None, SECOND, None]


def test_a_restarted_agent_sends_only_a_digest():
    Reporter("host", "boot", peer := Peer()).report(FIRST)
    Reporter("host", "boot", peer).report(FIRST)
    assert sent(peer) == [None, FIRST, None]


def test_a_report_of_an_old_generation_is_repeated_with_its_clean_places():
    reporter = Reporter("host", "boot", peer := Peer())
    reporter.report(FIRST)
    peer.generation += 1  # as after a reply that was lost
    peer.pending["uuid"] = None
    assert reporter.report(SECOND, [wire.TaskResult("uuid")]).cleanups == ()
    assert peer.inventory == SECOND


def test_a_change_is_not_lost_to_an_outage():
    reporter = Reporter("host", "boot", peer := Peer())
    reporter.report(FIRST)
    peer.down = True
    with pytest.raises(Unavailable):
        reporter.report(SECOND)
    peer.down = False
    reporter.report(SECOND)
    assert peer.inventory == SECOND


def test_endless_resends_end():
    peer = Peer()
    peer.report = lambda report: wire.Reply(resend=True)
    with pytest.raises(Unavailable, match="another agent"):
        Reporter("host", "boot", peer).report(FIRST)
