"""A running agent, with the other end of the wire in the test's hands."""

from datetime import datetime

from accelsvc.agent.service import Agent
from accelsvc.common import config
from accelsvc.model.arq import AttachHandle
from accelsvc.model.binding import Binding, BindingState
from accelsvc.model.errors import Unavailable
from accelsvc.model.inventory import Cleanup, Device
from accelsvc.model.ledger import Ledger, LedgerBinding, LedgerDevice
from accelsvc.rpc import wire
from tests.host.scans import text
from tests.support.waiting import until


class Peer:
    """Answers reports as the wire format says a conductor does."""

    def __init__(self):
        self.reports, self.inventory, self.generation = [], None, 0
        self.pending, self.held = {}, ()
        self.refusal, self.down = None, False
        self.has_nova_driver = False
        self.held_places = ()

    def hold(self, address, *places):
        """Guests hold just these places, which are of the device at `address`."""
        self.held, self.held_places = (address,) if places else (), places

    def report(self, report):
        self.reports.append(report)
        if self.down:
            raise Unavailable("down")
        if self.refusal:
            return wire.Reply(refusal=self.refusal)
        has_news = report.inventory is not None or report.succeeded
        unknown = report.inventory is None and (not self.inventory or wire.digest(self.inventory) != report.digest)
        if unknown or (has_news and report.report_generation != self.generation):
            return wire.Reply(self.generation, resend=True)
        if has_news:
            self.generation += 1
            self.inventory = report.inventory or self.inventory
            for uuid in report.succeeded:
                self.pending.pop(uuid, None)
        return wire.Reply(
            self.generation,
            cleanups=tuple(self.pending.values()),
            held=self.held if report.inventory else (),
            held_places=self.held_places if report.inventory else (),
            nova_attaches_unmanaged=self.has_nova_driver,
            ledger=self._ledger(),
        )

    def _ledger(self):
        def entry(place):
            binding = Binding(
                place, BindingState.BOUND, "arq", "server", None, "gpu-01", 1, "", "", place, 0, "", "PCI"
            )
            return LedgerBinding(binding, AttachHandle(place, "PCI", {}), "pci", datetime(2026, 1, 1), "profile", 0)

        entries = tuple(map(entry, self.held_places))
        devices = (LedgerDevice(at, Device("pci", at), None, False, (), (), entries) for at in self.held)
        return Ledger(self.generation, " ".join(self.held_places), devices=tuple(devices))

    @property
    def devices(self):
        return {device.address: device for device in self.inventory.devices} if self.inventory else {}

    @property
    def problems(self):
        return " | ".join(self.inventory.problems) if self.inventory else ""


class Rig:
    def __init__(self, directory):
        self.peer, self.agent = Peer(), None
        self.rules_file, self.health_file = directory / "devices.yaml", directory / "health"
        self.conf = config.load(config.new(), [], [])
        self.conf.set_override("host", "gpu-01")
        self.set(
            sysfs_root=directory / "sys",
            device_config=self.rules_file,
            health_file=self.health_file,
            state_dir=directory / "state",
        )

    def set(self, **options):
        for name, value in options.items():
            self.conf.set_override(name, str(value), "agent")

    def write(self, *rules):
        self.rules_file.write_text(text(*rules))

    def start(self, *rules):
        if rules:
            self.write(*rules)
        self.stop()
        self.agent = Agent(self.conf, self.peer)
        seen = len(self.peer.reports)
        self.agent.start()
        until(lambda: len(self.peer.reports) > seen)
        self.settle()
        return self.peer

    def settle(self):
        """Return once a scan that began after this call has been reported."""
        for _ in range(3):
            seen = len(self.peer.reports)
            self.agent.wake()
            until(lambda seen=seen: len(self.peer.reports) > seen)

    def release(self, uuid, driver, address, place=None, handle_type="MDEV", type_id="", **fields):
        self.peer.pending[uuid] = Cleanup(uuid, driver, address, place or address, handle_type, type_id, **fields)
        self.agent.wake()

    def stop(self):
        if self.agent:
            self.agent.stop()
