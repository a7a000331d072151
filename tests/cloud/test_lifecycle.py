"""Servers through real Nova. The options are the defaults, so no periodic check comes to the rescue."""

import json

import pytest

from tests.cloud import fleet, glance, placement
from tests.cloud.servers import Servers
from tests.cloud.site import COMPUTES
from tests.cloud.waiting import until

pytestmark = pytest.mark.usefixtures("trees")
each_kind = pytest.mark.parametrize("kind", fleet.GROUPS)


@each_kind
def test_a_server_keeps_its_device_through_reboot_and_rebuild(servers, kind):
    server = servers.boot(servers.flavor(fleet.GROUPS[kind]))
    (arq,) = servers.attached(server)
    assert arq["attach_handle_type"] == kind
    assert fleet.address(arq) == fleet.ADDRESSES[kind]
    assert arq["attach_handle_info"].get("asked_type") == {"PCI": None, "MDEV": "nvidia-233"}[kind]

    servers.act(server, "reboot", {"type": "HARD"})
    servers.act(server, "rebuild", {"imageRef": glance.IMAGE})

    starts = [(start["action"], start["arqs"]) for start in servers.guest_starts(server)]
    assert starts == [("spawn", [arq]), ("reboot", [arq]), ("spawn", [arq])]
    assert servers.attached(server) == [arq]


@each_kind
def test_shelving_frees_the_device_and_unshelving_binds_another(cloud, servers, kind):
    server = servers.boot(servers.flavor(fleet.GROUPS[kind]))
    (before,) = servers.attached(server)

    servers.act(server, "shelve", expect="SHELVED_OFFLOADED")
    assert cloud.accelerator().arqs_of(server) == []
    fleet.wait_until_free(cloud)

    servers.act(server, "unshelve")
    (after,) = servers.attached(server)
    assert after["attach_handle_type"] == kind
    assert after["uuid"] != before["uuid"]


@each_kind
def test_the_owner_keeps_and_pays_for_a_server_that_an_admin_evacuated(cloud, servers, kind):
    server = servers.boot(servers.flavor(fleet.GROUPS[kind]))
    source = servers.host(server)

    servers.force_down(source)
    Servers(cloud, "admin").act(server, "evacuate", {})
    (arq,) = servers.attached(server)
    assert arq["hostname"] != source

    servers.act(server, "reboot", {"type": "HARD"})
    assert servers.guest_starts(server)[-1]["action"] == "reboot"
    assert [given["uuid"] for given in servers.guest_starts(server)[-1]["arqs"]] == [arq["uuid"]]

    servers.delete(server)
    api = cloud.accelerator(version="2.4")
    assert api.arqs_of(server) == []
    records = [record for record in api.get("/usage")["usage"] if record["instance_uuid"] == server]
    assert sorted((record["hostname"], record["project_id"]) for record in records) == [
        (host, cloud.project_id("demo")) for host in COMPUTES
    ]
    assert all(record["released_at"] for record in records)


def test_each_group_of_a_profile_is_bound_to_its_own_provider(servers):
    server = servers.boot(servers.flavor(fleet.GROUPS["MDEV"] | {"resources:VGPU": "2"}, fleet.GROUPS["PCI"]))

    arqs, allocations = servers.attached(server), servers.allocations(server)
    assert [
        (arq["device_profile_group_id"], arq["attach_handle_type"], allocations[arq["device_rp_uuid"]]) for arq in arqs
    ] == [(0, "MDEV", {"VGPU": 2}), (0, "MDEV", {"VGPU": 2}), (1, "PCI", {"CUSTOM_PCI": 1})]
    assert arqs[0]["attach_handle_uuid"] != arqs[1]["attach_handle_uuid"]


@each_kind
def test_on_full_cards_a_server_boots_right_after_another_is_deleted(servers, kind):
    flavor = servers.flavor(fleet.GROUPS[kind])
    first, *_ = [servers.boot(flavor) for _ in range(fleet.PLACES[kind] * len(COMPUTES))]
    servers.boot_finds_no_host(flavor)
    (freed,) = servers.attached(first)

    servers.delete(first)
    (taken,) = servers.attached(servers.boot(flavor))

    assert taken["device_rp_uuid"] == freed["device_rp_uuid"]


def test_a_place_is_withheld_until_the_guests_mdev_is_gone(cloud, servers, trees):
    server = servers.boot(servers.flavor(fleet.GROUPS["MDEV"]))
    (arq,) = servers.attached(server)
    tree, providers = trees[arq["hostname"]], cloud.client("placement")
    mdev = tree.attach(arq)

    servers.delete(server)
    until(
        "the place to be reserved",
        lambda: placement.reserved(providers, arq["device_rp_uuid"]) == {"VGPU": 1},
    )

    tree.remove_mdev(mdev)
    fleet.wait_until_free(cloud)


def test_the_bind_event_reaches_the_servers_compute(cloud, servers):
    # At boot the event can come before the server has a host, and then Nova drops it. This server has one.
    server = servers.boot(servers.flavor({"resources:FPGA": "1"}))
    (old,) = servers.attached(server)
    nova = cloud.accelerator("demo", via_nova=True)

    (arq,) = nova.new_arqs(old["device_profile_name"])
    assert nova.bind([arq], old["device_rp_uuid"], server, old["hostname"]).status == 202

    log = cloud.site.log(old["hostname"])
    until("Nova to log the event", lambda: f"event accelerator-request-bound-{arq}" in log.read_text(), 60)


def test_the_stock_openstack_command_makes_a_profile_and_shows_its_arq(cloud, servers):
    def openstack(command, *words, user="admin"):
        return json.loads(cloud.openstack(*command.split(), *words, "--format=json", user=user))

    openstack("accelerator device profile create by-command", json.dumps([fleet.GROUPS["PCI"]]))
    flavor = servers.flavor_for("by-command")
    server = servers.boot(flavor)

    (listed,) = openstack("accelerator arq list", user="demo")
    assert listed["state"] == "Bound"
    assert listed["instance_uuid"] == server
