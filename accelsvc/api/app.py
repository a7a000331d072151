"""Builds the WSGI application: size limit, authentication, then the routes."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from keystoneauth1 import exceptions
from keystonemiddleware import auth_token
from oslo_config import cfg
from oslo_middleware import http_proxy_to_wsgi

from accelsvc.api import decoding, dispatch, server
from accelsvc.api.call import Runtime
from accelsvc.api.policy import Policy
from accelsvc.api.routes import ROUTES
from accelsvc.api.waiting import WaitingRooms
from accelsvc.clients import session
from accelsvc.clients.placement import Placement
from accelsvc.common import config
from accelsvc.common.metrics import Counts
from accelsvc.db import engine, stats
from accelsvc.model.errors import Error, Invalid, TooLarge
from accelsvc.rpc.notifier import Notifier, Waker

AUTH = "keystone_authtoken"
PUBLIC = {route.path.rstrip("/") for route in ROUTES if route.rule is None}
MOST_DISCARDED = 32 * decoding.MAX_BODY


def register_opts(conf: cfg.ConfigOpts) -> None:
    engine.register_opts(conf)
    session.register_opts(conf)
    for section, opts in auth_token.list_opts():
        # The middleware registers them again, which fails for a deprecated one that has been read.
        conf.register_opts([opt for opt in opts if not opt.deprecated_for_removal], section)
    conf.register_opts(http_proxy_to_wsgi.OPTS, "oslo_middleware")
    conf.set_default("service_type", "accelerator", AUTH)  # else application credentials with access rules fail
    conf.set_default("include_service_catalog", False, AUTH)  # we use none, and it is most of a token
    conf.set_default("http_connect_timeout", 30, AUTH)


class _Authentication(auth_token.AuthProtocol):  # type: ignore[misc]
    def _create_identity_server(self) -> Any:
        """Services that share a cache read each other's tokens, and Nova fails on one without its catalog."""
        if self._conf.get("memcached_servers") or getattr(self._conf.oslo_conf_obj[AUTH], "use_oslo_cache", False):
            self._include_service_catalog = True
        return super()._create_identity_server()

    def validate_allowed_request(self, request: Any, token: dict[str, Any]) -> None:
        """Access rules are checked only once our type is found in the catalog, which we may not have fetched."""
        catalog = [{"type": self._conf.get("service_type")}]
        super().validate_allowed_request(request, {"catalog": catalog} | token)


class Api:
    """One process's application, with the threads behind it."""

    def __init__(self, conf: cfg.ConfigOpts, db: engine.Database, waker: Waker, threads: int = server.THREADS) -> None:
        """`threads` is the number of requests that the server runs at once in this process."""
        self._conf, counts = conf, Counts(db.retries)
        self._notifier = Notifier(conf, waker, "accelsvc-api")
        placement = Placement(conf) if session.is_configured(conf, "placement") else None
        service_roles = frozenset(conf[AUTH].service_token_roles)
        self.routes: WSGIApplication = dispatch.Application(
            Runtime(conf, db, self._notifier, Policy(conf), placement, counts, service_roles, WaitingRooms(threads))
        )
        self._counting = counts.storing_loop(lambda amounts: db.transact(stats.add_counts, amounts))

    def start(self) -> None:
        self._notifier.start()
        self._counting.start()

    def stop(self) -> None:
        self._counting.stop(last_round=True)
        self._notifier.stop()

    def behind_keystone(self) -> WSGIApplication:
        conf = self._conf
        if not session.is_configured(conf, AUTH):
            raise config.error(conf, AUTH, "auth_type", "not set")
        try:
            session.load_auth(conf, AUTH)
            # We leave no refusal to later: a request without a valid token stops here.
            guarded = _Authentication(self.routes, {"oslo_config_config": conf, "delay_auth_decision": "false"})
        except (exceptions.AuthPluginException, cfg.Error) as error:
            raise config.error(conf, AUTH, "auth_type", str(error)) from None
        return self.behind(guarded)

    def behind(self, guarded: WSGIApplication) -> WSGIApplication:
        """`guarded` sets the caller's identity, then calls `routes`."""

        def gate(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            length = environ.get("CONTENT_LENGTH") or "0"
            if not (length.isascii() and length.isdigit() and len(length) <= sys.int_info.default_max_str_digits):
                return _refuse(Invalid("Content-Length: not a number"), environ, start_response)
            if int(length) > decoding.MAX_BODY:
                return _refuse(TooLarge(decoding.TOO_LARGE), environ, start_response, unread=int(length))
            is_public = environ.get("PATH_INFO", "").removesuffix("/") in PUBLIC
            return (self.routes if is_public else guarded)(environ, start_response)

        if self._conf.oslo_middleware.enable_proxy_headers_parsing:
            proxied: WSGIApplication = http_proxy_to_wsgi.HTTPProxyToWSGI(gate, self._conf)
            return proxied
        return gate


def _refuse(error: Error, environ: Any, start_response: StartResponse, unread: int = 0) -> Iterator[bytes]:
    yield from dispatch.failure(error)(environ, start_response)
    # A client that is still sending would get a reset in place of the answer.
    unread = min(unread, MOST_DISCARDED)
    while unread > 0 and (piece := environ["wsgi.input"].read(min(unread, 65536))):
        unread -= len(piece)
