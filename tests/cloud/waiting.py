"""The tests' poller, with what is waited for first, as the cloud's waits are long and their failures need a name."""

from tests.support import waiting


def until(what, probe, seconds=120, every=0.2):
    return waiting.until(probe, seconds, what, every)
