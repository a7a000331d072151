"""Placement, and what tests do to its providers in Nova's stead."""

from tests.cloud import keystone, venv, wsgi


def start(cloud):
    site = cloud.site
    config = site.configure(
        "placement.conf",
        {
            "placement_database": {"connection": cloud.storage.new_database("placement")},
            "keystone_authtoken": keystone.authtoken(site, "placement"),
        },
    )
    cloud.processes.run(venv.BIN / "placement-manage", "--config-file", config, "db", "sync")
    wsgi.serve(cloud, "placement", "placement.wsgi.api", OS_PLACEMENT_CONFIG_DIR=site.etc)
    wsgi.wait(cloud, "placement")


def add_root(api, name):
    """Make the root provider that nova-compute would make, and return its UUID."""
    root = api.post("/resource_providers", {"name": name})["uuid"]
    traits = {"resource_provider_generation": 0, "traits": ["COMPUTE_ACCELERATORS", "OWNER_NOVA"]}
    api.put(f"/resource_providers/{root}/traits", traits)
    return root


def providers(api):
    return api.get("/resource_providers")["resource_providers"]


def reserved(api, provider):
    """Resource class: how much of it the provider holds back."""
    inventories = api.get(f"/resource_providers/{provider}/inventories")["inventories"]
    return {name: inventory["reserved"] for name, inventory in inventories.items()}


def remove_children(api):
    """Delete every provider but the roots, and all allocations of the consumers that use one."""
    for provider in providers(api):
        if provider["parent_provider_uuid"]:
            path = f"/resource_providers/{provider['uuid']}"
            for consumer in api.get(f"{path}/allocations")["allocations"]:
                api.delete(f"/allocations/{consumer}")
            api.delete(path)
