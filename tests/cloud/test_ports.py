"""A device profile on a Neutron port."""

from tests.cloud import fleet, nova
from tests.cloud.accelerators import Agent
from tests.cloud.site import COMPUTES
from tests.host.trees import Host

NIC = "0000:18:00.0"
DEVICES = f'version: 1\ndevices:\n  - {{driver: pci, match: {{address: "{NIC}"}}}}\n'


def test_a_port_gets_a_network_device_whose_rule_has_no_physical_network(cloud, servers, tmp_path):
    tree = Host(tmp_path / "sys")
    tree.function(NIC, "15b3", "1017", "020000", driver="vfio-pci")
    cloud.accelsvc.serve([Agent(COMPUTES[0], DEVICES, tree.root)])
    neutron = cloud.client("neutron", "demo")
    port = {
        "network_id": neutron.get("/v2.0/networks?shared=true")["networks"][0]["id"],
        "device_profile": cloud.accelerator().new_profile({"resources:CUSTOM_PCI": "1"}),
        "binding:vnic_type": "accelerator-direct",
    }
    port_id = neutron.post("/v2.0/ports", {"port": port})["port"]["id"]
    server = servers.boot(nova.FLAVOR["id"], network={"port": port_id})
    (arq,) = cloud.accelerator().arqs_of(server)
    profile = cloud.client("neutron").get(f"/v2.0/ports/{port_id}")["port"]["binding:profile"]
    assert profile == {"pci_slot": fleet.address(arq), "physical_network": None, "arq_uuid": arq["uuid"]}
