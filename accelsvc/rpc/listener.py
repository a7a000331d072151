"""Keeps an RPC server listening, or ends the service, so that none stays up without hearing anything."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import oslo_messaging as messaging

from accelsvc.common.backoff import Backoff
from accelsvc.model.errors import Unavailable

LOG = logging.getLogger(__name__)
START_ATTEMPTS = 5
START_PAUSES = Backoff(first=1, longest=8)
MAX_UNHEARD_PINGS = 5
# Until the server has started. That many pings outlast the 30 s that oslo.messaging may wait before it reconnects.
STARTING_PING_INTERVAL = 10


class Listener:
    """While the broker is down, oslo.messaging waits for it and reconnects. This sees to the two other failures.

    The server's `start` may raise, as on a wrong password. Or the server gets nothing from a broker that is up, as
    when that refuses its queues, which oslo.messaging goes on declaring for ever.
    """

    def __init__(
        self, make_server: Callable[[messaging.Serializer], Any], ping: Callable[[], None], ping_interval: float
    ) -> None:
        """`ping` sends this server a message. It is called after each `ping_interval` seconds in which none came."""
        self._make_server, self._ping, self._ping_interval = make_server, ping, ping_interval
        self._server: Any = None
        self._heard, self._stopping = threading.Event(), threading.Event()

    def start(self, on_failure: Callable[[Unavailable], None], on_listening: Callable[[], None] = lambda: None) -> None:
        """Returns at once, as a service has work to do even while the broker is down."""

        def run(work: Callable[[], None]) -> None:
            try:
                work()
            except Unavailable as error:
                on_failure(Unavailable(f"{error}; check transport_url, [oslo_messaging_rabbit] and the log"))

        for work in (lambda: self._listen(on_listening), self._watch):
            threading.Thread(target=run, args=(work,), name="rpc", daemon=True).start()

    def stop(self) -> None:
        """Finish the messages in hand. This blocks while the broker is down."""
        self._stopping.set()
        if self._server:
            self._server.stop()
            self._server.wait()

    def _listen(self, on_listening: Callable[[], None]) -> None:
        for attempt in range(1, START_ATTEMPTS + 1):
            try:
                server = self._make_server(_NoticingSerializer(self._heard))
                server.start()
            except Exception as error:  # oslo.messaging lets its driver's own errors through
                cause = f"cannot listen on the message broker: {' '.join(str(error).split())}"
                if attempt == START_ATTEMPTS:
                    raise Unavailable(cause) from error
                LOG.warning("Trying again: %s", cause)
                if self._stopping.wait(START_PAUSES.after(attempt)):
                    return
            else:
                self._server = server
                LOG.info("Listening on the message broker")
                on_listening()
                return

    def _watch(self) -> None:
        unheard = 0
        starting_interval = min(self._ping_interval, STARTING_PING_INTERVAL)
        while not self._stopping.wait(self._ping_interval if self._server else starting_interval):
            if self._heard.is_set():
                self._heard.clear()
                unheard = 0
            elif unheard == MAX_UNHEARD_PINGS:
                raise Unavailable("the message broker takes messages for this service, but none of them arrives")
            else:
                try:
                    self._ping()
                    unheard += 1
                except Unavailable:  # the broker is down, which a restart would not mend
                    unheard = 0


class _NoticingSerializer(messaging.NoOpSerializer):  # type: ignore[misc]
    """A serializer is the one hook that oslo.messaging calls for every message."""

    def __init__(self, heard: threading.Event) -> None:
        self._heard = heard

    def deserialize_context(self, ctxt: Any) -> Any:
        self._heard.set()
        return ctxt
