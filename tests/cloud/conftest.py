import os

import pytest

from tests.cloud import fleet, storage
from tests.cloud.cloud import Cloud
from tests.cloud.servers import Servers
from tests.cloud.site import COMPUTES


@pytest.fixture(scope="session")
def cloud():
    """With ACCELSVC_CLOUD_REUSE=1, the one that `python -m tests.cloud up --nova` started."""
    if reason := storage.missing():
        (pytest.fail if os.environ.get("ACCELSVC_TESTS_REQUIRE_ALL") == "1" else pytest.skip)(reason)
    if os.environ.get("ACCELSVC_CLOUD_REUSE") == "1":
        assert Cloud().processes.pid("nova-scheduler"), "there is no running cloud with Nova to reuse"
        yield Cloud()
    else:
        with Cloud().running(nova=True) as started:
            yield started


@pytest.fixture(scope="module")
def trees(cloud, request, tmp_path_factory):
    """A fresh accelsvc on the usual hardware, with the test module's OPTIONS. Gives each host's sysfs."""
    return fleet.serve(cloud, tmp_path_factory.mktemp("sys"), getattr(request.module, "OPTIONS", {}))


@pytest.fixture
def servers(cloud):
    """The project `demo`'s. Afterwards they are deleted, and that must free every place."""
    owned = Servers(cloud)
    yield owned
    owned.delete_all()
    for host in COMPUTES:
        owned.force_down(host, False)
    assert cloud.processes.pid("accelsvc-api-0")
    fleet.wait_until_free(cloud)
