"""Hardware, devices.yaml or an agent's identity goes wrong."""

import signal
from uuid import uuid4

import pytest

from accelsvc.agent.reporting import Reporter
from accelsvc.common import config
from accelsvc.model.inventory import HostReport
from accelsvc.rpc.transport import Bus
from tests.failures.compute import ALVEO, CARDS, RULES, T4, Compute
from tests.support.waiting import until


def test_a_device_that_vanishes_while_bound_keeps_its_guest_and_its_identity(cloud):
    host = Compute(cloud, report_interval=0.5).up()
    host.boot(T4)
    gone, before = host.boot(ALVEO), [host.device(card)["uuid"] for card in CARDS]
    for card in (T4, ALVEO):
        host.tree.unplug(card.address)
    until(lambda: host.device(T4)["health"] == host.device(ALVEO)["health"] == "missing")
    host.heals(shut=[T4, ALVEO])
    assert host.bind(T4, str(uuid4())).status == 409
    host.delete(gone)

    host.tree.t4(T4.address)
    host.plug_alveo()
    host.heals()
    assert [host.device(card)["uuid"] for card in CARDS] == before


@pytest.mark.parametrize("text", ["", "version: 1\ndevices: [{driver: nvidia", RULES.replace("match", "mach")])
def test_an_agent_restarted_with_a_bad_file_deselects_nothing(host, text):
    host.boot(T4)
    old = host.boot(ALVEO)
    with host.agent.down():
        host.rules.write_text(text)
    until(lambda: "devices.yaml" in str(host.view()["problems"]))
    host.delete(old)
    host.heals()
    host.boot(ALVEO)
    host.rules.write_text(RULES)
    until(lambda: host.view()["problems"] == [])


def test_an_agent_restarted_with_no_rules_offers_nothing_and_keeps_its_guests(host):
    host.boot(T4)
    with host.agent.down():
        host.rules.write_text("version: 1\ndevices: []\n")
    host.heals(shut=CARDS)
    host.rules.write_text(RULES)
    host.heals()


def test_a_second_agent_of_that_name_on_the_same_machine_does_not_start(cloud, host):
    twin = cloud.new_agent(host.name, **host.agent_options).launch()
    assert twin.wait() == 2
    assert twin.log.endswith(f"accelsvc-agent: another agent for the host {host.name} already runs on this machine\n")
    host.heals()


def test_another_machine_of_that_name_is_refused_while_the_first_reports(cloud, host):
    host.boot(T4)
    bus = Bus(config.load(config.new(), [], [str(host.agent.conf_file)]))
    reply = Reporter(host.name, "another boot id", bus).report(HostReport(root_names=(host.name,)), whole=True)
    assert "another machine" in reply.refusal
    assert "a second machine" in str(host.view()["problems"])
    host.delete(host.boot(ALVEO))
    host.heals()


def test_a_second_agent_that_claims_the_root_is_blocked_until_the_first_is_deleted(cloud, host):
    instance, admin = host.boot(T4), cloud.api.admin
    name = f"{host.name}-twin"
    cloud.new_agent(name, **host.agent_options | {"state_dir": cloud.folder / name}).start()
    until(lambda: f"already belongs to the agent {host.name}" in str(admin.get(f"/v2/hosts/{name}")["problems"]))
    assert {device["health"] for device in admin.get(f"/v2/devices?host={name}")["devices"]} == {"blocked"}
    deployables = admin.get(f"/v2/deployables?name={host.name}_accel_{T4.address}")["deployables"]
    (other,) = {deployable["rp_uuid"] for deployable in deployables} - {host.providers[T4]}
    assert cloud.api.nova.bind(cloud.api.nova.create(host.profiles[T4]), other, str(uuid4()), host.name).status == 400
    host.heals()

    host.delete(instance)
    host.heals()
    host.agent.kill()
    admin.ok("DELETE", f"/v2/hosts/{host.name}")
    until(lambda: cloud.placement.free(other) == {"VGPU": T4.places})


def test_sighup_gives_an_agent_its_new_file_and_a_bad_conf_changes_nothing(host):
    empty = host.rules.with_name("empty.yaml")
    empty.write_text("version: 1\ndevices: []\n")
    host.agent.reconfigure(agent={"device_config": empty})
    host.heals(shut=CARDS)
    host.agent.conf_file.write_text("[agent]\nreport_interval = soon\n")
    host.agent.signal(signal.SIGHUP)
    until(lambda: "Keeping the old options" in host.agent.log)
    host.agent.reconfigure(agent={"device_config": host.rules})
    host.heals()
