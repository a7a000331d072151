"""Turns what a handler returns, or raises, into an HTTP response."""

import logging
from typing import Literal
from wsgiref.types import WSGIEnvironment

import msgspec
import webob

from accelsvc.model.errors import Code, Error

LOG = logging.getLogger(__name__)
JSON = "application/json"


class Fault(msgspec.Struct):
    """Programs branch on `code`. `faultstring` is for people, and may change."""

    faultcode: Literal["Client", "Server"]
    faultstring: str
    debuginfo: None
    code: Code


class Failure(msgspec.Struct):
    """Cyborg's shape, which clients expect: `error_message` is a string that holds a Fault as JSON."""

    error_message: str

    @classmethod
    def of(cls, error: Error) -> "Failure":
        fault = Fault("Server" if error.status >= 500 else "Client", str(error), None, error.code)
        return cls(msgspec.json.encode(fault).decode())


def json(status: int, content: object) -> webob.Response:
    if content is None:
        return webob.Response(status=status, headerlist=[])
    return webob.Response(msgspec.json.encode(content), status, [("Content-Type", JSON)])


def failure(environ: WSGIEnvironment, error: Exception, request_id: str) -> webob.Response:
    """Log the error, and answer with it. Only an `Error`'s own text is fit for the caller to see."""
    method, path = environ["REQUEST_METHOD"], environ.get("PATH_INFO", "")[:1024]
    if isinstance(error, Error):
        LOG.info("%s %r: %d %r", method, path, error.status, str(error))
    else:
        LOG.error("%s %r failed (%s)", method, path, request_id, exc_info=error)
        error = Error(f"the service failed; its log has the cause under {request_id}")
    return json(error.status, Failure.of(error))
