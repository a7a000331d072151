"""The rule key `vfs`, with a real agent and real binds."""

import time

from accelsvc.agent.service import Agent
from accelsvc.drivers.sriov import counts
from tests.host import agents, trees
from tests.support.rig import Host
from tests.support.waiting import until

CARD = "0000:3b:00.0"
GROUP = {"resources:CUSTOM_PCI": "1"}


def test_a_card_goes_from_whole_to_vfs_and_back_only_between_its_guests(make_rig, tmp_path, monkeypatch):
    rig, files, tree = make_rig(), agents.Rig(tmp_path), trees.Host(tmp_path / "sys")
    tree.function(CARD, "8086", "1572", "020000", "i40e", sriov_totalvfs=4, sriov_numvfs=0, sriov_vf_device="154c")

    def write(sysfs, card, count):
        tree.enable_vfs(CARD, count, "154c") if count else tree.disable_vfs(CARD)

    def shown():
        rig.verify()
        (device,) = rig.admin.get("/v2/devices")["devices"]
        return device

    def ask_for(vfs):
        files.write(f"driver: pci, match: {{product_id: 1572}}, vfs: {vfs}")
        agent.reload()

    monkeypatch.setattr(counts, "write", write)
    host = Host(rig, "host-with-vfs")  # a name of its own, as tests share one Placement
    host.root = rig.placement.make_root(host.name)
    files.conf.set_override("host", host.name)
    files.set(resource_provider_name=host.name, report_interval=0.2)
    agent = Agent(files.conf, rig)
    agent.start()
    try:
        ask_for(0)
        for old, new in ((0, 4), (4, 0)):
            until(lambda old=old: shown()["places"]["free"] == (old or 1), 40)
            server = host.boot(GROUP)
            ask_for(new)
            until(lambda: shown()["health"] != "ok", 40)
            time.sleep(1)  # several reports
            assert len(tree.vfs(CARD)) == old
            assert rig.nova.arqs_of(server)[0]["state"] == "Bound"
            host.delete(server)
            until(lambda new=new: len(tree.vfs(CARD)) == new, 40)
    finally:
        agent.stop()
