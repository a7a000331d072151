"""The accelerator API as Nova and an admin call it. It suits both accelsvc and Cyborg."""

import uuid

from tests.support.client import Client, operations


class AcceleratorClient(Client):
    def new_profile(self, *groups):
        name = f"profile-{uuid.uuid4().hex[:12]}"
        self.post("/device_profiles", [{"name": name, "groups": list(groups)}])
        return name

    def new_arqs(self, profile):
        return [arq["uuid"] for arq in self.post("/accelerator_requests", {"device_profile_name": profile})["arqs"]]

    def bind(self, arqs, provider, instance, hostname):
        """The reply, whatever its status."""
        return self.request(
            "PATCH", "/accelerator_requests", dict.fromkeys(arqs, operations(hostname, provider, instance))
        )

    def arqs_of(self, instance):
        return self.get(f"/accelerator_requests?instance={instance}")["arqs"]

    def release(self, instance):
        self.delete(f"/accelerator_requests?instance={instance}")
