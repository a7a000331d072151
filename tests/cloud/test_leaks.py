"""The ARQs that real Nova leaves behind, and the ones that must not be mistaken for them."""

import pytest

from tests.cloud import fleet, keystone, placement
from tests.cloud.servers import Servers
from tests.cloud.site import COMPUTES
from tests.cloud.waiting import until

GRACE, INTERVAL = 4, 2
OPTIONS = {"conductor": {"orphan_grace": GRACE, "verify_interval": INTERVAL}}
CONDUCTOR = "accelsvc-conductor-0"
pytestmark = pytest.mark.usefixtures("trees")


@pytest.fixture
def server(servers):
    return servers.boot(servers.flavor(fleet.GROUPS["PCI"]))


def wait_until_reaped(cloud, server):
    api = cloud.accelerator()
    until("the leaked ARQ to go", lambda: not api.arqs_of(server), 60)
    # Otherwise Nova deleted it, and there was no leak to mend.
    until("the conductor to say so", lambda: f"server {server} is" in cloud.site.log(CONDUCTOR).read_text(), 30)


def leak(cloud):
    """A true leak. Once it is reaped, the reaper has had its chance at everything older."""
    return fleet.bind_without_a_server(cloud)["instance_uuid"]


@pytest.mark.parametrize("step", ["claim", "spawn"])
def test_a_rescheduled_server_has_only_the_second_hosts_device(cloud, servers, step):
    # After a failed claim Nova binds again without deleting the first host's ARQ.
    servers.fail_next(step)
    server = servers.boot(servers.flavor(fleet.GROUPS["PCI"]))

    (arq,) = servers.attached(server)
    usage = cloud.accelerator(version="2.4").get("/usage")["usage"]
    held = {row["hostname"]: row["released_at"] is None for row in usage if row["instance_uuid"] == server}
    assert held == {host: host == arq["hostname"] for host in COMPUTES}


def test_the_arq_of_a_failed_unshelve_is_released(cloud, servers, server):
    servers.act(server, "shelve", expect="SHELVED_OFFLOADED")
    servers.fail_next("spawn")
    servers.act(server, "unshelve", expect="SHELVED_OFFLOADED")

    wait_until_reaped(cloud, server)

    servers.act(server, "unshelve")
    assert len(servers.attached(server)) == 1


def test_the_arq_of_a_failed_evacuation_is_released(cloud, servers, server):
    servers.force_down(servers.host(server))
    servers.fail_next("spawn")
    Servers(cloud, "admin").act(server, "evacuate", {}, expect="ERROR")

    wait_until_reaped(cloud, server)


def test_the_arq_of_a_server_deleted_while_the_api_was_down_is_released(cloud, servers, server):
    cloud.processes.kill("accelsvc-api-0")
    try:
        servers.delete(server)
    finally:
        cloud.processes.start("accelsvc-api-0")
        cloud.accelsvc.wait_for_api()

    wait_until_reaped(cloud, server)


def test_a_wiped_placement_takes_nothing_from_a_running_server(cloud, servers, server):
    (arq,) = servers.attached(server)
    providers = cloud.client("placement")
    before = {provider["uuid"] for provider in placement.providers(providers)}

    placement.remove_children(providers)
    until("the providers to return", lambda: {p["uuid"] for p in placement.providers(providers)} == before, 60)
    wait_until_reaped(cloud, leak(cloud))

    assert cloud.accelerator().arqs_of(server) == [arq]
    # With the allocation gone, only this keeps a second server off the card.
    assert placement.reserved(providers, arq["device_rp_uuid"]) == {"CUSTOM_PCI": 1}


def test_without_the_admin_role_nothing_is_released_and_the_log_says_why(cloud, servers, server):
    (arq,) = servers.attached(server)
    api, log = cloud.accelerator(), cloud.site.log(CONDUCTOR)
    # To this user Nova says of every running server that there is none.
    assert cloud.client("nova", "serviceonly").request("GET", f"/servers/{server}").status == 404
    account = keystone.login(cloud.site, "serviceonly")
    cloud.accelsvc.start_conductor(options={"nova": account, "placement": account})
    try:
        start = len(log.read_text())
        cloud.client("placement").delete(f"/allocations/{server}")
        ghost = leak(cloud)
        rounds = 2 + 2 * GRACE // INTERVAL  # of the two ARQs, so that the grace is over for both
        until("the refusals", lambda: log.read_text()[start:].count("lacks the admin role") >= rounds, 60)

        assert api.arqs_of(server) == [arq]
        assert len(api.arqs_of(ghost)) == 1
        # For Placement the service role is enough.
        assert placement.reserved(cloud.client("placement"), arq["device_rp_uuid"]) == {"CUSTOM_PCI": 1}
    finally:
        cloud.accelsvc.start_conductor()

    wait_until_reaped(cloud, ghost)
    assert api.arqs_of(server) == [arq]
