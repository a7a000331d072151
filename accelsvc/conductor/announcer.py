"""Tells Nova of binds, and listeners of binds and releases. Once each, and best effort: nobody depends on it."""

import logging
from collections import defaultdict
from dataclasses import asdict

from accelsvc.clients.nova import Nova
from accelsvc.common import context
from accelsvc.db import bindings, usage
from accelsvc.db.bindings import News
from accelsvc.db.engine import Database, Row
from accelsvc.model.errors import Unavailable
from accelsvc.rpc.notifier import Notifier

LOG = logging.getLogger(__name__)
BATCH = 500


def announce(db: Database, nova: Nova | None, notifier: Notifier) -> None:
    while ids := db.run(bindings.ids_with_news, BATCH):
        still_bound = defaultdict(list)
        for row in db.transact(bindings.take_news, ids):
            _notify(notifier, row)
            if row.untold == News.BOUND:
                still_bound[row.instance_uuid, row.request_id].append(row.arq_uuid)
        if nova:
            _tell(nova, still_bound)
        context.resume(None)
        if len(ids) < BATCH:
            return


def _tell(nova: Nova, binds: dict[tuple[str, str | None], list[str]]) -> None:
    try:
        for (instance_uuid, request_id), arq_uuids in binds.items():
            context.resume(request_id)
            nova.tell_bound(instance_uuid, arq_uuids)
    except Unavailable as error:
        LOG.warning("Nova was not told of a bind, which it will find by itself: %s", error)


def _notify(notifier: Notifier, row: Row) -> None:
    if not notifier.notifies:
        return
    context.resume(row.request_id)
    for news, event in ((News.BOUND, "arq.bind"), (News.RELEASED, "arq.release")):
        if row.untold & news:
            notifier.notify(event, asdict(usage.record(row)))
