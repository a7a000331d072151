"""Two Galera nodes that both take writes, with an API and a conductor on each."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

import pytest

from accelsvc.common import config
from accelsvc.db import engine
from tests.failures import daemons
from tests.failures.compute import FAKE, Compute
from tests.failures.load import Load, race_for_sixteen_places
from tests.support.client import ARQS
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, blank, deploy, shared, request):
    shared.conductor.kill()  # it would take the reports of this cluster's agents
    folder, nodes = tmp_path_factory.mktemp("galera"), []
    for name in ("first", "second"):
        nodes.append(node := daemons.GaleraNode(folder / name, blank, *nodes))
        request.addfinalizer(node.kill)
        node.start()
    with deploy(nodes[0]) as cloud:
        on_second = {"database": {"connection": nodes[1].url}}
        api = cloud.new_api(**on_second).launch()
        cloud.new_conductor(**on_second).start()
        yield cloud, nodes, [cloud.api, api.start()]


def test_64_binds_for_16_places(cluster):
    cloud, nodes, apis = cluster
    race_for_sixteen_places(Compute(cloud).up(), apis)
    conflicts = ("wsrep_local_cert_failures", "wsrep_local_bf_aborts")
    assert sum(int(node.status(name)) for node in nodes for name in conflicts), "the nodes never raced"


def test_reads_are_causal_and_mysql_wsrep_sync_wait_adds_to_that(cluster):
    engine.register_opts(conf := config.new())
    config.load(conf, [], [str(cluster[0].conductor.conf_file)])
    for option, expected in ((None, 7), (0, 7), (8, 15)):
        conf.set_override("mysql_wsrep_sync_wait", option, "database")
        with closing(engine.Database(conf)) as db:
            for use in (db.run, db.transact):
                assert use(lambda conn: conn.exec_driver_sql("SELECT @@wsrep_sync_wait").scalar()) == expected


def test_boots_and_deletes_on_both_nodes_and_then_one_loses_its_quorum(cluster):
    cloud, (first, second), apis = cluster
    host = Compute(cloud).up()
    with Load(host, apis, seed=4).running() as load:
        load.wait_for_boots(24)
    host.heals()

    arqs = apis[1].nova.create(host.profiles[FAKE])
    answers = []

    def write_until_refused():
        while answers[-1:] in ([], [201]):
            answers.append(apis[1].nova("POST", ARQS, {"device_profile_name": host.profiles[FAKE]}).status)

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write_until_refused) for _ in range(4)]
        until(lambda: answers)
        first.expel(second)
    assert not any(writer.exception() for writer in writers)
    assert set(answers) == {201, 503}
    assert host.bind(FAKE, str(uuid4()), apis[1], arqs).status == 503
    assert [apis[1].admin("GET", path).status for path in (ARQS, "/healthcheck")] == [503, 503]
    for instance in list(host.servers):
        host.delete(instance)
    host.boot(FAKE)
    host.heals()
    for service in cloud.services:
        assert "Traceback" not in service.log, service.log[service.log.find("Traceback") - 300 :][:12000]
