"""Makes Placement show one host as the database has it. It takes a host, never a message's content."""

import logging
from dataclasses import replace
from datetime import datetime, timedelta

from oslo_config import cfg

from accelsvc.clients.placement import Placement, is_race
from accelsvc.clients.session import Refused
from accelsvc.common import clock, context
from accelsvc.conductor.aftermath import Aftermath
from accelsvc.conductor.tree import Tree
from accelsvc.db import devices, hosts, worklist
from accelsvc.db.engine import Database, Row
from accelsvc.model import providers
from accelsvc.model.errors import Unavailable
from accelsvc.model.records import Deployable, Hold, HoldState, Inventory, Provider, StoredDevice
from accelsvc.rpc.notifier import Notifier

LOG = logging.getLogger(__name__)

# A lease only saves work. If two conductors do overlap, generations and revisions keep the result right.
LEASE_SECONDS = 10
LONGEST_PAUSE = 8
MOST_PASSES = 4  # in a row, for one host
# A bind waits longer than this for a place to be cleaned, so for this long the place can still be promised.
# Without it, a boot just after a delete would find its only card reserved.
CLEANING_GRACE = timedelta(seconds=2)
LONGEST_NUDGE = timedelta(seconds=60)


class Reconciler:
    def __init__(self, conf: cfg.ConfigOpts, db: Database, placement: Placement, notifier: Notifier) -> None:
        self.conf, self.db, self.placement, self.notifier = conf, db, placement, notifier

    def converge(self, host_id: int) -> None:
        for _ in range(MOST_PASSES):
            if not self.reconcile(host_id):
                return

    def reconcile(self, host_id: int) -> bool:
        """Returns whether the host needs another pass at once."""
        host = self.db.run(worklist.lease, host_id, LEASE_SECONDS)
        if host is None:
            return False
        work = _Pass(self, host)
        try:
            work.run()
        except Unavailable as error:
            work.fail(str(error))
        except Exception:
            LOG.exception("Host %s could not be reconciled", host.name)
            work.fail("the conductor failed on this host; its log has the cause")
        work.finish()
        context.resume(None)
        return work.aftermath.again and not work.failed


