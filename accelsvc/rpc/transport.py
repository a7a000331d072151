"""The wire format over oslo.messaging. Only reports carry data; everything else is a wake-up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import oslo_messaging as messaging
from oslo_config import cfg
from oslo_messaging._metrics.client import oslo_messaging_metrics

from accelsvc.model.errors import ConfigError, Error, Unavailable
from accelsvc.rpc import wire, wire_v1

EXCHANGE = "accelsvc"
_TOO_OLD = f"the conductor is older than this agent and does not serve RPC {wire.VERSION}; upgrade it first"
FIRST_TIMEOUT = 8


class Bus:
    """One process's connection to the broker. It connects on first use."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        messaging.set_transport_defaults(EXCHANGE)
        # oslo.messaging 18.2 reads these at every call, but registers them only on the global configuration.
        conf.register_opts(oslo_messaging_metrics, "oslo_messaging_metrics")
        try:
            self._transport = messaging.get_rpc_transport(conf)
        except (messaging.DriverLoadFailure, messaging.InvalidTransportURL, ValueError):
            # The library's message would show the password.
            raise ConfigError(
                f"{', '.join(conf.config_file)}: [DEFAULT] transport_url: not a URL such as rabbit://user:pw@host/"
            ) from None
        self._conf, self._timeout = conf, FIRST_TIMEOUT
        # No retries: the sender has a timer of its own, and newer news by then.
        self._conductors, self._agents = (
            messaging.get_rpc_client(self._transport, messaging.Target(topic=topic, version=wire.WAKE_VERSION), retry=0)
            for topic in (wire.CONDUCTOR_TOPIC, wire.AGENT_TOPIC)
        )

    def report(self, report: wire.Report) -> wire.Reply:
        """A conductor may die with the report in hand, so give up early; but a busy one gets more time next."""
        timeout = min(self._timeout, self._conf.rpc_response_timeout)
        self._timeout = 2 * timeout
        # Without `at_least_once`, a report sent before any conductor has made its queue waits out the timeout.
        routed = messaging.TransportOptions(at_least_once=True)
        with _delivering():
            client = self._conductors.prepare(version=wire.VERSION, timeout=timeout, transport_options=routed)
            reply = client.call({}, "report", report=msgspec.to_builtins(report))
        self._timeout = FIRST_TIMEOUT
        return msgspec.convert(reply, wire.Reply)

    def wake_conductor(self) -> None:
        with _delivering():
            self._conductors.cast({}, "wake")

    def wake_agent(self, host: str) -> None:
        with _delivering():
            self._agents.prepare(server=host).cast({}, "wake")

    def conductor_server(self, conductor: wire.Conductor, wake: Callable[[], None]) -> Any:
        return self._server(wire.CONDUCTOR_TOPIC, _Waking(wake), _Reporting(conductor), _ReportingV1(conductor))

    def agent_server(self, wake: Callable[[], None]) -> Any:
        return self._server(wire.AGENT_TOPIC, _Waking(wake))

    def _server(self, topic: str, *endpoints: object) -> Any:
        """An oslo.messaging server. Its `start` blocks for as long as the broker is down."""
        target = messaging.Target(topic=topic, server=self._conf.host)
        return messaging.get_rpc_server(self._transport, target, list(endpoints))


@contextmanager
def _delivering() -> Iterator[None]:
    try:
        yield
    except messaging.exceptions.MessageUndeliverable:
        raise Unavailable("no conductor has connected to the message broker yet") from None
    except messaging.UnsupportedVersion:  # some drivers raise it as it is, and others as a RemoteError
        raise Unavailable(_TOO_OLD) from None
    except messaging.RemoteError as error:  # its own text is the conductor's whole traceback
        if error.exc_type == messaging.UnsupportedVersion.__name__:
            raise Unavailable(_TOO_OLD) from None
        raise Unavailable(f"the conductor failed: {error.value}") from None
    except Exception as error:  # on a first connection, oslo.messaging lets its driver's own errors through
        raise Unavailable(f"no answer through the message broker: {error}") from error


class _Waking:
    target = messaging.Target(version=wire.WAKE_VERSION)

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def wake(self, _context: object) -> None:
        self._wake()


class _Reporting:
    target = messaging.Target(version=wire.VERSION)

    def __init__(self, conductor: wire.Conductor) -> None:
        self._conductor = conductor

    def report(self, _context: object, report: object) -> Any:
        try:
            return msgspec.to_builtins(self._serve(report))
        except (Error, msgspec.ValidationError) as error:
            raise messaging.ExpectedException() from error

    def _serve(self, report: object) -> object:
        return self._conductor.report(msgspec.convert(report, wire.Report))


class _ReportingV1(_Reporting):
    target = messaging.Target(version=wire_v1.VERSION)

    def _serve(self, report: object) -> object:
        return wire_v1.serve(self._conductor, msgspec.convert(report, wire_v1.Report))
