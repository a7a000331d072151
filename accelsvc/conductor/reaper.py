"""Releases the ARQs that Nova leaked. Both Placement and Nova must say that the server is not there."""

import logging
from datetime import timedelta

from oslo_config import cfg

from accelsvc.clients.nova import Nova
from accelsvc.clients.placement import Placement
from accelsvc.common import clock
from accelsvc.db import arqs, bindings
from accelsvc.db.engine import Database, Row
from accelsvc.model.errors import Unavailable
from accelsvc.model.orphans import Verdict, verdict
from accelsvc.rpc.notifier import Notifier

LOG = logging.getLogger(__name__)
BATCH = 200
UNSURE_SECONDS = 30


class Reaper:
    def __init__(
        self, conf: cfg.ConfigOpts, db: Database, placement: Placement, nova: Nova, notifier: Notifier
    ) -> None:
        self._options, self._db, self._notifier = conf.conductor, db, notifier
        self._placement, self._nova = placement, nova

    def reap(self) -> None:
        """The reconciler has marked the bindings that have no allocation."""
        suspects = self._db.run(bindings.suspects, BATCH)
        while suspects:
            binding = suspects[0]
            try:
                self._nova.require_admin()
                for binding in suspects:
                    self.judge(binding)
            except Unavailable as error:
                LOG.warning("ARQs without an allocation are not released: %s", error)
                self._ask_again([row.uuid for row in suspects], UNSURE_SECONDS)
                # It goes last, in case Nova fails only on this server.
                self._ask_again([binding.uuid], UNSURE_SECONDS)
                return
            suspects = self._db.run(bindings.suspects, BATCH) if len(suspects) == BATCH else ()

    def judge(self, binding: Row) -> None:
        found, now = verdict(self._nova.server(binding.instance_uuid), binding.hostname), clock.now()
        if found in (Verdict.HERE, Verdict.UNSURE):
            seconds = UNSURE_SECONDS if found is Verdict.UNSURE else self._options.verify_interval
            self._ask_again([binding.uuid], seconds, orphan_since=None)
            return
        since = binding.orphan_since or now
        left = (since + timedelta(seconds=self._options.orphan_grace) - now).total_seconds()
        if found is Verdict.GONE and left > 0:
            self._ask_again([binding.uuid], left, orphan_since=since)
        elif binding.rp_uuid in self._placement.providers_of(binding.instance_uuid):
            self._db.run(bindings.update, [binding.uuid], check_at=None, orphan_since=None)
        elif (released := self._db.transact(arqs.release_binding, binding)).uuids:
            LOG.warning("Released leaked ARQ %s: server %s %s", binding.arq_uuid, binding.instance_uuid, found.value)
            self._notifier.wake(agents=released.hosts_to_clean)

    def _ask_again(self, uuids: list[str], seconds: float, **values: object) -> None:
        check_at = clock.after(min(seconds, self._options.verify_interval))
        self._db.run(bindings.postpone, uuids, check_at=check_at, **values)


def expire_unbound(conf: cfg.ConfigOpts, db: Database) -> None:
    while number := db.run(arqs.expire, clock.after(-conf.conductor.forget_after), 1000):
        LOG.info("Deleted %d ARQs that nobody bound", number)
