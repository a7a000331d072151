"""nova-compute fails every claim on its host while a provider in its cache does not exist."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.cloud import nova, placement
from tests.cloud.accelerators import Agent
from tests.cloud.site import COMPUTES
from tests.cloud.waiting import until

FORGET_AFTER = 2 * nova.CACHE_SECONDS


def test_builds_go_on_while_unused_providers_are_removed(cloud, servers):
    cloud.accelsvc.serve([Agent(host) for host in COMPUTES], {"conductor": {"forget_after": FORGET_AFTER}})
    api, logs = cloud.client("placement"), [cloud.site.log(host) for host in COMPUTES]
    ours = {deployable["rp_uuid"] for deployable in cloud.accelerator().get("/deployables")["deployables"]}
    starts = [len(log.read_text()) for log in logs]

    def parents():
        return {p["parent_provider_uuid"] for p in placement.providers(api) if p["uuid"] in ours}

    def keep_building():
        while not removed.is_set():
            servers.boot(nova.FLAVOR["id"])
        servers.boot(nova.FLAVOR["id"])

    removed = threading.Event()
    with ThreadPoolExecutor() as pool:
        building = pool.submit(keep_building)
        try:
            for host in COMPUTES:
                cloud.accelsvc.device_config(host).write_text("version: 1\ndevices: []\n")
            until("the providers to leave their trees", lambda: parents() == {None}, 60)
            until("the providers to be deleted", lambda: not parents(), 60)
        finally:
            removed.set()
    building.result()

    # A build that fails on one host may still succeed on the other.
    for log, start in zip(logs, starts, strict=True):
        assert "Failed to retrieve" not in log.read_text()[start:]
