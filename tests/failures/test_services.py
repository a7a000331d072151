"""Signals, workers, notifications and metrics of the real processes."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import oslo_messaging
import pytest
from oslo_config import cfg
from prometheus_client.parser import text_string_to_metric_families

from tests.failures.compute import ALVEO, FAKE, RULES, T4, Compute
from tests.support.client import Client
from tests.support.processes import start_all
from tests.support.servers import free_port, listens
from tests.support.waiting import until


def test_sigterm_lets_the_api_finish_a_bind(cloud, host):
    def writes():
        return cloud.database.sql("SELECT revision FROM accelsvc.devices WHERE uuid = %s", device)[0][0]

    api, old, new, device = cloud.new_api().start(), host.boot(ALVEO), str(uuid4()), host.device(ALVEO)["uuid"]
    with ThreadPoolExecutor(1) as pool, host.agent.frozen():
        host.delete(old)
        arqs, before = api.nova.create(host.profiles[ALVEO]), writes()
        binding = pool.submit(api.nova.bind, arqs, host.providers[ALVEO], new, host.name)
        until(lambda: writes() > before)  # it now waits for the cleaning
        api.signal(signal.SIGTERM)
        with pytest.raises(TimeoutError):
            binding.result(1)
        host.agent.signal(signal.SIGCONT)
        assert binding.result().status == 202
    assert api.wait() == 0
    host.note(ALVEO, new)
    host.heals()


def test_sigterm_lets_the_conductor_finish_a_report(cloud, host):
    waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'UPDATE hosts SET %report_generation%'"
    with cloud.database.connect() as conn:
        conn.exec_driver_sql("BEGIN")
        conn.exec_driver_sql("SELECT id FROM accelsvc.hosts WHERE name = %s FOR UPDATE", (host.name,))
        host.rules.write_text(RULES.replace("  - {driver: fake}\n", ""))
        until(lambda: cloud.database.sql(waiting))
        cloud.conductor.signal(signal.SIGTERM)
    assert cloud.conductor.wait() == 0
    assert host.device(FAKE)["health"] == "missing"
    cloud.conductor.start()
    host.heals(shut=[FAKE])


@pytest.mark.parametrize("how", ["frozen", "down"])
def test_sigterm_stops_each_service_while_its_messages_cannot_leave(cloud, host, how):
    services, instance = (cloud.api, cloud.conductor, host.agent), host.boot(ALVEO)
    with getattr(cloud.broker, how)():
        host.delete(instance)
        host.act(FAKE, "disable")
        host.agent.signal(signal.SIGHUP)  # it reports
        until(lambda: host.free(FAKE) == 0)
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda service: service.terminate(), services)) == [0, 0, 0]
    start_all(*services)
    host.heals(shut=[FAKE])


@pytest.mark.parametrize("slow", [["placement_server"], ["placement_server", "database", "broker"]], ids="-".join)
def test_sigterm_stops_the_conductor_in_seconds_however_slow_the_others_are(cloud, host, slow):
    leased = "SELECT 1 FROM accelsvc.hosts WHERE name = %s AND busy_until > UTC_TIMESTAMP(6)"
    with ExitStack() as stack:
        stack.enter_context(cloud.placement_server.frozen())
        host.act(FAKE, "disable")
        until(lambda: cloud.database.sql(leased, host.name))  # the conductor now waits for Placement
        for name in slow[1:]:
            stack.enter_context(getattr(cloud, name).frozen())
        cloud.conductor.signal(signal.SIGTERM)
        assert cloud.conductor.wait(10) == 0
    cloud.conductor.start()
    host.heals(shut=[FAKE])


def test_the_conductors_retries_are_in_the_metrics(cloud, host):
    def deadlocks():
        return float(re.search(r'db_retries_total\{cause="deadlock"\} (.*)', cloud.api.admin.get("/v2/metrics"))[1])

    before = deadlocks()
    cloud.database.sql("SET GLOBAL innodb_lock_wait_timeout = 1")  # a lock that is waited for in vain counts as one
    try:
        cloud.conductor.kill()
        cloud.conductor.start()
        with cloud.database.connect() as conn:
            conn.exec_driver_sql("BEGIN")
            conn.exec_driver_sql("SELECT id FROM accelsvc.hosts WHERE name = %s FOR UPDATE", (host.name,))
            host.rules.write_text(RULES.replace("  - {driver: fake}\n", ""))
            until(lambda: deadlocks() > before)
    finally:
        cloud.database.sql("SET GLOBAL innodb_lock_wait_timeout = DEFAULT")
    host.heals(shut=[FAKE])
    cloud.conductor.kill()


def test_a_file_with_the_options_of_a_newer_release_stops_no_service(cloud):
    newer = {section: {"from_the_future": 1} for section in ("api", "conductor", "agent")}
    host = Compute(cloud)
    host.agent.reconfigure(**newer)
    start_all(api := cloud.new_api(**newer), conductor := cloud.new_conductor(**newer))
    host.up()
    for service in (api, conductor, host.agent):
        assert "[agent] from_the_future: ignored" in service.log


def test_workers_reread_options_are_replaced_and_end_with_their_parent(cloud):
    def bases():
        return {api.admin.get("/v2")["links"][0]["href"] for _ in range(30)}

    api = cloud.new_api(api={"workers": 2}).start()
    api.reconfigure(api={"public_endpoint": "https://cloud.example/accelerator"})
    until(lambda: bases() == {"https://cloud.example/accelerator/v2/"})
    killed = api.workers()
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    until(lambda: len(api.workers() - killed) == 2)
    assert until(bases) == {"https://cloud.example/accelerator/v2/"}

    api.signal(signal.SIGKILL)

    def port_is_free():
        try:
            return not listens(api.port)
        except ConnectionRefusedError:
            return True

    until(port_is_free)


def test_notifications_arrive_on_the_broker(cloud, host):
    heard = []

    class Endpoint:
        def info(self, context, publisher, event, payload, metadata):
            if host.name in (payload.get("host"), payload.get("hostname")):
                heard.append((event.removeprefix("accelerator."), payload.get("instance_uuid") or payload["address"]))

    transport = oslo_messaging.get_notification_transport(cfg.ConfigOpts(), cloud.broker.url)
    target = oslo_messaging.Target(topic="notifications", exchange="accelsvc")
    listener = oslo_messaging.get_notification_listener(transport, [target], [Endpoint()])
    listener.start()
    try:
        host.delete(instance := host.boot(T4))
        host.act(ALVEO, "disable")
        host.rules.write_text(RULES.replace("  - {driver: fake}\n", ""))
        expected = [
            *(("device.add", card.address) for card in (T4, ALVEO, FAKE)),
            *(("arq.bind", instance), ("arq.release", instance)),
            *(("device.disable", ALVEO.address), ("device.update", FAKE.address)),
        ]
        until(lambda: len(heard) >= len(expected))
        assert sorted(heard) == sorted(expected)
    finally:
        listener.stop()
        listener.wait()
        transport.cleanup()


def test_metrics_add_up_over_workers_and_are_the_same_on_the_conductors_port(cloud, host):
    def figures(text):
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        found = {
            (s.name, s.labels.get("cause"), s.labels.get("resource_class"), s.labels.get("state")): s for s in samples
        }
        return [
            found["accelsvc_bind_seconds_count", None, None, None].value,
            found["accelsvc_bind_failures_total", "no_place", None, None].value,
            found["accelsvc_places", None, "FPGA", "bound"].value,
        ]

    def scrape():
        return figures(api.admin("GET", "/v2/metrics").text)

    port = free_port()
    api, conductor = cloud.new_api(api={"workers": 3}), cloud.new_conductor(conductor={"metrics_port": port})
    assert cloud.api.terminate() == 0  # and so has stored what it counted in other tests
    start_all(api, conductor)
    before = scrape()
    assert [host.bind(FAKE, str(uuid4()), api).status for _ in range(21)] == [202] * 16 + [409] * 5
    expected = [before[0] + 21, before[1] + 5, before[2] + 16]
    until(lambda: scrape() == expected)
    assert [scrape() for _ in range(10)] == [expected] * 10
    assert figures(Client(f"http://127.0.0.1:{port}")("GET", "/metrics").text) == expected
