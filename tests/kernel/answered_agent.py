"""Runs inside the machine: an agent on the real /sys, answered as by a conductor, until a card has so many VFs.

Usage: STATE_DIR CARD COUNT [hold]. With `hold`, a guest then takes the card's last VF.
"""

import sys
from pathlib import Path

from accelsvc.model.inventory import Health
from tests.host.agents import Rig
from tests.support.waiting import until

if __name__ == "__main__":
    state, card, count, *hold = sys.argv[1:]
    rig = Rig(Path(state))
    rig.set(sysfs_root="/sys", state_dir=state, device_config="/etc/devices.yaml")
    peer = rig.start()
    until(lambda: (it := peer.devices.get(card)) and it.health is Health.OK and len(it.places) == int(count), 300)
    if hold:
        peer.hold(card, peer.devices[card].places[-1].key)
        rig.settle()
    rig.stop()
