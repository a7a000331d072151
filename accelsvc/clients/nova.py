"""The Nova calls that we make."""

from collections.abc import Iterable
from typing import Any

from keystoneauth1 import exceptions, identity
from oslo_config import cfg

from accelsvc.clients.session import Refused, Service
from accelsvc.model.errors import Unavailable
from accelsvc.model.orphans import Server


class Nova:
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._service = Service(conf, "nova", "2.82")  # the first with accelerator events

    def tell_bound(self, instance_uuid: str, arq_uuids: Iterable[str]) -> None:
        event = {"name": "accelerator-request-bound", "server_uuid": instance_uuid, "status": "completed"}
        self._service.request(
            "POST", "/os-server-external-events", {"events": [event | {"tag": uuid} for uuid in arq_uuids]}
        )

    def require_admin(self) -> None:
        """Without the admin role, Nova answers 404 for the servers of other projects."""
        auth, session = self._service.adapter.auth, self._service.adapter.session
        try:
            roles = auth.get_access(session).role_names if isinstance(auth, identity.BaseIdentityPlugin) else None
        except exceptions.ClientException as error:
            raise Unavailable(f"Keystone cannot be reached: {error}") from error
        if "admin" not in map(str.lower, roles or ()):
            raise Unavailable("the [nova] user lacks the admin role, so Nova hides servers from it")

    def servers_on(self, hypervisor: str) -> set[str]:
        """At most one page of them. Nova takes `node` as a regular expression."""
        found = self._service.request("GET", "/servers", all_tenants=1, node=f"^{hypervisor.replace('.', '[.]')}$")
        return {server["id"] for server in found["servers"]}

    def server(self, uuid: str) -> Server | None:
        """None if Nova itself says that there is no such server."""
        try:
            found: dict[str, Any] = self._service.request("GET", f"/servers/{uuid}")["server"]
        except Refused as error:
            # A proxy, or a wrong endpoint, also answers 404.
            if error.http_status == 404 and "itemNotFound" in error.body and uuid in error.body:
                return None
            raise
        hypervisor = "OS-EXT-SRV-ATTR:hypervisor_hostname"
        return Server(found["status"], found.get(hypervisor), hypervisor in found, found.get("OS-EXT-STS:task_state"))
