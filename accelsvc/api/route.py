"""One row of the route table, and finding the row for a request."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, get_type_hints

import msgspec

from accelsvc.api import fields, versions

Shape = tuple[str, ...]


class Route:
    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Any],
        rule: str | None,
        status: int = 200,
        since: int = versions.MIN,
    ) -> None:
        """A route without a policy rule needs no token."""
        self.method, self.path, self.handler = method, path, handler
        self.rule, self.status, self.since = rule, status, since
        self.shape, placeholders = split(path)
        self.names = [name.strip("{}") for name in placeholders]
        hints = get_type_hints(handler, include_extras=True)
        self.query: type[fields.Query] | None = hints.get("query")
        self.body, self.response = hints.get("body"), hints["return"]
        self.decoder = msgspec.json.Decoder(self.body) if self.body else None
        self.needs_body = (
            bool(self.body) and inspect.signature(handler).parameters["body"].default is inspect.Parameter.empty
        )


def split(path: str) -> tuple[Shape, list[str]]:
    """Every path goes collection, name, action, name. Returns its fixed parts and its names.

    /v2 may be left out, for a catalog entry without it.
    """
    parts = path.removesuffix("/").split("/")[1:]
    if len(parts) > 1 and parts[0] == "v2":
        del parts[0]
    return tuple("" if index % 2 else part for index, part in enumerate(parts)), parts[1::2]


def by_shape(routes: Iterable[Route]) -> dict[Shape, dict[str, Route]]:
    table: dict[Shape, dict[str, Route]] = {}
    for route in routes:
        table.setdefault(route.shape, {})[route.method] = route
    return table
