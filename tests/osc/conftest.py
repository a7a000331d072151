import pytest

from accelsvc import sample
from tests.host.trees import Host
from tests.osc import shell
from tests.osc.site import standalone

MORE_RULES = """
  - driver: pci
    match: {product_id: 5005}
    resource_class: CUSTOM_ONCE
    one_time_use: true
  - driver: mdev
    match: {parent: roomy}
    type: roomy-1
    resource_class: CUSTOM_ROOMY
  - exclude: true
    match: {address: "d8:00.*"}
    reason: kept for the host
"""


@pytest.fixture(scope="session")
def worker():
    with shell.openstack() as command:
        yield command


@pytest.fixture(scope="module")
def site(worker, tmp_path_factory):
    """The sample host and a little more. One for each file, as the files run in any order."""
    state = tmp_path_factory.mktemp("standalone")
    sample.unpack(state)
    tree = Host(state / "sys")
    tree.function("0000:5f:00.0", "10ee", "5005", "120000", driver="vfio-pci")
    tree.mdev_type(tree.virtual_parent("roomy"), "roomy-1", 600)
    tree.t4("0000:d8:00.0")
    tree.t4("0000:d8:00.1")
    with (state / "devices.yaml").open("a") as rules:
        rules.write(MORE_RULES)
    with standalone(state, "gpu-01.example.com") as running:
        yield running


@pytest.fixture
def openstack(worker, site):
    return worker.without_keystone(site.url)
