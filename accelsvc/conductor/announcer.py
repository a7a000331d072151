"""Tells Nova of binds, and listeners of binds and releases. Each goes out at most once: nobody depends on it."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from msgspec import structs

from accelsvc.clients.nova import Nova
from accelsvc.common import context
from accelsvc.db import announcements
from accelsvc.db.announcements import Pending
from accelsvc.db.engine import Database
from accelsvc.model.binding import Announcement
from accelsvc.model.errors import Unavailable
from accelsvc.rpc.notifier import Notifier

LOG = logging.getLogger(__name__)
BATCH = 500
_EVENTS = {Announcement.BOUND: "arq.bind", Announcement.RELEASED: "arq.release"}


def announce(db: Database, nova: Nova | None, notifier: Notifier) -> None:
    while ids := db.run(announcements.binding_ids, BATCH):
        taken = db.transact(announcements.take, ids)
        for pending in taken if notifier.notifies else ():
            context.resume(pending.request_id)
            for announcement in pending.announcements:
                notifier.notify(_EVENTS[announcement], structs.asdict(pending.usage))
        if nova:
            # Nova has no use for the news of a bind that has been released already.
            _tell_nova(nova, (pending for pending in taken if pending.announcements == Announcement.BOUND))
        context.resume(None)
        if len(taken) < BATCH:
            return


def _tell_nova(nova: Nova, binds: Iterable[Pending]) -> None:
    """One call for each bind request."""
    arq_uuids = defaultdict(list)
    for pending in binds:
        arq_uuids[pending.usage.instance_uuid, pending.request_id].append(pending.usage.arq_uuid)
    try:
        for (instance_uuid, request_id), uuids in arq_uuids.items():
            context.resume(request_id)
            nova.tell_bound(instance_uuid, uuids)
    except Unavailable as error:
        LOG.warning("Nova was not told of a bind, which it will find by itself: %s", error)
