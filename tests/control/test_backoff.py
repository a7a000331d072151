import random
from itertools import islice

from accelsvc.common.backoff import Backoff


def test_pauses_double_up_to_the_longest():
    assert list(islice(Backoff(0.5, 3).pauses(), 5)) == [0.5, 1, 2, 3, 3]


def test_no_failure_needs_no_pause():
    assert Backoff(0.5, 3).after(0) == 0


def test_any_count_of_failures_has_a_pause():
    assert Backoff(0.5, 3).after(2**31) == 3


def test_jitter_only_shortens_a_pause_and_by_no_more_than_its_share():
    random.seed(1)
    pauses = [Backoff(1, 8, jitter=0.25).after(9) for _ in range(200)]
    assert 6 <= min(pauses) < 6.2
    assert 7.8 < max(pauses) <= 8
