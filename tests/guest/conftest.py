"""One machine serves all tests, since Python is slow in it. It has stock Nova until a test asks for our driver, so
the files' names put those tests last."""

import pytest

from tests.cloud import storage
from tests.cloud.cloud import Cloud
from tests.guest.compute_host import ComputeHost
from tests.guest.guests import Guests, upload_image
from tests.kernel.guest import require_libvirt_bindings, require_machine
from tests.support.servers import missing


@pytest.fixture(scope="session")
def cloud():
    require_machine("socat", "as", "ld")
    require_libvirt_bindings()
    if reason := storage.missing():
        missing(reason)
    with Cloud().running(nova=True, computes=()) as started:
        started.accelsvc.serve(agents=[])
        upload_image(started)
        yield started


@pytest.fixture(scope="session")
def host(cloud):
    compute_host = ComputeHost(cloud)
    try:
        compute_host.install()
        yield compute_host
    finally:
        compute_host.power_off()


@pytest.fixture
def guests(cloud, host):
    """The project `demo`'s servers, which are deleted afterwards."""
    owned = Guests(cloud, host)
    yield owned
    print(host.log_tail("nova-compute"), host.log_tail("agent"), sep="\n\n")
    owned.delete_all()
