"""The API under uWSGI with the shipped file, and how every service takes SIGTERM."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cloud import fleet, venv
from tests.cloud.waiting import until

UWSGI_INI = Path(__file__).parents[2] / "etc/uwsgi/accelsvc-uwsgi.ini"
API = "accelsvc-api-0"
pytestmark = pytest.mark.usefixtures("trees")


def start_uwsgi(cloud):
    """In place of accelsvc-api, so that Nova calls it."""
    ini = cloud.site.etc / UWSGI_INI.name
    ini.write_text(UWSGI_INI.read_text().replace(":6666", f":{cloud.site.port('accelerator')}"))
    command = (venv.uwsgi(), "--ini", ini, "--virtualenv", sys.prefix)
    cloud.processes.spawn(API, *command, OS_ACCELSVC_CONFIG_DIR=cloud.site.etc)


def test_under_uwsgi_a_server_boots_and_its_place_is_freed(cloud, servers):
    start_uwsgi(cloud)
    cloud.accelsvc.wait_for_api()

    server = servers.boot(servers.flavor(fleet.GROUPS["MDEV"]))
    assert len(servers.attached(server)) == 1
    servers.delete(server)
    fleet.wait_until_free(cloud)


@pytest.mark.parametrize("server", ["accelsvc-api", "uwsgi"])
def test_sigterm_lets_the_request_in_hand_finish(cloud, server):
    if server == "uwsgi":
        start_uwsgi(cloud)
    else:
        cloud.accelsvc.start_api()
    cloud.accelsvc.wait_for_api()
    storage, api = cloud.storage, cloud.accelerator()

    def sessions(state):
        query = f"SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND state LIKE '{state}'"
        return storage.sql(query, "accelsvc").split()

    with ThreadPoolExecutor() as pool, storage.connect("accelsvc") as locker:
        # A lock in the database keeps the request in hand until after the signal.
        locker.exec_driver_sql("LOCK TABLES device_profiles WRITE")
        created = pool.submit(api.new_profile, fleet.GROUPS["PCI"])
        until("the request to wait", lambda: sessions("Waiting for table%"))
        os.kill(cloud.processes.pid(API), signal.SIGTERM)
        time.sleep(2)  # enough for a process that does not wait to be gone
        locker.exec_driver_sql("UNLOCK TABLES")

        assert created.result() in storage.sql("SELECT name FROM device_profiles", "accelsvc")
    until("the API to end", lambda: not cloud.processes.pid(API), 60)


@pytest.mark.parametrize("name", ["accelsvc-conductor-0", "accelsvc-agent-compute-1"])
def test_sigterm_ends_the_other_services_without_an_error(cloud, name):
    log = cloud.site.log(name)
    start = len(log.read_text())

    cloud.processes.terminate(name)

    assert not re.search("Traceback|ERROR|CRITICAL", log.read_text()[start:])
