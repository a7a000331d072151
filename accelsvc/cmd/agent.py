"""accelsvc-agent"""

import hashlib
import logging
import os
import socket
import sys
import threading
import time

from oslo_config import cfg

from accelsvc.agent.service import Agent
from accelsvc.common import config, service
from accelsvc.model.errors import Conflict
from accelsvc.rpc.transport import Bus

LOG = logging.getLogger(__name__)


@service.command
def main() -> None:
    conf = config.load(config.new(), sys.argv[1:])
    signals = service.Signals(conf)
    config.start_logging(conf)
    if not os.path.isdir(conf.agent.sysfs_root):
        raise config.error(conf, "agent", "sysfs_root", f"{conf.agent.sysfs_root} is not a directory")
    bus = Bus(conf)
    config.check_values(conf)
    with _claim_host(conf):
        agent = Agent(conf, bus)
        agent.start()
        threading.Thread(target=_listen, args=(bus, agent), name="rpc", daemon=True).start()
        signals.wait(agent.reload)
        agent.stop()


def _claim_host(conf: cfg.ConfigOpts) -> socket.socket:
    """The conductor tells agents apart by their machine, so it would not notice a second one on this.

    The kernel frees an abstract socket when its process ends, however that happens.
    """
    lock = socket.socket(socket.AF_UNIX)
    name = hashlib.sha256(f"{conf.host.lower()} {conf.transport_url}".encode()).hexdigest()[:16]
    try:
        lock.bind(f"\0accelsvc-agent-{name}")
    except OSError:
        raise Conflict(f"another agent for the host {conf.host} already runs on this machine") from None
    return lock


def _listen(bus: Bus, agent: Agent) -> None:
    while True:
        try:
            bus.agent_server(agent.wake).start()
        except Exception as error:
            LOG.warning("Cannot listen for wake-ups: %s", error)
            time.sleep(5)
        else:
            agent.wake()  # one may have been lost while nobody listened
            return
