"""One look at the database, Placement and Nova. It changes nothing."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from accelsvc.clients.nova import Nova
from accelsvc.clients.placement import Placement
from accelsvc.conductor.tree import Tree
from accelsvc.db import audit as queries
from accelsvc.db import devices, profiles
from accelsvc.db.engine import Database, Row
from accelsvc.manage.audit import fleet, guests, publishing
from accelsvc.manage.audit.findings import Finding
from accelsvc.manage.audit.publishing import Supply
from accelsvc.model.errors import Unavailable

THREADS = 8


@dataclass
class _Host:
    findings: list[Finding] = field(default_factory=list)
    supplies: frozenset[Supply] = frozenset()
    root_uuid: str | None = None


class Survey:
    def __init__(self, db: Database, placement: Placement, nova: Nova | None, progress: Callable[[str], None]) -> None:
        self._db, self._placement, self.nova, self._progress = db, placement, nova, progress
        self.hosts: dict[str, _Host] = {}
        self.unchecked: set[str] = set()

    def look(self, again: Collection[str] | None = None) -> set[Finding]:
        """At every host, or `again` at those named. Raises `Unavailable` without the database or Placement."""
        rows = [row for row in self._db.run(queries.all_hosts) if again is None or row.name in again]
        pool = ThreadPoolExecutor(THREADS)
        try:
            findings = set()
            for number, (row, host) in enumerate(zip(rows, pool.map(self._host, rows), strict=True), 1):
                self.hosts[row.name] = host
                findings.update(host.findings)
                if number % 100 == 0:
                    self._progress(f"Checked {number} of {len(rows)} hosts")
            roots = {host.root_uuid: name for name, host in self.hosts.items() if host.root_uuid}
            kinds = {host.supplies for host in self.hosts.values()}
            findings.update(fleet.unknown_providers(self._placement, self._db.run(queries.provider_uuids), roots))
            findings.update(fleet.shared_classes(self._placement, pool, (s for kind in kinds for s in kind)))
            findings.update(fleet.unmatched_profiles(self._placement, self._db.run(profiles.listing), kinds))
        finally:
            pool.shutdown(cancel_futures=True)
        return findings

    def _host(self, row: Row) -> _Host:
        tree = Tree.find(self._placement, row.root_names, row.root_uuid)
        stored, bound = self._db.run(devices.of_host, row.id), self._db.run(queries.bound_on, row.id)
        if tree is None:
            remedy = "Start nova-compute there, or set [agent] resource_provider_name. If the host is gone for good: "
            difference = "Placement has no root provider of this name"
            missing = Finding(
                row.name,
                "missing-root",
                " or ".join(row.root_names),
                difference,
                f"{remedy}openstack accelerator host delete {row.name}",
            )
            # What it would supply keeps its profiles from being reported as well.
            return _Host([missing], publishing.supplies(stored, {}))
        if row.root_name != tree.root.name and (holder := self._db.run(queries.holder_of_root, tree.root.name)):
            remedy = "Give each agent its own [agent] resource_provider_name, or delete the host that is no more."
            difference = f"it belongs to the agent {holder}"
            return _Host([Finding(row.name, "contested-root", tree.root.name, difference, remedy)])
        published = publishing.compare(row.name, tree, stored)
        try:
            found = list(guests.compare(row.name, tree.root.name, bound, published.actual, self.nova))
        except Unavailable as error:
            # Asking again for every host would cost a timeout each.
            self.nova = None
            self.unchecked.add(f"where servers are, from host {row.name} on: {error}")
            found = list(guests.compare(row.name, tree.root.name, bound, published.actual, None))
        return _Host([*published.findings, *found], publishing.supplies(stored, published.actual), tree.root.uuid)
