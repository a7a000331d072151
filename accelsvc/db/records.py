"""Selecting straight into the model's records, so that no row leaves this package."""

from typing import Any

import sqlalchemy as sa


def columns_of(record: type, table: sa.Table, **others: Any) -> list[Any]:
    """The columns for `record(*row)`: for each of its fields the table's of that name, or the one given here.

    A field given as None is left out, and so must come last.
    """
    fields: tuple[str, ...] = record.__match_args__  # type: ignore[attr-defined]
    chosen = (others[name] if name in others else table.c[name] for name in fields)
    return [column for column in chosen if column is not None]
