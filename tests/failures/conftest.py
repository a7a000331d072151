"""The tests share one deployment. Each has hosts of its own, and leaves everything running again."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.support import standins
from tests.support.processes import start_all

pytest.register_assert_rewrite("tests.failures.compute", "tests.failures.load")

from tests.failures import daemons  # noqa: E402
from tests.failures.compute import Compute  # noqa: E402
from tests.failures.deployment import Deployment  # noqa: E402


@pytest.fixture(scope="session")
def blank(tmp_path_factory):
    return daemons.blank_data_directory(tmp_path_factory.mktemp("mariadb") / "blank")


@pytest.fixture(scope="session")
def deploy(tmp_path_factory):
    """Makes a deployment on a database. All have the same Placement, Keystone and Nova, and by default one broker."""
    folder = tmp_path_factory.mktemp("servers")
    broker, placement = daemons.RabbitMQ(folder / "rabbitmq"), daemons.Placement(folder)
    keystone, nova = standins.Keystone(), standins.Nova()

    @contextmanager
    def deployed(database, broker=broker, sections=None):
        made = Deployment(tmp_path_factory.mktemp("accelsvc"), database, broker, placement, keystone, nova, sections)
        try:
            made.start()
            yield made
        finally:
            for service in made.services:
                service.kill()

    with ExitStack() as stack:
        for stop in (keystone.stop, nova.stop, broker.port_mapper.kill, broker.kill, placement.kill):
            stack.callback(stop)
        broker.port_mapper.start()
        start_all(broker, placement)
        yield deployed


@pytest.fixture(scope="session")
def shared(tmp_path_factory, blank, deploy):
    database = daemons.MariaDB(tmp_path_factory.mktemp("mariadb") / "data", blank)
    try:
        with deploy(database.start()) as made:
            yield made
    finally:
        database.kill()


@pytest.fixture
def cloud(shared):
    start_all(shared.database, shared.broker, shared.placement_server, shared.api, shared.conductor)
    shared.conductor.reconfigure(**shared.sections)
    first, logs = len(shared.services), {service: service.log for service in (shared.api, shared.conductor)}
    yield shared
    for service in shared.services[first:]:
        service.kill()
    for service in (*logs, *shared.services[first:]):
        if service.child:
            print(f"--- {service.conf_file.stem}\n{service.log.removeprefix(logs.get(service, ''))[-6000:]}")


@pytest.fixture
def host(cloud):
    return Compute(cloud).up()


@pytest.fixture
def watched_host(cloud):
    """One that is compared with Placement every second, not every five minutes."""
    cloud.conductor.reconfigure(conductor={"verify_interval": 1})
    return Compute(cloud).up()
