"""The rule key `vfs` on a machine of its own, which is restarted."""

import subprocess
import sys

from tests.kernel.guest import AS_SERVICE_USER, BIN, CHECKOUT, STATE, Guest, add_service_user, require_machine
from tests.support.waiting import until

PF = "0000:01:00.0"
COUNT = f"cat /sys/bus/pci/devices/{PF}/sriov_numvfs"
RULES = 'devices: [{{driver: pci, match: {{parent: "01:00.0"}}, vfs: {}}}]'
# The emulated drive's VFs have no queues until an admin command gives them some, so nvme must not probe them.
NO_PROBING = f"echo 0 >/sys/bus/pci/devices/{PF}/sriov_drivers_autoprobe"
WITH_CONDUCTOR = f"cd {CHECKOUT}; {AS_SERVICE_USER} {BIN}/python -m tests.kernel.answered_agent {STATE} {PF}"
WITHOUT_BROKER = f"""
[DEFAULT]
# Nothing listens on this port of the machine.
transport_url = rabbit://nobody:nothing@127.0.0.1:5672/
[agent]
state_dir = {STATE}
device_config = /etc/devices.yaml
"""


def test_vfs_come_back_without_a_conductor_and_change_only_once_their_guest_has_gone(tmp_path):
    require_machine()
    # The machine compiles very slowly.
    modules = "accelsvc.cmd.agent, accelsvc.drivers.sriov.privileged, accelsvc.drivers.pci, tests.kernel.answered_agent"
    subprocess.run([sys.executable, "-c", f"import {modules}"], check=True, cwd=CHECKOUT)
    guest = Guest(GUEST_STATE=str(tmp_path))
    try:
        add_service_user(guest)
        guest.write("/etc/devices.yaml", RULES.format(3))
        guest.run(f"{NO_PROBING}; {WITH_CONDUCTOR} 3 hold </dev/null >/run/log 2>&1 || (tail -40 /run/log; false)")
        guest.write("/etc/devices.yaml", RULES.format(2))
        assert guest.run(f"{COUNT}; sync") == "3"
    finally:
        guest.power_off()

    guest = Guest(GUEST_STATE=str(tmp_path))
    try:
        assert guest.run(f"{NO_PROBING}; {COUNT}") == "0"
        guest.write("/etc/agent.conf", WITHOUT_BROKER)
        agent = f"{AS_SERVICE_USER} {BIN}/accelsvc-agent --config-file /etc/agent.conf"
        pid = guest.run(f"{agent} >/run/log 2>&1 & echo $!")
        until(lambda: guest.run(f"sleep 2; {COUNT}") == "3", 300)
        guest.run(f"kill {pid}")
        until(lambda: not guest.exists(f"/proc/{pid}"))

        guest.run(f"{WITH_CONDUCTOR} 2 </dev/null >>/run/log 2>&1")
        assert guest.run(COUNT) == "2"
    finally:
        print(guest.run("tail -n 40 /run/log"))
        guest.power_off()
