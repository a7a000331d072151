"""Pauses that grow while something keeps failing."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Backoff:
    """The pause is `first` seconds after one failure, and doubles with each further one, up to `longest`."""

    first: float
    longest: float
    # The largest share of a pause that is cut off at random, so that those who failed together do not retry together.
    jitter: float = 0

    def after(self, failures: int) -> float:
        """The pause after this many failures in a row, which is 0 after none."""
        if failures <= 0:
            return 0
        doublings = min(failures - 1, 64)  # a stored count can grow until a power of it no longer fits a float
        return min(self.first * 2.0**doublings, self.longest) * (1 - self.jitter * random.random())

    def pauses(self) -> Iterator[float]:
        """The pauses after the first failure, the second, and so on without end."""
        return map(self.after, itertools.count(1))
