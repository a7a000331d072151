"""A device profile on a Neutron port."""

from tests.cloud import fleet, nova
from tests.cloud.accelerators import Agent
from tests.cloud.site import COMPUTES
from tests.host.trees import Host

NIC = "0000:18:00.0"
DEVICES = f'version: 1\ndevices:\n  - {{driver: pci, match: {{address: "{NIC}"}}}}\n'
# Neutron binds such a port only on a host that has this agent on record.
SRIOV_AGENT = f"""
INSERT INTO agents (id, agent_type, `binary`, topic, host, created_at, started_at, heartbeat_timestamp, configurations)
VALUES (UUID(), 'NIC Switch agent', 'none', 'N/A', '{COMPUTES[0]}', UTC_TIMESTAMP(), UTC_TIMESTAMP(), UTC_TIMESTAMP(),
    '{{"device_mappings": {{"physnet1": ["eth0"]}}}}')
"""


def test_a_port_gets_a_network_device_whose_rule_has_no_physical_network(cloud, servers, tmp_path):
    tree = Host(tmp_path / "sys")
    tree.function(NIC, "15b3", "1017", "020000", driver="vfio-pci")
    # Nova leaves a member's port ARQ behind, so only the reaper frees the place after the test.
    options = {"conductor": {"verify_interval": 2, "orphan_grace": 1}}
    cloud.accelsvc.serve([Agent(COMPUTES[0], DEVICES, tree.root)], options)
    cloud.storage.sql(SRIOV_AGENT, "neutron")
    flat = {
        "provider:network_type": "flat",
        "provider:physical_network": "physnet1",
        "project_id": cloud.project_id("demo"),
    }
    network = cloud.client("neutron").post("/v2.0/networks", {"network": flat})["network"]["id"]
    neutron = cloud.client("neutron", "demo")
    neutron.post("/v2.0/subnets", {"subnet": {"network_id": network, "ip_version": 4, "cidr": "198.19.0.0/24"}})
    port = {
        "network_id": network,
        "device_profile": cloud.accelerator().new_profile({"resources:CUSTOM_PCI": "1"}),
        "binding:vnic_type": "accelerator-direct",
    }
    port_id = neutron.post("/v2.0/ports", {"port": port})["port"]["id"]
    server = servers.boot(nova.FLAVOR["id"], network={"port": port_id})
    (arq,) = cloud.accelerator().arqs_of(server)
    profile = cloud.client("neutron").get(f"/v2.0/ports/{port_id}")["port"]["binding:profile"]
    assert profile == {"pci_slot": fleet.address(arq), "physical_network": None, "arq_uuid": arq["uuid"]}
