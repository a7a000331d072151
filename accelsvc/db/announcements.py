"""The binds and releases that Nova and the listeners have not been told of yet."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from accelsvc.db import usage
from accelsvc.db.tables import bindings
from accelsvc.model.binding import Announcement
from accelsvc.model.usage import Usage

c = bindings.c


@dataclass(frozen=True, slots=True)
class Pending:
    announcements: Announcement
    usage: Usage
    request_id: str | None  # of the bind, or of the release if there has been one


def binding_ids(conn: sa.Connection, limit: int) -> Sequence[int]:
    return conn.scalars(sa.select(c.id).where(c.pending_announcements > 0).limit(limit)).all()


def take(conn: sa.Connection, ids: Sequence[int]) -> list[Pending]:
    """Each announcement goes to one caller, once."""
    # A release locks several of these rows too. InnoDB does that by id, as here. PostgreSQL keeps to no order, so
    # waiting for it could deadlock; a row that is skipped is taken in the next round.
    select = sa.select(c.id, c.pending_announcements, c.request_id).where(c.id.in_(ids)).order_by(c.id)
    rows = conn.execute(select.with_for_update(skip_locked=conn.dialect.name == "postgresql")).all()
    conn.execute(bindings.update().where(c.id.in_([row.id for row in rows])).values(pending_announcements=0))
    records = usage.of_bindings(conn, [row.id for row in rows])
    pending = (Pending(Announcement(row.pending_announcements), records[row.id], row.request_id) for row in rows)
    return [item for item in pending if item.announcements]
