"""A real agent and real binds on a card whose VFs have their vGPU types before their guests."""

import pytest

from accelsvc.agent.service import Agent
from accelsvc.drivers.nvidia import vfs
from tests.host import agents, trees
from tests.support.waiting import until

CARD = "0000:26:00.0"
TRAITS = {1428: "CUSTOM_NVIDIA_2335_H200X_1_18C", 1431: "CUSTOM_NVIDIA_2335_H200X_3_71C"}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    tree, set_type = trees.Host(tmp_path / "sys"), vfs.set_type
    tree.h200(CARD, {1428: 4, 1431: 1})
    monkeypatch.setattr(vfs, "set_type", lambda *call: set_type(*call) or tree.follow_vgpu_types(CARD))
    return tree


@pytest.mark.parametrize("order", [[1431, 1428, 1428, 1428, 1428], [1428, 1428, 1431, 1428, 1428]])
def test_a_guest_never_gets_a_vf_of_the_other_type(make_rig, tree, tmp_path, order):
    agent = agents.Rig(tmp_path)
    try:
        peer = agent.start("driver: nvidia, split: {H200X-1-18C: 4, H200X-3-71C: 1}, unmanaged: true")
        until(lambda: not any(place.blocked for place in peer.devices[CARD].places))
    finally:
        agent.stop()
    rig = make_rig()
    host = rig.host(peer.devices[CARD])
    index = {number: next(n for n in (0, 1) if trait in host.traits(n)) for number, trait in TRAITS.items()}
    given = {}
    for number in order:
        (arq,) = rig.nova.arqs_of(host.boot({"resources:VGPU": "1"}, index=index[number]))
        given["{domain}:{bus}:{device}.{function}".format(**arq["attach_handle_info"])] = number
    assert given == tree.vgpu_types(CARD)
    for n in (0, 1):
        assert host.try_boot({"resources:VGPU": "1"}, index=n, allocate=False)[1].status == 409


def test_types_are_set_and_offered_once_the_host_has_our_nova_driver(make_rig, tree, tmp_path):
    rig, files = make_rig(), agents.Rig(tmp_path)
    root = rig.placement.make_root("gpu-01")
    files.set(resource_provider_name="gpu-01", report_interval=0.2)
    files.write("driver: nvidia, split: {H200X-1-18C: 4, H200X-3-71C: 1}")

    def shown():
        rig.verify()
        return rig.admin.get("/v2/devices")["devices"]

    agent = Agent(files.conf, rig)
    agent.start()
    try:
        until(lambda: any("rebind" in (device["reason"] or "") for device in shown()))
        assert tree.vgpu_types(CARD) == {}
        rig.placement.ok("PUT", "/traits/CUSTOM_ACCELSVC_DRIVER")
        rig.placement.set_part(root, "traits", ["OWNER_NOVA", "CUSTOM_ACCELSVC_DRIVER"])
        until(lambda: shown()[0]["places"]["free"] == 5)
    finally:
        agent.stop()
    assert sorted(tree.vgpu_types(CARD).values()) == [1428, 1428, 1428, 1428, 1431]
