"""The accelerator API as Nova and an admin call it. It suits both accelsvc and Cyborg."""

import uuid

from tests.cloud.client import Client


class AcceleratorClient(Client):
    def new_profile(self, *groups):
        name = f"profile-{uuid.uuid4().hex[:12]}"
        self.post("/device_profiles", [{"name": name, "groups": list(groups)}])
        return name

    def new_arqs(self, profile):
        return [arq["uuid"] for arq in self.post("/accelerator_requests", {"device_profile_name": profile})["arqs"]]

    def bind(self, arqs, provider, instance, hostname):
        """The reply, whatever its status."""
        fields = {"hostname": hostname, "device_rp_uuid": provider, "instance_uuid": instance}
        operations = [{"op": "add", "path": f"/{key}", "value": value} for key, value in fields.items()]
        return self.request("PATCH", "/accelerator_requests", dict.fromkeys(arqs, operations))

    def arqs_of(self, instance):
        return self.get(f"/accelerator_requests?instance={instance}")["arqs"]

    def release(self, instance):
        self.delete(f"/accelerator_requests?instance={instance}")
