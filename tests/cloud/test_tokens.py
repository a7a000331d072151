"""Who gets in, with real Keystone behind keystonemiddleware."""

import uuid

import pytest

from tests.cloud import fleet, keystone
from tests.support.client import Client

pytestmark = pytest.mark.usefixtures("trees")


@pytest.fixture
def bound(cloud):
    return fleet.bind_without_a_server(cloud)


def status(cloud, path, headers, method="GET"):
    return Client(cloud.site.url("accelerator"), headers).request(method, path).status


@pytest.mark.parametrize("path", ["/", "/v2", "/v2/", "/healthcheck"])
def test_discovery_and_health_need_no_token(cloud, path):
    assert status(cloud, path, {}) == 200


@pytest.mark.parametrize("path", ["/v2/devices", "/devices", "/v2/accelerator_requests"])
@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"X-Auth-Token": "junk"},
        {"X-Identity-Status": "Confirmed", "X-Roles": "admin", "X-Project-Id": "p"},
    ],
    ids=["none", "junk", "own identity headers"],
)
def test_everything_else_needs_a_valid_token(cloud, path, headers):
    assert status(cloud, path, headers) == 401


def test_a_revoked_token_is_refused(cloud):
    token = keystone.authenticate(cloud.site, "demo").headers["X-Subject-Token"]
    cloud.client("keystone").ok("DELETE", "/auth/tokens", headers={"X-Subject-Token": token})

    assert status(cloud, "/v2/device_profiles", {"X-Auth-Token": token}) == 401


def test_an_application_credentials_access_rules_hold(cloud):
    identity, user = (
        cloud.client("keystone", "demo"),
        keystone.authenticate(cloud.site, "demo").body["token"]["user"],
    )
    rules = [{"service": "accelerator", "method": "GET", "path": "/v2/device_profiles"}]
    wanted = {"application_credential": {"name": uuid.uuid4().hex, "access_rules": rules}}
    made = identity.post(f"/users/{user['id']}/application_credentials", wanted)["application_credential"]
    proof = {"application_credential": {"id": made["id"], "secret": made["secret"]}}
    login = {"auth": {"identity": {"methods": ["application_credential"], **proof}}}
    headers = {"X-Auth-Token": identity.request("POST", "/auth/tokens", login).headers["X-Subject-Token"]}

    assert status(cloud, "/v2/device_profiles", headers) == 200
    assert status(cloud, "/v2/accelerator_requests", headers) == 401


def test_hardware_is_shown_to_a_projects_admin_only(cloud):
    assert status(cloud, "/v2/devices", {"X-Auth-Token": cloud.token()}) == 200
    assert status(cloud, "/v2/devices", {"X-Auth-Token": cloud.token(system=True)}) == 403
    assert status(cloud, "/v2/devices", {"X-Auth-Token": cloud.token("demo")}) == 403


@pytest.mark.parametrize("user", ["demo", "admin"])
def test_only_a_real_service_token_releases_a_bound_arq(cloud, bound, user):
    def release(headers):
        path = f"/v2/accelerator_requests?instance={bound['instance_uuid']}"
        return status(cloud, path, {"X-Auth-Token": cloud.token(user)} | headers, "DELETE")

    assert release({}) == 403
    assert release({"X-Service-Roles": "service", "X-Service-Identity-Status": "Confirmed"}) == 403
    for token in ("junk", cloud.token("demo"), cloud.token("admin")):
        assert release({"X-Service-Token": token}) in (401, 403)
    assert cloud.accelerator().arqs_of(bound["instance_uuid"]) == [bound]

    assert release({"X-Service-Token": cloud.token("serviceonly")}) == 204
    assert cloud.accelerator().arqs_of(bound["instance_uuid"]) == []


def test_another_project_does_not_see_an_arq(cloud, bound):
    other = cloud.accelerator("other")

    assert other.get("/accelerator_requests") == {"arqs": []}
    assert other.arqs_of(bound["instance_uuid"]) == []
    assert other.request("GET", f"/accelerator_requests/{bound['uuid']}").status == 404
