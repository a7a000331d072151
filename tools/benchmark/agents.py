"""Simulated agents, a thread each, that speak the real protocol through the real broker.

They share this process's connections, so the broker does not hold a connection and queues for each.
"""

import copy
import random
import threading
import time

from accelsvc.agent.reporting import RETRY, Reporter
from accelsvc.model.errors import Unavailable
from tools.benchmark import seeding

INTERVAL = 60


def simulate(bus, inventories, spread, started):
    """Each sends its first report within `spread` seconds of the event `started`, which is set here."""
    gate = threading.Event()
    threading.stack_size(256 * 1024)
    for number, inventory in enumerate(inventories):
        # A copy of the bus, as each agent has a timeout of its own.
        reporter = Reporter(seeding.name(number), "boot", copy.copy(bus))
        chance = random.Random(-number - 1)
        threading.Thread(target=_live, args=(reporter, inventory, chance, gate, spread), daemon=True).start()
    started.set()
    gate.set()


def _live(reporter, inventory, chance, gate, spread):
    gate.wait()
    pause, failures = chance.uniform(0, spread), 0
    while True:
        time.sleep(pause)
        try:
            reporter.report(inventory)
            pause, failures = INTERVAL * chance.uniform(0.9, 1), 0
        except Unavailable:
            failures += 1
            pause = RETRY.after(failures)
