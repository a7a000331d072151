"""Tests of the API, the conductor and the database. Each that takes `rig` runs on every backend."""

import pytest

from accelsvc.api.server import Server
from accelsvc.cmd import embedded_placement
from accelsvc.db import schema
from tests.support import servers, standins
from tests.support.rig import Rig, base_conf, write_conf


@pytest.fixture(scope="session")
def placement_calls():
    """The method, path and request id of each call that accelsvc has made to Placement."""
    return []


@pytest.fixture(scope="session")
def placement_database(tmp_path_factory):
    return tmp_path_factory.mktemp("placement") / "placement.sqlite"


@pytest.fixture(scope="session")
def placement_url(placement_database, placement_calls):
    real = embedded_placement.application(placement_database)

    def recording(environ, start_response):
        if environ.get("HTTP_USER_AGENT", "").startswith("accelsvc"):
            placement_calls.append(
                (environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_X_OPENSTACK_REQUEST_ID"))
            )
        return real(environ, start_response)

    server = Server(recording, "127.0.0.1", 0)
    server.start()
    yield f"http://127.0.0.1:{server.port}"
    server.stop()


@pytest.fixture(scope="session")
def keystone():
    yield (server := standins.Keystone())
    server.stop()


@pytest.fixture(scope="session")
def nova():
    yield (server := standins.Nova())
    server.stop()


@pytest.fixture(scope="session")
def database_urls(tmp_path_factory, request):
    """One database for each backend, made when it is first wanted."""
    urls = {}

    def url(backend):
        if backend not in urls:
            made = servers.database(backend, tmp_path_factory.mktemp("database"))
            urls[backend] = made.__enter__()
            request.addfinalizer(lambda: made.__exit__(None, None, None))
        return urls[backend]

    return url


@pytest.fixture
def make_rig(tmp_path, database_urls, placement_url, keystone, nova):
    rigs, ready = [], set()

    def make(backend="sqlite", empty=True, **sections):
        """The first rig of a test starts on empty tables; more of them share those."""
        conf = base_conf(database_urls(backend), placement_url, keystone, nova) | sections
        rigs.append(rig := Rig(write_conf(tmp_path / f"accelsvc-{len(rigs)}.conf", conf)))
        if empty and backend not in ready:
            if not rig.db.run(schema.revision):
                rig.db.transact(schema.upgrade)
            rig.empty()
            ready.add(backend)
        return rig

    yield make
    for rig in rigs:
        rig.db.close()


@pytest.fixture(params=servers.BACKENDS)
def rig(request, make_rig):
    return make_rig(request.param)
