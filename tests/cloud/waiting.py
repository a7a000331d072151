"""Waiting for a condition."""

import time


def until(what, probe, seconds=120, every=0.2):
    """The first true result of `probe`. A server that does not answer yet counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if last := probe():
                return last
        except OSError as error:
            last = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}; last saw {last!r}")
        time.sleep(every)
