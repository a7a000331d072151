"""The cloud as one object. All of its state is on disk, so a new object reaches a running cloud.

with Cloud(Site("bench", 21100)).running(nova=False) as cloud:
    cloud.accelsvc.serve([Agent("compute-1", devices, sysfs)], {"api": {"workers": 4}}, apis=2)
    cloud.accelerator("demo", via_nova=True).get("/accelerator_requests")
    cloud.processes.kill("placement")
"""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.cloud import glance, keystone, neutron, placement, venv
from tests.cloud import nova as compute
from tests.cloud.accelerator_client import AcceleratorClient
from tests.cloud.accelerators import Accelsvc, Cyborg
from tests.cloud.processes import Processes
from tests.cloud.site import COMPUTES, Site
from tests.cloud.storage import Storage
from tests.support.client import Client

VERSIONS = {"placement": "placement 1.39", "nova": "compute 2.94"}


class Cloud:
    def __init__(self, site=None):
        self.site = site or Site()
        self.processes = Processes(self.site)
        self.storage = Storage(self.site)
        self.accelsvc, self.cyborg = Accelsvc(self), Cyborg(self)
        self._logins = {}

    def up(self, nova=False, computes=COMPUTES):
        """Start Keystone and Placement afresh, with Nova, Glance and Neutron or with the event sink."""
        venv.install()
        self.down()
        self.site.check_ports()
        shutil.rmtree(self.site.state, ignore_errors=True)
        self.site.etc.mkdir(parents=True)
        try:
            self.storage.prepare()
            if nova:
                self._together(keystone.start, compute.prepare, neutron.start, glance.start, placement.start)
                self._together(partial(compute.start, computes=computes), glance.populate, neutron.populate)
            else:
                self._together(keystone.start, placement.start)
                compute.start_event_sink(self)
        except BaseException:
            self.down()
            raise

    def down(self):
        """Leave nothing but the state folder, for its logs."""
        self.processes.forget()
        self.storage.remove()
        self._logins.clear()

    @contextlib.contextmanager
    def running(self, nova=False, computes=COMPUTES):
        self.up(nova, computes)
        try:
            yield self
        finally:
            self.down()

    def token(self, user="admin", system=False):
        """`keystone.USERS` lists the users."""
        return self._login(user, system).headers["X-Subject-Token"]

    def project_id(self, user):
        return self._login(user, False).body["token"]["project"]["id"]

    def client(self, service, user="admin"):
        headers = {"X-Auth-Token": self.token(user)}
        if service in VERSIONS:
            headers["OpenStack-API-Version"] = VERSIONS[service]
        return Client(keystone.endpoint(self.site, service), headers).kept_alive()

    def accelerator(self, user="admin", via_nova=False, version=None, url=None):
        """`via_nova` adds Nova's service token. `url`, from `site.url`, picks an API outside the catalog."""
        headers = {"X-Auth-Token": self.token(user)}
        if via_nova:
            headers["X-Service-Token"] = self.token("nova")
        if version:
            headers["OpenStack-API-Version"] = f"accelerator {version}"
        return AcceleratorClient((url or self.site.url("accelerator")) + "/v2", headers).kept_alive()

    def openstack(self, *command, user="admin"):
        """What the `openstack` command prints. It takes seconds to start."""
        return self.processes.run(venv.BIN / "openstack", *command, **keystone.openrc(self.site, user))

    def _login(self, user, system):
        if (user, system) not in self._logins:
            self._logins[user, system] = keystone.authenticate(self.site, user, system)
        return self._logins[user, system]

    def _together(self, *steps):
        with ThreadPoolExecutor(len(steps)) as pool:
            list(pool.map(lambda step: step(self), steps))
