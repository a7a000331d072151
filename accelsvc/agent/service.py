"""The agent: scan, report, and do what the reply asks."""

import logging
import random
import socket
import threading
from collections.abc import Collection
from pathlib import Path

from oslo_config import cfg

import accelsvc
from accelsvc.agent import watching
from accelsvc.agent.cleaning import Cleaner
from accelsvc.agent.files import Marks, Rules
from accelsvc.agent.reporting import Reporter
from accelsvc.agent.scanning import Scan, Scanner
from accelsvc.common.service import Loop
from accelsvc.drivers.base import UNPREPARED, Host
from accelsvc.model.errors import Unavailable
from accelsvc.model.inventory import Device, Health, HostReport
from accelsvc.rpc import wire

LOG = logging.getLogger(__name__)
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 15.0
_MAX_PROBLEMS = 50


class Agent:
    def __init__(self, conf: cfg.ConfigOpts, conductor: wire.Conductor) -> None:
        self._conf = conf
        self._host = Host(conf.host, Path(conf.agent.sysfs_root), Path(conf.agent.state_dir))
        self._scanner = Scanner(self._host)
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._reporter = Reporter(conf.host, machine, conductor)
        self._cleaner = Cleaner(lambda job: self._scanner.driver(job.driver).clean(job), self.wake)
        self._rules, self._marks = Rules(), Marks()
        self._rules_watch = watching.FileWatch(lambda: conf.agent.device_config)
        self._marks_watch = watching.FileWatch(lambda: conf.agent.health_file)
        self._reading = threading.Lock()
        self._fqdn = ""
        self._unprepared: dict[str, str] = {}  # problems, by the device's address
        self._logged: set[str] = set()
        self._retry = _FIRST_RETRY
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="agent", daemon=True)
        self._files = Loop("files", self._follow_files, watching.FILE_POLL)

    def start(self) -> None:
        self.reload()
        if self._host.sysfs.is_live:
            watching.follow_kernel(self.wake, self._stopping)
        self._files.start()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()
        self._files.stop()
        if self._thread.is_alive():
            self._thread.join(2)  # it may be waiting for a broker that is down
        self._cleaner.assign(())

    def wake(self) -> None:
        """Scan and report now."""
        self._woken.set()

    def reload(self) -> None:
        with self._reading:
            self._rules = self._rules.reread(self._conf.agent.device_config)
            self._marks = self._marks.reread(self._conf.agent.health_file)
        self.wake()

    def _follow_files(self) -> None:
        with self._reading:
            if self._rules_watch.changed():
                self._rules = self._rules.reread(self._conf.agent.device_config)
                self.wake()
            if self._marks_watch.changed():
                self._marks = self._marks.reread(self._conf.agent.health_file)
                self.wake()

    def _run(self) -> None:
        # Here, since it may wait for DNS. Like libvirt, take no answer that every machine would share.
        fqdn = socket.getfqdn()
        self._fqdn = self._conf.host if fqdn.startswith("localhost") else fqdn
        while not self._stopping.is_set():
            self._woken.clear()
            settled = False
            try:
                settled = self._round()
            except Unavailable as error:
                LOG.warning("Cannot report: %s", error)
            except Exception:
                LOG.exception("Cannot report")
            # Jitter keeps a fleet that started together from reporting together.
            pause = self._conf.agent.report_interval * random.uniform(0.9, 1)
            if not settled:
                pause = min(pause, self._retry * random.uniform(0.5, 1))
            self._retry = _FIRST_RETRY if settled else min(2 * self._retry, _LONGEST_RETRY)
            if not self._stopping.is_set():
                self._woken.wait(pause)

    def _round(self) -> bool:
        """Returns whether nothing is left to try again."""
        cleaned, rules, marks = self._cleaner.cleaned(), self._rules, self._marks
        scan = self._scanner.scan(rules.rules, marks.reasons)
        waiting = [device for device in scan.devices if any(p.blocked == UNPREPARED for p in device.places)]
        self._unprepared = {d.address: self._unprepared[d.address] for d in waiting if d.address in self._unprepared}
        inventory = self._inventory(scan, rules, marks)
        self._log_news(inventory)
        # Only the reply to a whole inventory says which devices are held.
        reply = self._reporter.report(
            inventory, map(wire.TaskResult, cleaned), self._conf.agent.report_interval, whole=bool(waiting)
        )
        if reply.refusal or self._stopping.is_set():
            self._cleaner.assign(())
            if reply.refusal:
                LOG.error("The conductor refuses this agent: %s", reply.refusal)
            return False
        self._cleaner.assign(reply.cleanups, cleaned)
        self._prepare(waiting, {*reply.held, *(cleanup.address for cleanup in reply.cleanups)})
        return not waiting

    def _prepare(self, devices: list[Device], held: Collection[str]) -> None:
        for device in devices:
            if device.health in (Health.BLOCKED, Health.UNHEALTHY) and device.address not in held:
                continue
            try:
                if self._scanner.driver(device.driver).prepare(device, device.address in held):
                    self.wake()
                self._unprepared.pop(device.address, None)
            except Exception as error:
                self._unprepared[device.address] = f"cannot prepare {device.address}: {error}"

    def _inventory(self, scan: Scan, rules: Rules, marks: Marks) -> HostReport:
        found = [rules.problem, marks.problem, *scan.problems, *self._unprepared.values()]
        problems = [problem for problem in (*found, *self._cleaner.problems()) if problem]
        if len(problems) > _MAX_PROBLEMS:
            problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
        named = self._conf.agent.resource_provider_name
        return HostReport(
            devices=tuple(scan.devices),
            problems=tuple(problems),
            file_state=rules.state,
            file_digest=rules.digest,
            failed_drivers=tuple(scan.failed_drivers),
            failed_addresses=tuple(scan.failed_addresses),
            root_names=(named,) if named else tuple(dict.fromkeys((self._fqdn, self._conf.host))),
            unselected=tuple(scan.unselected),
            agent_version=accelsvc.__version__,
        )

    def _log_news(self, inventory: HostReport) -> None:
        lines = dict.fromkeys(inventory.problems, logging.ERROR)
        lines[f"Rules: {self._conf.agent.device_config} is {inventory.file_state}"] = logging.INFO
        for device in inventory.devices:
            offers = ", ".join(
                f"{offer.total} {offer.resource_class}" + (f" ({offer.blocked})" if offer.blocked else "")
                for offer in device.offers
            )
            lines[f"Device {device.address} is {device.health}: {device.reason or offers}"] = logging.INFO
        for line, level in lines.items():
            if line not in self._logged:
                LOG.log(level, "%s", line)
        self._logged = set(lines)
