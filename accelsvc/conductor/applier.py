"""Carries out a reconcile plan: first in Placement, then in the database. It decides nothing itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from accelsvc.clients.placement import Placement, is_race
from accelsvc.clients.session import Refused
from accelsvc.conductor.retirement import retire
from accelsvc.db import bindings, deployables, devices, reports, suspects
from accelsvc.db.engine import Database
from accelsvc.model import providers
from accelsvc.model.binding import BindingEvent
from accelsvc.model.devices import SyncState
from accelsvc.model.placement import Node, Provider
from accelsvc.model.reconcile_plan import DevicePlan, ProviderPlan, ReconcilePlan, Stray


@dataclass
class Result:
    refusals: list[str] = field(default_factory=list)  # of Placement, other than lost races
    unfinished: set[int] = field(default_factory=set)  # ids of the devices that Placement does not show as planned
    again: bool = False  # another pass is needed at once


def apply(plan: ReconcilePlan, root: Node | None, placement: Placement, db: Database) -> Result:
    """Without a `root`, nothing is written to Placement. Raises `Unavailable` if it or the database is down."""
    result = Result()
    # First, so that binds are refused even if Placement fails from here on.
    for device in plan.devices:
        if device.blocked != device.device.blocked:
            db.transact(devices.set_blocked, device.device.id, device.blocked)
            result.again = True
    writer = _ProviderWriter(placement, result)
    if root:
        for stray in plan.strays:
            _close_stray(placement, stray)
        writer.publish(plan.devices, root)
    finished = [device for device in plan.devices if device.device.id not in result.unfinished]
    learnt = {p.deployable.id: writer.sync_state(p) for device in plan.devices for p in device.providers}
    if _needs_recording(plan, finished, learnt):
        db.transact(_record, plan, finished, learnt)
    for device in finished:
        for provider in device.providers:
            if provider.retire and (written := writer.written.get(provider.deployable.rp_uuid)):
                retire(placement, provider.deployable.rp_uuid, written)
        if device.forget or any(provider.retire or provider.new_offer for provider in device.providers):
            db.transact(_change_deployables, device)
            result.again = True
    return result


class _Replan(Exception):
    """A provider turned out to be other than the plan assumed."""


class _ProviderWriter:
    def __init__(self, placement: Placement, result: Result) -> None:
        self._placement, self._result = placement, result
        self.written: dict[str, Provider] = {}  # by UUID: what the providers that got this far hold now

    def publish(self, plans: Iterable[DevicePlan], root: Node) -> None:
        pending, owners = {}, {}
        for device in plans:
            for plan in device.providers:
                uuid = plan.deployable.rp_uuid
                try:
                    self.written[uuid] = actual = self._set_traits(device, plan, self._put_in_place(plan, root))
                except (Refused, _Replan) as error:
                    self._refused(device, error)
                    continue
                if plan.inventories != actual.inventories:
                    pending[uuid], owners[uuid] = plan.inventories, device
        # Inventories come last, so that nothing can be scheduled before its traits are right.
        for uuid, outcome in self._placement.set_many_inventories(self.written, pending).items():
            if isinstance(outcome, Refused):
                self._refused(owners[uuid], outcome)
            else:
                self.written[uuid] = outcome

    def sync_state(self, plan: ProviderPlan) -> SyncState:
        """What to remember of a provider, going by what was really written."""
        written, before = self.written.get(plan.deployable.rp_uuid), plan.deployable.sync
        if written and written.traits == plan.traits:
            return replace(plan.sync, seen=written)
        return replace(
            plan.sync, seen=written, published_traits=before.published_traits, driver_traits=before.driver_traits
        )

    def _put_in_place(self, plan: ProviderPlan, root: Node) -> Provider:
        if plan.node is None:
            node = self._placement.create(plan.deployable.rp_uuid, plan.name, root.uuid)
            if node.generation:  # it existed outside the tree, with contents that the plan did not know
                raise _Replan
        elif plan.is_misplaced(root):
            self._placement.move(plan.node.uuid, plan.name, root.uuid)
        return plan.actual

    def _set_traits(self, device: DevicePlan, plan: ProviderPlan, actual: Provider) -> Provider:
        if plan.traits == actual.traits:
            return actual
        try:
            return self._placement.set_traits(plan.deployable.rp_uuid, actual, plan.traits)
        except Refused as error:
            if is_race(error) or not actual.inventories or not actual.traits.issuperset(plan.deployable.offer.traits):
                raise
            # Go on to its inventory: a trait that Placement will not take must not keep a disabled device on offer.
            self._refused(device, error)
            return actual

    def _refused(self, device: DevicePlan, error: Refused | _Replan) -> None:
        self._result.unfinished.add(device.device.id)
        if isinstance(error, _Replan) or is_race(error):
            self._result.again = True
        else:
            self._result.refusals.append(f"device {device.device.facts.address}: {error}")


def _close_stray(placement: Placement, stray: Stray) -> None:
    """Retire it, or reserve all of it while it has allocations."""
    try:
        if not stray.actual.allocations:
            retire(placement, stray.node.uuid, stray.actual)
        elif not stray.actual.fully_reserved:
            placement.set_inventories(stray.node.uuid, stray.actual, providers.all_reserved(stray.actual))
    except Refused as error:
        if error.http_status != 409 or is_race(error):  # any other conflict is an allocation, which the next pass sees
            raise


def _changed(plan: ProviderPlan, learnt: dict[int, SyncState]) -> bool:
    return plan.name != plan.deployable.name or learnt[plan.deployable.id] != plan.deployable.sync


def _needs_recording(plan: ReconcilePlan, finished: list[DevicePlan], learnt: dict[int, SyncState]) -> bool:
    return (
        bool(plan.lost_allocation or plan.regained_allocation)
        or any(device.device.dirty for device in finished)
        or any(_changed(provider, learnt) for device in plan.devices for provider in device.providers)
    )


def _record(conn: sa.Connection, plan: ReconcilePlan, finished: list[DevicePlan], learnt: dict[int, SyncState]) -> None:
    # A device that was not dirty is included if its provider was written to, since it may have changed meanwhile.
    synced = (d.device for d in finished if d.device.dirty or any(_changed(p, learnt) for p in d.providers))
    devices.mark_synced(conn, synced)
    for device in plan.devices:
        for provider in device.providers:
            if _changed(provider, learnt):
                deployables.remember(conn, provider.deployable, provider.name, learnt[provider.deployable.id])
    suspects.add(conn, plan.lost_allocation)
    suspects.remove(conn, plan.regained_allocation)


def _change_deployables(conn: sa.Connection, plan: DevicePlan) -> None:
    """If the device has changed since it was read, this does nothing, and the next pass decides anew."""
    reports.lock_host_of(conn, plan.device.id)
    if not devices.lock_unchanged(conn, plan.device):
        return
    for provider in plan.providers:
        if provider.retire:
            deployables.delete(conn, provider.deployable.id)
        elif provider.new_offer:
            deployables.set_offer(conn, provider.deployable, provider.new_offer)
    if plan.forget:
        bindings.apply(conn, BindingEvent.FORCE_CLEAR, plan.device.bindings)
        devices.delete(conn, plan.device.id)
