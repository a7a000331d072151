"""Keystone, with the cloud's accounts and catalog."""

import os

from tests.cloud import venv, wsgi
from tests.cloud.site import PASSWORD, CloudError
from tests.support.client import Client

REGION = "RegionOne"
# Service: its type in the catalog, and the path of its endpoint.
CATALOG = {
    "placement": ("placement", ""),
    "nova": ("compute", "/v2.1"),
    "glance": ("image", ""),
    "neutron": ("network", ""),
    "accelerator": ("accelerator", "/v2"),
}
# User: its project, and its roles there.
USERS = {
    "admin": ("admin", ()),  # keystone-manage grants its roles
    "demo": ("demo", ("member",)),
    "other": ("other", ("member",)),
    "serviceonly": ("service", ("service",)),
    **dict.fromkeys(CATALOG, ("service", ("admin", "service"))),
}


def start(cloud):
    site = cloud.site
    config = site.configure(
        "keystone.conf",
        {
            "database": {"connection": cloud.storage.new_database("keystone")},
            "identity": {"password_hash_rounds": 4},
            "token": {"expiration": 86400},
            "fernet_tokens": {"key_repository": site.state / "fernet"},
            "fernet_receipts": {"key_repository": site.state / "fernet"},
            "credential": {"key_repository": site.state / "credential"},
        },
    )
    manage = (venv.BIN / "keystone-manage", "--config-file", config)
    owner = ("--keystone-user", os.getuid(), "--keystone-group", os.getgid())
    urls = [f"--bootstrap-{kind}-url={auth_url(site)}" for kind in ("admin", "internal", "public")]
    for command in (
        ("db_sync",),
        ("fernet_setup", *owner),
        ("credential_setup", *owner),
        ("bootstrap", f"--bootstrap-password={PASSWORD}", f"--bootstrap-region-id={REGION}", *urls),
    ):
        cloud.processes.run(*manage, *command)
    wsgi.serve(
        cloud,
        "keystone",
        "keystone.wsgi.api",
        argv=("--config-file", config),
        OS_KEYSTONE_CONFIG_DIR=site.etc,
    )
    wsgi.wait(cloud, "keystone")
    _populate(site, cloud.client("keystone"))


def _populate(site, api):
    def create(kind, **fields):
        return api.post(f"/{kind}s", {kind: fields})[kind]["id"]

    roles = {role["name"]: role["id"] for role in api.get("/roles")["roles"]}
    projects = {name: create("project", name=name, domain_id="default") for name in ("service", "demo", "other")}
    for name, (project, granted) in USERS.items():
        if granted:
            user = create("user", name=name, password=PASSWORD, domain_id="default")
            for role in granted:
                api.put(f"/projects/{projects[project]}/users/{user}/roles/{roles[role]}")
    for name, (kind, _) in CATALOG.items():
        service = create("service", name=name, type=kind)
        for interface in ("public", "internal"):
            create(
                "endpoint",
                service_id=service,
                interface=interface,
                url=endpoint(site, name),
                region_id=REGION,
            )


def auth_url(site):
    return site.url("keystone") + "/v3"


def endpoint(site, service):
    return auth_url(site) if service == "keystone" else site.url(service) + CATALOG[service][1]


def authenticate(site, user, system=False):
    """Keystone's reply to a login: the token is in the header X-Subject-Token."""
    domain = {"id": "default"}
    password = {"user": {"name": user, "domain": domain, "password": PASSWORD}}
    scope = {"system": {"all": True}} if system else {"project": {"name": USERS[user][0], "domain": domain}}
    auth = {"identity": {"methods": ["password"], "password": password}, "scope": scope}
    reply = Client(auth_url(site)).request("POST", "/auth/tokens", {"auth": auth})
    if reply.status != 201:
        raise CloudError(f"{user} cannot log in: {reply.body}")
    return reply


def login(site, user):
    """The keystoneauth options with which a service logs in."""
    return {
        "auth_type": "password",
        "auth_url": auth_url(site),
        "username": user,
        "password": PASSWORD,
        "project_name": USERS[user][0],
        "user_domain_id": "default",
        "project_domain_id": "default",
        "region_name": REGION,
    }


def authtoken(site, user):
    """A service's [keystone_authtoken]."""
    return login(site, user) | {"www_authenticate_uri": site.url("keystone")}


def openrc(site, user):
    return {f"OS_{key.upper()}": value for key, value in login(site, user).items()}
