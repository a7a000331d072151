"""The conductor, the agent, the broker or the database is down."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from uuid import uuid4

import pytest

from accelsvc.common import config
from accelsvc.db import engine, schema
from accelsvc.model.errors import Unavailable
from tests.failures.compute import ALVEO, FAKE, T4, Compute
from tests.support.client import ARQS
from tests.support.processes import start_all
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("part", "how"),
    [("conductor", "down"), ("agent", "down"), ("broker", "down"), ("broker", "frozen")],
)
def test_servers_delete_and_boot_on_clean_places(cloud, host, part, how):
    host.boot(T4)
    old = [host.boot(card) for card in (T4, ALVEO, FAKE)]
    with getattr(host.agent if part == "agent" else getattr(cloud, part), how)():
        for instance in old:
            host.delete(instance)
        host.boot(T4), host.boot(FAKE)
        host.check_arqs()
        assert host.device(ALVEO)["places"]["withheld"] == 1
    host.heals()
    host.boot(ALVEO)


def test_novas_calls_wait_for_nothing_but_the_database(cloud, host):
    """A call to any of the frozen ones would hang. There are more rounds than the API has threads."""
    old = host.boot(T4)
    with cloud.broker.frozen(), cloud.conductor.frozen(), host.agent.frozen(), cloud.placement_server.frozen():
        cloud.api.nova.release(old)
        for _ in range(60):
            instance = str(uuid4())
            assert host.bind(FAKE, instance).status == 202
            cloud.api.nova.release(instance)
            del host.servers[instance]
    host.delete(old)
    host.heals()


def test_a_boot_straight_after_a_delete_gets_the_only_place(host):
    instance = host.boot(ALVEO)
    for _ in range(5):
        host.delete(instance)
        instance = str(uuid4())
        until(partial(host.allocate, ALVEO, instance))  # a slow agent gets the place reserved for a moment
        assert host.bind(ALVEO, instance).status == 202
    host.heals()


def test_without_the_agent_a_released_place_is_refused_cleanly_and_then_not_promised(cloud, host):
    instance = host.boot(ALVEO)
    with host.agent.down():
        host.delete(instance)
        arqs = cloud.api.nova.create(host.profiles[ALVEO])
        reply = host.bind(ALVEO, str(uuid4()), arqs=arqs)
        assert reply.status == 409
        assert "not yet cleaned" in reply.fault
        assert cloud.api.nova.get(f"{ARQS}/{arqs[0]}")["state"] == "Initial"
        until(lambda: host.free(ALVEO) == 0)
    host.heals()


def test_a_place_whose_mdev_lingers_is_withheld_until_it_is_gone(host):
    instance = host.boot(T4)
    mdev = host.tree.attach(host.servers[instance][1])
    host.delete(instance)
    until(lambda: host.free(T4) == T4.places - 1)
    with host.agent.down():
        pass
    assert host.device(T4)["places"]["withheld"] == 1
    host.tree.remove_mdev(mdev)
    host.heals()


def test_a_database_restart_is_a_503_and_loses_nothing(cloud, host):
    _, gone = host.boot(T4), host.boot(ALVEO)
    arqs, instance = cloud.api.nova.create(host.profiles[T4]), str(uuid4())
    assert host.allocate(T4, instance)
    with cloud.database.down():
        for reply in (
            cloud.api.admin("GET", "/healthcheck"),
            cloud.api.admin("GET", "/v2/devices"),
            cloud.api.nova("DELETE", f"{ARQS}?instance={gone}"),
            host.bind(T4, instance, arqs=arqs),
        ):
            assert reply.status == 503
            assert reply.fault == "the database that [database] connection names is not answering"
        host.rules.write_text(host.rules.read_text().replace("  - {driver: fake}\n", ""))
        until(
            lambda: (
                "the conductor failed: the database that [database] connection names is not answering" in host.agent.log
            )
        )
    assert cloud.api.admin("GET", "/healthcheck").status == 200
    assert host.bind(T4, instance, arqs=arqs).status == 202
    host.delete(gone)
    host.heals(shut=[FAKE])
    assert not any("Traceback" in service.log for service in (cloud.api, cloud.conductor, host.agent))


def test_a_restart_between_two_requests_fails_neither(cloud, host):
    def statuses():
        with ThreadPoolExecutor(8) as pool:  # so that the API holds several connections
            return set(pool.map(lambda _: cloud.api.admin("GET", "/v2/devices").status, range(40)))

    assert statuses() == {200}
    with cloud.database.down():
        pass
    host.boot(T4)
    assert statuses() == {200}
    host.heals()


def test_a_database_that_goes_silent_does_not_hold_a_thread_for_ever(cloud, monkeypatch):
    monkeypatch.setattr(engine, "SILENCE_SECONDS", 1)
    engine.register_opts(conf := config.new())
    db = engine.Database(config.load(conf, [], [str(cloud.conductor.conf_file)]))
    db.run(schema.revision)
    with ThreadPoolExecutor(1) as pool, cloud.database.frozen(), pytest.raises(Unavailable):
        pool.submit(db.run, schema.revision).result(30)
    db.run(schema.revision)
    db.close()


def test_services_may_start_before_the_database_the_broker_and_placement(cloud):
    servers, host = (cloud.database, cloud.broker, cloud.placement_server), Compute(cloud)
    for process in (cloud.api, cloud.conductor, *servers):
        process.kill()
    start_all(cloud.api, cloud.conductor, host.agent)
    assert cloud.api.admin("GET", "/healthcheck").status == 503
    start_all(*servers)
    host.up()
    host.delete(host.boot(ALVEO))
    host.heals()
    assert not any("ERROR accelsvc" in service.log for service in (cloud.api, cloud.conductor, host.agent))
