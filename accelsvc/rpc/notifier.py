"""Sends wake-ups and notifications from threads of its own, so that nobody waits for the broker."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import msgspec
import oslo_messaging as messaging
from oslo_config import cfg

from accelsvc.common import context
from accelsvc.common.service import Loop

MAX_WAITING = 10_000  # notifications; the oldest give way while the broker is down


class Waker(Protocol):
    def wake_conductor(self) -> None: ...

    def wake_agent(self, host: str) -> None: ...


class _Notification(NamedTuple):
    request_id: str | None
    event_type: str
    payload: Any


class Notifier:
    """Any message may be lost. The work that a wake-up points to is in the database, and a timer finds it there."""

    def __init__(self, conf: cfg.ConfigOpts, waker: Waker, service: str) -> None:
        self._waker = waker
        self._lock = threading.Lock()
        self._conductor_to_wake = False
        self._agents_to_wake: set[str] = set()
        self._unsent: deque[_Notification] = deque(maxlen=MAX_WAITING)
        self._publisher = _publisher(conf, f"{service}:{conf.host}")
        self.notifies = self._publisher is not None
        self._waking = Loop("wake-ups", self._send_wake_ups, None, spacing=0.02)
        self._notifying = Loop("notifications", self._send_notifications, None)

    def start(self) -> None:
        self._waking.start()
        self._notifying.start()

    def stop(self) -> None:
        self._waking.stop(timeout=1, last_round=True)
        self._notifying.stop(timeout=2, last_round=True)

    def wake(self, conductor: bool = True, agents: Iterable[str] = ()) -> None:
        with self._lock:
            self._conductor_to_wake |= conductor
            self._agents_to_wake.update(agents)
        self._waking.wake()

    def notify(self, event: str, payload: Mapping[str, object]) -> None:
        if self.notifies:
            self._unsent.append(
                _Notification(context.request_id(), f"accelerator.{event}", msgspec.to_builtins(payload))
            )
            self._notifying.wake()

    def _send_wake_ups(self) -> None:
        with self._lock:
            conductor, self._conductor_to_wake = self._conductor_to_wake, False
            agents, self._agents_to_wake = self._agents_to_wake, set()
        if conductor:
            self._waker.wake_conductor()
        for host in agents:
            self._waker.wake_agent(host)

    def _send_notifications(self) -> None:
        while self._unsent:
            oldest = self._unsent.popleft()
            self._publisher.info({"request_id": oldest.request_id}, oldest.event_type, oldest.payload)


def _publisher(conf: cfg.ConfigOpts, publisher: str) -> Any:
    """None if notifications are off."""
    notifier = messaging.Notifier(messaging.get_notification_transport(conf), publisher)
    return notifier if set(conf.oslo_messaging_notifications.driver) - {"noop"} else None
