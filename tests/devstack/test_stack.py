"""Every phase for real, on a test cloud: install, register, start from the written units, bind, unstack."""

import hashlib
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
import yaml

from tests.cloud import fleet, keystone, storage, venv
from tests.cloud.cloud import Cloud
from tests.cloud.site import COMPUTES, PASSWORD
from tests.cloud.waiting import until
from tests.devstack.sandbox import PROJECT, write_script
from tests.devstack.systemctl import APACHE, SITE

MEMCACHED_PORT = SITE.port("accelerator", 1)


@pytest.fixture
def cloud(sandbox):
    if reason := storage.missing():
        pytest.skip(reason)
    if not (APACHE.exists() and shutil.which("memcached")):
        pytest.skip("needs Debian's apache2-bin and memcached")
    with Cloud(SITE).running() as cloud:
        identity = cloud.client("keystone")
        (ours,) = identity.get("/services?type=accelerator")["services"]
        identity.delete(f"/services/{ours['id']}")
        cloud.processes.spawn("memcached", "memcached", "-l", "127.0.0.1", "-p", MEMCACHED_PORT, "-u", "nobody")
        yield cloud


def provide_python(sandbox, cloud):
    """Devstack's shared environment, with uv as its pip. UPPER_CONSTRAINTS may name OpenStack's file."""
    shared = sandbox.dest / "data/venv"
    constraints = sandbox.dest / "requirements/upper-constraints.txt"
    given = os.environ.get("UPPER_CONSTRAINTS")
    constraints.write_text(Path(given).read_text() if given else "")
    cloud.processes.run(sys.executable, "-m", "venv", "--without-pip", shared)
    pip = write_script(shared / "bin/pip", f"VIRTUAL_ENV={shared} exec {venv.BIN / 'uv'} pip")
    # Devstack installs these for every service.
    cloud.processes.run(pip, "install", "--constraint", constraints, "PyMySQL", "python-memcached")
    return shared / "bin"


def provide_commands(sandbox):
    (sandbox.root / "bin").mkdir()
    for program in (venv.BIN / "openstack", venv.uwsgi()):
        (sandbox.root / "bin" / program.name).symlink_to(program)
    login = {"username": "admin", "password": PASSWORD, "user_domain_id": "default", "system_scope": "all"}
    clouds = {"clouds": {"devstack-system-admin": {"auth": login | {"auth_url": keystone.auth_url(SITE)}}}}
    (sandbox.root / "clouds.yaml").write_text(yaml.safe_dump(clouds))
    systemctl = f"cd {PROJECT} && exec {sys.executable} -m tests.devstack.systemctl"
    sandbox.env |= {
        "OS_CLIENT_CONFIG_FILE": str(sandbox.root / "clouds.yaml"),
        "SANDBOX_KEYSTONE": keystone.auth_url(SITE),
        "SANDBOX_SYSTEMCTL": str(write_script(sandbox.root / "systemctl", systemctl)),
    }


def cached_token(token):
    with socket.create_connection(("127.0.0.1", MEMCACHED_PORT)) as connection, connection.makefile() as reply:
        connection.sendall(f"get tokens/{hashlib.sha256(token.encode()).hexdigest()}\r\n".encode())
        assert reply.readline().startswith("VALUE")
        return json.loads(reply.readline())


def test_the_services_run_from_what_the_plugin_wrote(sandbox, cloud):
    provide_commands(sandbox)
    broker = f"[DEFAULT]\ntransport_url = {cloud.storage.new_vhost('accelsvc')}\n"
    sandbox.configure(
        more=f"[[post-config|$ACCELSVC_CONF]]\n{broker}[[post-config|$ACCELSVC_AGENT_CONF]]\n{broker}"
        f"[agent]\nresource_provider_name = {COMPUTES[0]}\n",
        OFFLINE=False,
        ACCELSVC_BIN_DIR=provide_python(sandbox, cloud),
        ACCELSVC_DATABASE=f"{SITE.prefix}accelsvc",
        ACCELSVC_SERVICE_HOST=f"127.0.0.1:{SITE.port('accelerator')}",
        DATABASE_USER=f"{SITE.prefix}user",
        DATABASE_PASSWORD=PASSWORD,
        MYSQL_GATHER_PERFORMANCE=False,
        MEMCACHE_SERVERS=f"127.0.0.1:{MEMCACHED_PORT}",
        SERVICE_PASSWORD=PASSWORD,
    )
    sandbox.run("pre-install", "install", "post-config", "extra", "test-config")

    # The driver is where devstack's Nova would look for it.
    cloud.processes.run(sandbox.dest / "data/venv/bin/python", "-I", "-c", "import accelsvc_nova")

    # The client that the plugin installed has the stock command, and finds the API through the catalog.
    command = (sandbox.dest / "data/venv/bin/openstack", "accelerator", "device", "list")
    until("the fake device", lambda: "FPGA" in cloud.processes.run(*command, **keystone.openrc(SITE, "admin")))
    url = f"{SITE.url('accelerator')}/accelerator"
    (deployable,) = cloud.accelerator(url=url).get("/deployables")["deployables"]
    assert deployable["links"][0]["href"] == f"{url}/v2/deployables/{deployable['uuid']}"
    placement = cloud.client("placement")
    until(
        "Placement",
        lambda: placement.request("GET", "/resource_providers?resources=FPGA:1").body["resource_providers"],
    )

    arq = fleet.bind_without_a_server(cloud, url)
    assert arq["state"] == "Bound"
    until("the event", lambda: arq["uuid"] in SITE.log("nova").read_text())

    # Nova shares this memcached, and needs the catalog in whatever token it finds there.
    assert cached_token(cloud.token("demo"))["token"]["catalog"]

    units = [f"devstack@accelsvc-{role}.service" for role in ("agent", "api", "conductor")]
    assert [name for name in cloud.processes.names("devstack@") if cloud.processes.pid(name)] == units
    sandbox.run("unstack")
    assert not any(map(cloud.processes.pid, units))