class _Pass:
    """Looks at the devices that have changed, or at all when the host's verification is due."""

    def __init__(self, reconciler: Reconciler, host: Row) -> None:
        self.db, self.placement, self.notifier = reconciler.db, reconciler.placement, reconciler.notifier
        self.host, self.now, options = host, clock.now(), reconciler.conf.conductor
        self.is_up = bool(host.last_seen_at and host.last_seen_at > clock.after(-options.host_down_after))
        self.verifying = host.verify_at <= self.now
        self.aftermath = Aftermath(
            verify_at=clock.after(options.verify_interval) if self.verifying else host.verify_at,
            forget_after=timedelta(seconds=0 if host.deleted else options.forget_after),
            forget_everything=host.deleted,
        )
        self.problems: list[str] = []
        self.failed = False

    def fail(self, problem: str) -> None:
        self.problems.append(problem)
        self.failed = True

    def run(self) -> None:
        # Placement first: a write with these generations then rests on stored state that is at least as new.
        tree, blocked = self._claim(Tree.find(self.placement, self.host.root_names, self.host.root_uuid))
        stored = self.db.run(devices.of_host, self.host.id)
        if tree:
            ours = {deployable.rp_uuid for device in stored for deployable in device.deployables}
            for name in tree.retire_strays(ours):
                self.problems.append(f"provider {name} has allocations, but the database does not know it")
            rivals = tree.rivals(ours)
            stored = [self._block(d, providers.rivalry(tree.root.name, d.facts, rivals)) for d in stored]
        else:
            stored = [self._block(device, blocked) for device in stored]

        # A replaced card goes first, as it gives up its provider's name.
        chosen = sorted((d for d in stored if self._needs_work(d, tree)), key=lambda device: not device.replaced)
        context.resume(next((device.request_id for device in chosen if device.dirty), None))
        if tree:
            self._publish(tree, chosen)
        self.aftermath.settle(self.db, self.placement, stored, chosen)
        self._nudge_agent(chosen)
        if self.host.deleted:
            self.db.run(hosts.delete_if_empty, self.host.id)

    def finish(self) -> None:
        host, problems = self.host, tuple(self.problems)
        if problems != host.problems:
            LOG.log(
                logging.WARNING if problems else logging.INFO,
                "Host %s: %s",
                host.name,
                "; ".join(problems) or "in sync",
            )
        failures = host.failures + 1 if self.failed else 0
        pause = min(0.25 * 2 ** min(failures, 10), LONGEST_PAUSE) if failures else 0
        verify_at = self.now if self.failed else self.aftermath.verify_at
        outcome = {"problems": problems, "synced": not self.failed, "failures": failures}
        self.db.run(worklist.end_lease, host, verify_at, busy_until=clock.after(pause), **outcome)

    def _claim(self, tree: Tree | None) -> tuple[Tree | None, str | None]:
        """The tree if it is this host's to write, or else why no device of the host may be bound."""
        host = self.host
        if tree is None:
            self.fail(f"Placement has no root provider named {' or '.join(host.root_names)}; is nova-compute up?")
            if host.root_name and host.root_name not in host.root_names:
                self.db.run(hosts.update, host.id, root_name=None, root_uuid=None)
            return None, None
        if (tree.root.name, tree.root.uuid) == (host.root_name, host.root_uuid):
            return tree, None
        holder = self.db.transact(hosts.claim_root, host.id, tree.root.name, tree.root.uuid)
        if holder is None:
            self.verifying = True
            return tree, None
        self.fail(f"root provider {tree.root.name} already belongs to the agent {holder}")
        return None, self.problems[-1]

    def _block(self, device: StoredDevice, reason: str | None) -> StoredDevice:
        if reason == device.blocked:
            return device
        self.db.transact(devices.touch, device.id, blocked=reason)
        self.aftermath.again = True
        return replace(device, blocked=reason, dirty=True)

    def _needs_work(self, device: StoredDevice, tree: Tree | None) -> bool:
        lost = any(tree and deployable.rp_uuid not in tree.children for deployable in device.deployables)
        return self.verifying or device.dirty or lost

    def _publish(self, tree: Tree, chosen: list[StoredDevice]) -> None:
        pending: dict[str, tuple[Provider, dict[str, Inventory]]] = {}
        owners = {}
        for device in chosen:
            for deployable in device.deployables:
                owners[deployable.rp_uuid] = device
                try:
                    actual = self._publish_traits(tree, device, deployable)
                except Refused as error:
                    self._refused(device, error)
                    continue
                wanted = providers.inventories(device, deployable, actual, self._about_to_be_clean(device))
                if wanted != actual.inventories:
                    pending[deployable.rp_uuid] = actual, wanted
        # Inventories come last, so that nothing can be scheduled before its traits are right.
        for uuid, result in tree.set_inventories(pending).items():
            if isinstance(result, Refused):
                self._refused(owners[uuid], result)
            else:
                self.aftermath.actual[uuid] = result

    def _publish_traits(self, tree: Tree, device: StoredDevice, deployable: Deployable) -> Provider:
        uuid, name = deployable.rp_uuid, providers.name(tree.root.name, device, deployable)
        actual = tree.read(deployable)
        actual = tree.ensure(uuid, name) or actual
        assert actual
        own = providers.own_traits(device, deployable, actual)
        wanted = providers.traits(device, deployable, actual)
        try:
            if wanted != actual.traits:
                actual = self.placement.set_traits(uuid, actual, wanted)
            self.aftermath.note(deployable, name=name, published_traits=own)
        except Refused as error:
            # A trait that Placement will not take must not keep a disabled device on offer.
            if is_race(error) or not actual.inventories or not actual.traits.issuperset(deployable.offer.traits):
                raise
            self._refused(device, error)
        self.aftermath.actual[uuid] = actual
        return actual

    def _refused(self, device: StoredDevice, error: Refused) -> None:
        self.aftermath.unfinished.add(device.id)
        if is_race(error):
            self.aftermath.again = True
        else:
            self.fail(f"device {device.facts.address}: {error}")

    def _about_to_be_clean(self, device: StoredDevice) -> set[str]:
        return {
            hold.uuid
            for hold, released_at in _cleaning(device)
            if self.is_up and not (hold.one_time or hold.unallocated) and self.now < released_at + CLEANING_GRACE
        }

    def _nudge_agent(self, chosen: list[StoredDevice]) -> None:
        """Its wake-up may have been lost. Try again, ever more rarely, while a place waits for it."""
        ages = [self.now - released_at for device in chosen for _, released_at in _cleaning(device)]
        if not ages or not self.is_up:
            return
        for age in ages:
            self.aftermath.verify_by(
                self.now + (CLEANING_GRACE - age if age < CLEANING_GRACE else min(age, LONGEST_NUDGE))
            )
        if max(ages) >= CLEANING_GRACE:
            self.notifier.wake(conductor=False, agents=[self.host.name])


def _cleaning(device: StoredDevice) -> list[tuple[Hold, datetime]]:
    return [(hold, hold.released_at) for hold in device.holds if hold.state is HoldState.CLEANING and hold.released_at]
