"""Requests that wait, for a host or for another service, get only a share of the server's threads.

The other threads stay free for the requests that end such waits, such as Nova's DELETE.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from accelsvc.common.backoff import Backoff
from accelsvc.model.errors import Error, TooManyWaiting

T = TypeVar("T")
_BACKOFF = Backoff(first=0.02, longest=0.25)
# The more requests wait, the less often each retries, so that together they keep to this rate.
RETRIES_PER_SECOND = 50


class WaitingRoom:
    """The requests of one process that wait for one kind of thing."""

    def __init__(self, awaited: str, limit: int) -> None:
        self._awaited, self._limit = awaited, limit
        self._waiting = 0
        self._count_lock, self._retry_lock = threading.Lock(), threading.Lock()

    @contextmanager
    def enter(self) -> Iterator[None]:
        """Count the calling request as waiting, or refuse it at once if the room is full."""
        with self._count_lock:
            if self._waiting >= self._limit:
                raise TooManyWaiting(f"too many requests are waiting for {self._awaited} ({self._limit}); try again")
            self._waiting += 1
        try:
            yield
        finally:
            with self._count_lock:
                self._waiting -= 1

    def retry(self, attempt: Callable[[], T], not_yet: type[Error], seconds: float) -> T:
        """Call `attempt` until it stops raising `not_yet`. After `seconds`, that error goes to the caller.

        A request whose first attempt succeeds never enters the room. Call this outside any transaction, so that
        a waiting request holds no database connection.
        """
        deadline = time.monotonic() + seconds
        try:
            return attempt()
        except not_yet as error:
            refusal = error
        with self.enter():
            pauses = _BACKOFF.pauses()
            while (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, max(next(pauses), self._waiting / RETRIES_PER_SECOND)))
                try:
                    # One at a time: requests that came together must not take all the database connections together.
                    with self._retry_lock:
                        return attempt()
                except not_yet as error:
                    refusal = error
        raise refusal


class WaitingRooms:
    """A room for each kind, so that readers who ask a slow Placement cannot crowd out Nova's binds."""

    def __init__(self, threads: int) -> None:
        self.for_host = WaitingRoom("a host", max(1, threads // 2))
        self.for_placement = WaitingRoom("Placement", max(1, threads // 4))
