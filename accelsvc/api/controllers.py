"""Builds, from the route table, the tree of controllers that pecan walks to route a request."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pecan
import pecan.routing
import webob
from oslo_context.context import RequestContext
from webob.multidict import MultiDict

from accelsvc.api import decoding, fields, responses
from accelsvc.api.call import Call
from accelsvc.api.route import Route


class Request(webob.Request):  # type: ignore[misc]
    """What the hooks and the controllers share about one request."""

    # pecan makes a controller's arguments out of these three, before the policy hook has run and with no limit of
    # size or time. It gets none: the query and the body are decoded later, into the types that the handler declares.
    GET = params = MultiDict()
    json: ClassVar[dict[str, Any]] = {}

    # What the hooks fill in.
    caller: RequestContext
    call: Call
    version: int | None = None
    names: tuple[str, ...] = ()  # the parts of the path that stand for a route's {placeholders}


def root(routes: Sequence[Route]) -> object:
    """Each route is served with /v2 and, for a catalog entry that lacks it, without."""
    paths = [(route.segments, route) for route in routes]
    paths += [(segments[1:], route) for segments, route in paths if len(segments) > 1]
    return _controller(paths)


def is_routable(path: str) -> bool:
    """pecan looks fixed segments up as attributes, so it would also find a controller's own, such as `index`."""
    fixed = path.removeprefix("/v2").split("/")[1::2]  # every path alternates: collection, name, action, name
    return "//" not in path and not any(segment == "index" or segment.startswith("_") for segment in fixed)


def _controller(paths: Sequence[tuple[Sequence[str], Route]]) -> object:
    """The controller of one path. `paths` has each route at or below it, with the segments that are still to go."""
    below = defaultdict(list)
    for segments, route in paths:
        if segments:
            below["{}" if segments[0].startswith("{") else segments[0]].append((segments[1:], route))
    members = {}
    if here := [route for segments, route in paths if not segments]:
        members["index"] = _index(here)
    if not below:
        members["_route"] = _route_nowhere
    elif "{}" in below:
        members["_route"] = _route_by_name(_controller(below.pop("{}")))
    controller_class = type("Controller", (), members)
    for segment, rest in below.items():
        pecan.route(controller_class, segment, _controller(rest))
    return controller_class()


def _index(routes: Sequence[Route]) -> Any:
    """A generic controller: pecan picks its action by the HTTP method, and calls `index` itself for any other."""
    methods = ", ".join(route.method for route in routes)

    @pecan.expose(generic=True, content_type=responses.JSON)  # type: ignore[untyped-decorator]
    def index(self: object, request: Request, response: webob.Response) -> None:
        pecan.abort(405, f"this route takes {methods}")

    for route in routes:
        for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
            index.when(method=method, content_type=responses.JSON)(_action(route))
    return index


def _route_by_name(item: object) -> Any:
    """Takes the next segment as a name, whatever it is. `_lookup` would miss a profile that is called `index`."""

    @pecan.expose()  # type: ignore[untyped-decorator]
    def _route(self: object, segments: list[str], request: Request) -> Any:
        if not (segments and segments[0]):
            pecan.abort(404)
        request.names += (segments[0],)
        return pecan.routing.lookup_controller(item, segments[1:], request)

    return _route


@pecan.expose()  # type: ignore[untyped-decorator]
def _route_nowhere(self: object, segments: list[str], request: Request) -> None:
    pecan.abort(404)


def _action(route: Route) -> Callable[..., webob.Response]:
    def action(self: object, request: Request, response: webob.Response) -> webob.Response:
        result = route.handler(request.call, **_arguments(route, request))
        return result if isinstance(result, webob.Response) else responses.json(route.status, result)

    action.route = route  # type: ignore[attr-defined]  # for the hooks
    return action


def _arguments(route: Route, request: Request) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(zip(route.names, request.names, strict=True))
    if route.query:
        arguments["query"] = decoding.query(request.query_string, route.query)
    elif route.rule and request.query_string:
        decoding.query(request.query_string, fields.Query)  # which refuses every key
    if route.decoder:
        with request.call.runtime.waiting.for_body.enter(request.caller.user_id):
            data = decoding.body(request)
        if data or route.needs_body:
            arguments["body"] = decoding.json(data, route.decoder)
    return arguments
