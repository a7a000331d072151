"""Every request goes the same way: route, version, policy, input, handler, response."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec
import pecan
import webob
from oslo_context.context import RequestContext

from accelsvc.api import decoding, fields, route, versions
from accelsvc.api.call import Call, Runtime
from accelsvc.api.routes import ROUTES
from accelsvc.model.errors import Code, Error, Invalid, MethodNotAllowed, NotFound

LOG = logging.getLogger(__name__)
TABLE = route.by_shape(ROUTES)
_RANGE = [
    ("OpenStack-API-Minimum-Version", versions.text(versions.MIN)),
    ("OpenStack-API-Maximum-Version", versions.text(versions.MAX)),
    ("Vary", versions.HEADER),
]


def failure(error: Error) -> webob.Response:
    """Cyborg's shape, which clients dig the text out of."""
    blame = "Server" if error.status >= 500 else "Client"
    fault = {"faultcode": blame, "faultstring": str(error), "debuginfo": None, "code": error.code}
    return _response(error.status, {"error_message": msgspec.json.encode(fault).decode()})


class Application(pecan.core.ExplicitPecan):  # type: ignore[misc]
    def __init__(self, runtime: Runtime) -> None:
        # pecan's own request class turns a path that is not UTF-8 into an exception of its own.
        super().__init__(_Controller(runtime), use_context_locals=False, request_cls=webob.Request)

    def find_controller(self, state: Any) -> tuple[Callable[..., webob.Response], list[Any], dict[str, Any]]:
        """In place of pecan's walk over objects, which also parses the body and guesses at file types."""
        state.controller = self.root.serve
        return self.root.serve, [state.request], {}


class _Controller:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @pecan.expose()  # type: ignore[untyped-decorator]
    def serve(self, request: webob.Request) -> webob.Response:
        caller, version = _caller(request.environ), None
        try:
            version = versions.parse(request.environ.get("HTTP_OPENSTACK_API_VERSION", ""))
            response = self._answer(Call(self._runtime, request, caller, version))
        except Error as error:
            response = failure(error)
            LOG.info("%s %r: %d %r", request.method, request.environ.get("PATH_INFO"), error.status, str(error))
        except Exception:
            LOG.exception("%s %r failed", request.method, request.environ.get("PATH_INFO"))
            response = failure(Error(f"the service failed; its log has the cause under {caller.request_id}"))
        response.headerlist += [*_RANGE, ("x-openstack-request-id", caller.request_id)]
        if version is not None:
            response.headerlist.append((versions.HEADER, f"{versions.SERVICE} {versions.text(version)}"))
        return response

    def _answer(self, call: Call) -> webob.Response:
        request = call.request
        shape, names = route.split(_path(request))
        if shape not in TABLE or not all(names):
            raise NotFound("there is no such route", Code.UNKNOWN_ROUTE)
        found = TABLE[shape].get("GET" if request.method == "HEAD" else request.method)
        if found is None:
            response = failure(MethodNotAllowed(f"this route takes {', '.join(TABLE[shape])}"))
            response.allow = list(TABLE[shape])
            return response
        versions.require(call.version, found.since, f"{found.method} {found.path}")
        if found.rule:
            self._runtime.policy.check(found.rule, call.caller)

        arguments: dict[str, Any] = dict(zip(found.names, names, strict=True))
        if found.query:
            arguments["query"] = decoding.query(request.query_string, found.query)
        elif found.rule and request.query_string:
            decoding.query(request.query_string, fields.Query)
        if found.decoder and ((data := decoding.body(request)) or found.needs_body):
            arguments["body"] = decoding.json(data, found.decoder)
        result = found.handler(call, **arguments)
        return result if isinstance(result, webob.Response) else _response(found.status, result)


def _caller(environ: dict[str, Any]) -> RequestContext:
    """keystonemiddleware has removed any of these headers that the client sent, then set the true ones."""
    inbound = environ.get("HTTP_X_OPENSTACK_REQUEST_ID", "")
    identity = environ if environ.get("HTTP_X_IDENTITY_STATUS") == "Confirmed" else {}
    is_service = identity.get("HTTP_X_SERVICE_IDENTITY_STATUS") == "Confirmed"
    return RequestContext(
        user_id=identity.get("HTTP_X_USER_ID"),
        user_name=identity.get("HTTP_X_USER_NAME"),
        user_domain_id=identity.get("HTTP_X_USER_DOMAIN_ID"),
        project_id=identity.get("HTTP_X_PROJECT_ID"),
        project_domain_id=identity.get("HTTP_X_PROJECT_DOMAIN_ID"),
        system_scope=identity.get("HTTP_OPENSTACK_SYSTEM_SCOPE"),
        is_admin_project=identity.get("HTTP_X_IS_ADMIN_PROJECT", "True").lower() == "true",
        roles=identity.get("HTTP_X_ROLES", "").split(","),
        service_roles=identity.get("HTTP_X_SERVICE_ROLES", "").split(",") if is_service else [],
        global_request_id=inbound if inbound[:4] == "req-" and fields.is_uuid(inbound[4:]) else None,
    )


def _path(request: webob.Request) -> str:
    try:
        path: str = request.path_info
    except UnicodeError:
        raise Invalid("path: not UTF-8") from None
    if not path.isprintable() or len(path) > 1024:
        raise Invalid("path: longer than 1024 characters, or not printable")
    return path


def _response(status: int, content: object) -> webob.Response:
    if content is None:
        return webob.Response(status=status, headerlist=[])
    return webob.Response(msgspec.json.encode(content), status, [("Content-Type", "application/json")])
