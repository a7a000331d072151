"""cyborg-tempest-plugin against the cloud, which must have Nova and a fake device."""

import json
from pathlib import Path

from tests.cloud import glance, keystone, neutron, nova, venv
from tests.cloud.processes import PROGRAMS
from tests.cloud.site import PASSWORD

EXCLUDE_LIST = Path(__file__).parents[2] / "devstack/tempest-exclude.txt"


def excluded():
    return [line for line in EXCLUDE_LIST.read_text().splitlines() if line and not line.startswith("#")]


def run(cloud):
    """Run all but the excluded tests. See programs/run_tempest.py for the result."""
    site = cloud.site
    config = site.configure(
        "tempest.conf",
        {
            "DEFAULT": {"log_file": site.log("tempest")},
            "auth": {
                "admin_username": "admin",
                "admin_password": PASSWORD,
                "admin_project_name": "admin",
                "admin_domain_name": "Default",
                "create_isolated_networks": False,
                "tempest_roles": "member",
            },
            "identity": {"uri_v3": keystone.auth_url(site), "v3_endpoint_type": "public"},
            "compute": {
                "image_ref": glance.IMAGE,
                "flavor_ref": nova.FLAVOR["id"],
                "fixed_network_name": neutron.NETWORK,
            },
            "validation": {"run_validation": False},
            "oslo_concurrency": {"lock_path": site.state / "locks"},
            "cyborg_policy": {"enforce_new_defaults": True},
            "service_available": {"neutron": True, "cinder": False, "swift": False, "cyborg": True},
        },
    )
    result = site.state / "tempest.json"
    command = (venv.BIN / "python", PROGRAMS / "run_tempest.py", result, *excluded())
    cloud.processes.run(*command, TEMPEST_CONFIG_DIR=site.etc, TEMPEST_CONFIG=config.name)
    return json.loads(result.read_text())
