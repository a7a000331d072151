"""The reaper's work list: bound bindings whose server has no allocation, and when to ask Nova about each."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from accelsvc.common import clock
from accelsvc.db.bindings import COLUMNS
from accelsvc.db.engine import chunks
from accelsvc.db.tables import bindings
from accelsvc.model.binding import Binding, BindingState
from accelsvc.model.host import MAX_CLOCK_SKEW

c = bindings.c
_BOUND = c.state == BindingState.BOUND


def add(conn: sa.Connection, chosen: Collection[Binding]) -> None:
    # The second's delay lets a delete that is under way finish by itself.
    _update(conn, chosen, _BOUND, unallocated=True, check_at=clock.after(1))


def remove(conn: sa.Connection, chosen: Collection[Binding]) -> None:
    """Their servers do have allocations."""
    _update(conn, chosen, _BOUND, unallocated=False, check_at=None, orphan_since=None)


def postpone(conn: sa.Connection, chosen: Collection[Binding], until: datetime) -> None:
    _update(conn, chosen, _BOUND & c.unallocated, check_at=until)


def note_answer(conn: sa.Connection, binding: Binding, orphan_since: datetime | None, ask_again: datetime) -> None:
    _update(conn, [binding], _BOUND & c.unallocated, check_at=ask_again, orphan_since=orphan_since)


def due(conn: sa.Connection, limit: int, longest_wait: float) -> list[Binding]:
    """A time further ahead than `longest_wait` seconds came from a wrong clock, and is due too."""
    is_time = (c.check_at <= clock.now()) | (c.check_at > clock.after(longest_wait) + MAX_CLOCK_SKEW)
    select = sa.select(*COLUMNS).where(is_time, _BOUND).order_by(c.check_at).limit(limit)
    return [Binding(*row) for row in conn.execute(select)]


def _update(conn: sa.Connection, chosen: Collection[Binding], still: sa.ColumnElement[bool], **values: object) -> None:
    for ids in chunks([binding.id for binding in chosen]):
        conn.execute(bindings.update().where(c.id.in_(ids), still).values(values))
