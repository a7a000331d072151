"""Neutron's API, with one shared network. No switch runs."""

from tests.cloud import keystone, venv, wsgi
from tests.cloud.site import COMPUTES

NETWORK = "net"


def start(cloud):
    site = cloud.site
    config = site.configure(
        "neutron.conf",
        {
            "DEFAULT": {
                "core_plugin": "ml2",
                "transport_url": cloud.storage.new_vhost("neutron"),
                "state_path": site.state,
                "api_paste_config": venv.ROOT / "etc/neutron/api-paste.ini",
                "dhcp_agent_notification": False,
                "agent_down_time": 2_000_000,
                "notify_nova_on_port_status_changes": False,
                "notify_nova_on_port_data_changes": False,
            },
            "database": {"connection": cloud.storage.new_database("neutron")},
            "keystone_authtoken": keystone.authtoken(site, "neutron"),
            "oslo_concurrency": {"lock_path": site.state / "locks"},
            "ml2": {
                "type_drivers": "local,flat",
                "project_network_types": "local",
                "mechanism_drivers": "openvswitch,sriovnicswitch",
                "extension_drivers": "port_security,port_device_profile",
            },
        },
    )
    cloud.processes.run(venv.BIN / "neutron-db-manage", "--config-file", config, "upgrade", "heads")
    for host in COMPUTES:  # a port binds only on a host that has an agent on record
        cloud.storage.sql(
            "INSERT INTO agents (id, agent_type, `binary`, topic, host, created_at, started_at,"
            " heartbeat_timestamp, configurations) VALUES (UUID(), 'Open vSwitch agent', 'none', 'N/A',"
            f" '{host}', UTC_TIMESTAMP(), UTC_TIMESTAMP(), UTC_TIMESTAMP(), '{{}}')",
            "neutron",
        )
    wsgi.serve(
        cloud,
        "neutron",
        "neutron.wsgi.api",
        first="neutron.db.migration.models.head",  # listing ports needs every model
        OS_NEUTRON_CONFIG_DIR=site.etc,
        OS_NEUTRON_CONFIG_FILES=config.name,
    )
    wsgi.wait(cloud, "neutron")


def populate(cloud):
    api = cloud.client("neutron")
    network = api.post("/v2.0/networks", {"network": {"name": NETWORK, "shared": True}})["network"]["id"]
    subnet = {"network_id": network, "ip_version": 4, "cidr": "198.18.0.0/16", "enable_dhcp": False}
    api.post("/v2.0/subnets", {"subnet": subnet})
