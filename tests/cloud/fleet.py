"""The hardware that the tests give to both computes, and the profile groups that ask for it."""

import uuid

from tests.cloud import placement
from tests.cloud.accelerators import Agent
from tests.cloud.site import COMPUTES
from tests.cloud.waiting import until
from tests.host.trees import Host

T4, CARD = "0000:3b:00.0", "0000:5e:00.0"
DEVICES = f"""
version: 1
devices:
  - {{driver: nvidia, match: {{address: "{T4}"}}, type: T4-8Q}}
  - {{driver: pci, match: {{address: "{CARD}"}}}}
  - {{driver: fake}}
"""
# By handle type: the group, the address in the handle, and the number of places on one host.
GROUPS = {
    "PCI": {"resources:CUSTOM_PCI": "1", "trait:CUSTOM_PCI_10EE_5004": "required"},
    "MDEV": {"resources:VGPU": "1", "trait:CUSTOM_NVIDIA_1EB8_T4_8Q": "required"},
}
ADDRESSES = {"PCI": CARD, "MDEV": T4}
PLACES = {"PCI": 1, "MDEV": 2}


def serve(cloud, folder, options=()):
    """Start accelsvc afresh. Returns each host's sysfs tree."""
    trees = {host: Host(folder / host) for host in COMPUTES}
    for tree in trees.values():
        tree.t4(T4)
        tree.function(CARD, "10ee", "5004", "120000", driver="vfio-pci")
    cloud.accelsvc.serve([Agent(host, DEVICES, tree.root) for host, tree in trees.items()], options)
    return trees


def address(arq):
    return "{domain}:{bus}:{device}.{function}".format(**arq["attach_handle_info"])


def bind_without_a_server(cloud, url=None):
    """Bind a fake device for `demo` as Nova would, to a server that never was. Returns the ARQ."""
    admin, nova = cloud.accelerator(url=url), cloud.accelerator("demo", via_nova=True, url=url)
    server = str(uuid.uuid4())
    deployables = admin.get("/deployables")["deployables"]
    fake = next(d for d in deployables if d["num_accelerators"] == 16 and d["name"].startswith(COMPUTES[0]))
    arqs = nova.new_arqs(admin.new_profile({"resources:FPGA": "1"}))
    assert nova.bind(arqs, fake["rp_uuid"], server, COMPUTES[0]).status == 202
    (arq,) = nova.arqs_of(server)
    return arq


def wait_until_free(cloud):
    """Until no place is held or withheld, by accelsvc or in Placement."""
    api, providers = cloud.accelerator(version="2.4"), cloud.client("placement")

    def free():
        places = [device["places"] for device in api.get("/devices")["devices"]]
        reserved = (placement.reserved(providers, d["rp_uuid"]) for d in api.get("/deployables")["deployables"])
        return all(p["free"] == p["total"] for p in places) and not any(any(r.values()) for r in reserved)

    until("every place to be free", free, 60)
