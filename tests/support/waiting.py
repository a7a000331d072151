"""Waiting for a condition."""

import time
from http.client import HTTPException

from accelsvc.common.backoff import Backoff


def until(probe, seconds=120, what="the condition", every=0.1):
    """The first true result of `probe`, which is called at least `every` so many seconds.

    A failed assertion, or a server that does not answer, counts as "not yet". Any other error ends the wait.
    """
    __tracebackhide__ = True
    deadline, pauses = time.monotonic() + seconds, Backoff(first=0.01, longest=every).pauses()
    while True:
        failure = None
        try:
            if result := probe():
                return result
        except (AssertionError, OSError, HTTPException) as error:
            result = failure = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}; last saw {result!r}") from failure
        time.sleep(next(pauses))
