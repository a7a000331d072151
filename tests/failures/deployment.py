"""accelsvc's real commands, each with a file of its own, around one database and one broker."""

import signal

from tests.support import client
from tests.support.processes import BIN, Process, run, start_all
from tests.support.rig import base_conf, write_conf
from tests.support.servers import free_port, listens
from tests.support.waiting import until

BROKER_SECTIONS = ("oslo_messaging_rabbit", "oslo_concurrency")


def merged(sections, changes):
    return {name: sections.get(name, {}) | changes.get(name, {}) for name in sections | changes}


class Service(Process):
    def __init__(self, command, stem, sections, ready):
        self.sections, self.conf_file = sections, write_conf(stem.with_suffix(".conf"), sections)
        super().__init__(
            stem.with_suffix(".log"), [BIN / f"accelsvc-{command}", "--config-file", self.conf_file], ready
        )

    def reconfigure(self, **changes):
        """Change the file, and have a running service reread it."""
        before, self.sections = self.sections, merged(self.sections, changes)
        write_conf(self.conf_file, self.sections)
        if self.running and self.sections != before:
            seen = self.log.count("changed from")
            self.signal(signal.SIGHUP)
            until(lambda: self.log.count("changed from") > seen)


class Api(Service):
    def __init__(self, stem, sections):
        self.port = free_port()
        self.admin = client.Accelerator.of(f"http://127.0.0.1:{self.port}")
        self.nova = self.admin.via_nova()
        super().__init__("api", stem, merged(sections, {"api": {"port": self.port}}), lambda: listens(self.port))


class Deployment:
    """Its timers are the defaults unless a test shortens one, so what heals quickly has not waited for them."""

    def __init__(self, folder, database, broker, placement, keystone, nova, more_sections=None):
        self.folder, self.database, self.broker, self.placement_server = folder, database, broker, placement
        self.placement, self.nova = client.Placement.of(placement.url), nova
        self.sections = merged(
            base_conf(database.url, placement.url, keystone, nova),
            {
                "DEFAULT": {"transport_url": broker.url},
                "api": {"workers": 1},
                "conductor": {"verify_interval": 300, "orphan_grace": 600},
                "oslo_messaging_notifications": {"driver": "messagingv2"},
            },
        )
        self.sections = merged(self.sections, more_sections or {})
        self.services = []
        self.api, self.conductor = self.new_api(), self.new_conductor()

    def start(self):
        self.database.sql("CREATE DATABASE accelsvc")
        run(BIN / "accelsvc-manage", "--config-file", self.api.conf_file, "db", "sync")
        start_all(self.api, self.conductor)

    def new_api(self, **changes):
        return self._keep(Api(self._stem("api"), merged(self.sections, changes)))

    def new_conductor(self, **changes):
        sections = merged(self.sections, changes)
        conductor = Service("conductor", self._stem("conductor"), sections, lambda: "has started" in conductor.log)
        return self._keep(conductor)

    def new_agent(self, host, **options):
        sections = {"DEFAULT": {"host": host, "transport_url": self.sections["DEFAULT"]["transport_url"]}}
        sections |= {name: self.sections[name] for name in BROKER_SECTIONS if name in self.sections}
        agent = Service("agent", self._stem("agent"), sections | {"agent": options}, lambda: "Rules: " in agent.log)
        return self._keep(agent)

    def _stem(self, name):
        return self.folder / f"{name}-{len(self.services)}"

    def _keep(self, service):
        self.services.append(service)
        return service
