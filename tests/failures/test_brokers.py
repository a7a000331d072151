"""RabbitMQ 4, and the settings with which services meet on a broker."""

import configparser
import json
import re
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import oslo_messaging as messaging
import pytest
from oslo_config import cfg

from tests.failures import daemons
from tests.failures.compute import ALVEO, Compute
from tests.failures.deployment import merged
from tests.support.processes import Process, start_all
from tests.support.rig import write_conf
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
RABBIT = "oslo_messaging_rabbit"


def documented_settings():
    """Those of the control nodes' file in the manual, which the computes' file must repeat."""
    found = []
    for block in re.findall(r"code-block:: ini\n((?:\n|    .*\n)+)", (ROOT / "doc/install.rst").read_text()):
        (parser := configparser.RawConfigParser(default_section="")).read_string(textwrap.dedent(block))
        if parser.has_option("DEFAULT", "transport_url"):
            found.append(dict(parser[RABBIT]))
    control, compute = found
    assert compute == control
    return {RABBIT: control}


@pytest.fixture(scope="module")
def rabbitmq4(tmp_path_factory):
    broker = daemons.RabbitMQ4(tmp_path_factory.mktemp("rabbitmq4") / "node")
    with broker.port_mapper:
        yield broker
        broker.kill()


@pytest.fixture
def broker(rabbitmq4):
    """Running, and without queues."""
    rabbitmq4.start()
    yield rabbitmq4
    rabbitmq4.erase()


@pytest.fixture
def deploy_on(deploy, blank, broker, tmp_path):
    @contextmanager
    def deployed(sections):
        with daemons.MariaDB(tmp_path / "mariadb", blank) as database, deploy(database, broker, sections) as cloud:
            yield cloud

    return deployed


def check_that_all_are_heard(host):
    """A place is cleaned in time only if the API's wake-up reaches the agent, and its report a conductor."""
    host.delete(host.boot(ALVEO))
    host.heals()


def test_the_documented_settings_work_and_outlast_a_restart_of_the_broker(deploy_on, broker):
    with deploy_on(documented_settings()) as cloud:
        host = Compute(cloud, report_interval=3600).up()
        check_that_all_are_heard(host)
        assert [service.conf_file.stem for service in cloud.services if "ERROR" in service.log] == []
        with broker.down():
            pass
        check_that_all_are_heard(host)


def test_kollas_settings_work(deploy_on, tmp_path, request):
    name = f"accelsvc-test-{uuid4().hex}"
    request.addfinalizer(lambda: [counter.unlink() for counter in Path("/dev/shm").glob(f"{name}_*")])
    queues = {"use_queue_manager": True, "hostname": name, "rabbit_stream_fanout": True, "rabbit_qos_prefetch_count": 1}
    kolla = merged(documented_settings(), {RABBIT: queues, "oslo_concurrency": {"lock_path": tmp_path / "locks"}})
    with deploy_on(kolla) as cloud:
        check_that_all_are_heard(Compute(cloud, report_interval=3600).up())


def test_services_whose_queues_are_refused_exit_with_the_cause(cloud, broker):
    sections = {"DEFAULT": {"transport_url": broker.url}}
    conductor, agent = cloud.new_conductor(**sections), Compute(cloud).agent
    agent.reconfigure(**sections)
    start_all(conductor, agent)
    for service in (conductor, agent):
        assert service.wait(180) == 2
        assert "transient_nonexcl_queues" in service.log
        assert re.search(r"^accelsvc-\w+: .*none of them arrives", service.log, re.MULTILINE)


def test_services_whose_login_is_refused_exit_with_the_cause(cloud):
    sections = {"DEFAULT": {"transport_url": cloud.broker.url.replace(":guest@", ":secret@")}}
    conductor, agent = cloud.new_conductor(**sections), Compute(cloud).agent
    agent.reconfigure(**sections)
    start_all(conductor, agent)
    for service in (conductor, agent):
        assert service.wait(180) == 2
        assert re.search(r"^accelsvc-\w+: cannot listen .*ACCESS_REFUSED", service.log, re.MULTILINE)
        assert "secret" not in service.log


def test_a_conductor_that_the_broker_stops_serving_exits(cloud, broker, tmp_path):
    """As when RabbitMQ is replaced by a 4.3 under services that still have transient queues."""
    sections = merged(cloud.sections, {"DEFAULT": {"transport_url": broker.url}})
    impatient = "from accelsvc.rpc import transport; transport.CONDUCTOR_PING_INTERVAL = 2"
    argv = [sys.executable, "-c", f"{impatient}; from accelsvc.cmd import conductor; conductor.main()"]
    argv += ["--config-file", write_conf(tmp_path / "accelsvc.conf", sections)]
    with broker.down():
        broker.permit_transient_queues(True)
    with Process(tmp_path / "conductor.log", argv) as conductor:
        conductor.until(lambda: "Listening on the message broker" in conductor.log)
        with broker.down():
            broker.erase()
        assert conductor.wait(180) == 2
        assert "none of them arrives" in conductor.log


def test_an_upgrade_with_unchanged_files_keeps_the_queues_and_the_agents_of_1_0(cloud):
    """The old agent is played with its recorded report, and with oslo.messaging's defaults, as its manual had them."""
    recorded = json.loads((ROOT / "tests/control/recorded/report-1.0.0.json").read_text())["report"]
    name, woken = f"host-{uuid4().hex[:8]}", threading.Event()

    class OldAgent:
        def wake(self, context):
            woken.set()

    def call():
        try:
            return client.call({}, "report", report=recorded | {"host": name})
        except messaging.MessagingTimeout:
            return None

    transport = messaging.get_rpc_transport(cfg.ConfigOpts(), cloud.broker.url)
    target = messaging.Target("accelsvc", "accelsvc-agent", server=name, version="1.0")
    client = messaging.get_rpc_client(transport, target(topic="accelsvc-conductor", server=None), timeout=5)
    with cloud.conductor.down():
        (server := messaging.get_rpc_server(transport, target, [OldAgent()])).start()
    try:
        assert until(call)["refusal"] is None
        cloud.api.admin.post(f"/v2/hosts/{name}/rescan")
        assert woken.wait(60)
    finally:
        server.stop()
        server.wait()
        transport.cleanup()
