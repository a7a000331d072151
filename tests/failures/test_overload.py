"""Clients that stall and requests that wait hold up nobody else. The API has its default options and one worker."""

import resource
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from uuid import uuid4

import pytest

from accelsvc.api import waiting
from accelsvc.model.errors import Code
from tests.failures.compute import ALVEO, FAKE
from tests.support.client import ARQS
from tests.support.waiting import until

POST = b"POST /v2/accelerator_requests HTTP/1.1\r\nHost: api\r\n"
TOKEN = b"X-Auth-Token: member.demo\r\n"
STALLS = {
    "nothing": b"",
    "half the headers": POST + b"X-Auth",
    "half a body, without a token": POST + b"Content-Length: 99\r\n\r\n{",
    "half a body": POST + TOKEN + b"Content-Length: 99\r\n\r\n{",
    "half a chunk": POST + TOKEN + b"Transfer-Encoding: chunked\r\n\r\n63\r\n{",
    "half a body that is too large": POST + b"Content-Length: 9999999\r\n\r\n{",
}


@pytest.fixture(autouse=True)
def many_files():
    """For this process's end of the connections."""
    _, most = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def stall(stack, api, sent, number):
    for _ in range(number):
        stack.enter_context(socket.create_connection(("127.0.0.1", api.port), timeout=60)).sendall(sent)


def test_a_delete_is_answered_while_200_connections_stall_100_binds_wait_and_48_calls_hang(cloud, host):
    """Nothing is timed: the DELETE must be answered while all of them still wait."""

    def tries():
        return cloud.database.sql("SELECT revision FROM accelsvc.devices WHERE uuid = %s", device)[0][0]

    api, device, leaving, old = cloud.api, host.device(ALVEO)["uuid"], host.boot(FAKE), host.boot(ALVEO)
    arqs = [api.nova.create(host.profiles[ALVEO]) for _ in range(100)]
    availability = f"/v2/device_profiles/{host.profiles[FAKE]}/availability"
    with ThreadPoolExecutor(148) as pool, host.agent.frozen():
        host.delete(old)  # its place, the card's only one, is not cleaned while the agent is frozen
        with ExitStack() as stack, cloud.placement_server.frozen():
            for kind in ("half the headers", "half a body"):
                stall(stack, api, STALLS[kind], 200)
            checks = [pool.submit(api.admin.get, availability) for _ in range(48)]
            before = tries()
            binds = [pool.submit(api.nova.bind, one, host.providers[ALVEO], str(uuid4()), host.name) for one in arqs]
            until(lambda: tries() >= before + 150)  # the first try of each, and a second of retries

            assert api.nova("DELETE", f"{ARQS}?instance={leaving}").status == 204
            assert not any(request.done() for request in (*binds, *checks))
        assert {bind.result().code for bind in binds} == {Code.STILL_CLEANING}
        assert tries() - before < 1000  # four a second from each would be 4,000
    host.delete(leaving)
    host.heals()


@pytest.mark.parametrize("kind", STALLS)
def test_more_stalled_connections_than_threads_hold_up_no_other_user(cloud, host, kind):
    with ExitStack() as stack:
        stall(stack, cloud.api, STALLS[kind], 1100)
        other = cloud.api.admin.via_nova("admin", "ops")
        instance, arqs = str(uuid4()), other.create(host.profiles[FAKE])
        assert other.bind(arqs, host.providers[FAKE], instance, host.name).status == 202
        other.release(instance)
    until(lambda: cloud.api.nova.create(host.profiles[FAKE]))  # the user who stalled is served again too


def test_availability_calls_beyond_the_limit_are_refused_while_the_others_hang(cloud, host):
    path = f"/v2/device_profiles/{host.profiles[FAKE]}/availability"
    with ThreadPoolExecutor(waiting.MAX_FOR_PLACEMENT + 1) as pool, cloud.placement_server.frozen():
        checks = [pool.submit(cloud.api.admin, "GET", path) for _ in range(waiting.MAX_FOR_PLACEMENT + 1)]
        (refused,), _ = wait(checks, return_when="FIRST_COMPLETED")
    assert refused.result().code == Code.TOO_MANY_WAITING
    assert [check.result().status for check in checks].count(200) == waiting.MAX_FOR_PLACEMENT


def test_sigterm_ends_the_api_though_clients_stall(cloud):
    api = cloud.new_api().start()
    with ExitStack() as stack:
        for sent in STALLS.values():
            stall(stack, api, sent, 1)
        api.admin.get("/v2")
        assert api.terminate() == 0
