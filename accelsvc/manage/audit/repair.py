"""audit --fix: the conductor's own work, done now. It never writes an allocation."""

from collections.abc import Iterable

from oslo_config import cfg

from accelsvc.clients.nova import Nova
from accelsvc.clients.placement import Placement
from accelsvc.conductor.reaper import Reaper
from accelsvc.conductor.reconciler import Reconciler
from accelsvc.db import devices, hosts, worklist
from accelsvc.db.engine import Database
from accelsvc.manage.audit.findings import Finding
from accelsvc.rpc.notifier import Notifier


class _NoBroker(Notifier):
    """A running conductor finds the work in the database, and wakes the agents."""

    def __init__(self) -> None:
        self.notifies = False

    def wake(self, conductor: bool = True, agents: Iterable[str] = ()) -> None:
        pass


def repair(conf: cfg.ConfigOpts, db: Database, placement: Placement, nova: Nova | None, found: list[Finding]) -> None:
    """`nova` must see every server."""
    notifier = _NoBroker()
    reconciler = Reconciler(conf, db, placement, notifier)
    names, subjects = {finding.host for finding in found}, {finding.subject for finding in found}

    def reconcile(host_id: int) -> None:
        # Without waiting for a conductor's lease or pause: two passes at once do no harm.
        db.run(worklist.verify_now, host_id)
        reconciler.converge(host_id)

    for host in db.run(hosts.everyone):
        if host.name not in names:
            continue
        reconcile(host.id)  # which also marks the bindings that have no allocation
        bound = (binding for device in db.run(devices.of_host, host.id) for binding in device.bound)
        suspects = [binding for binding in bound if binding.unallocated and binding.arq_uuid in subjects]
        if nova and suspects:
            for binding in suspects:
                Reaper(conf, db, placement, nova, notifier).judge(binding)
            reconcile(host.id)
