import pytest

from accelsvc.agent import tasks
from tests.host import agents, trees


@pytest.fixture
def host(tmp_path):
    return trees.Host(tmp_path / "sys")


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A snapshot by name, unpacked once. A test that changes a tree uses `trees.snapshot` instead."""
    unpacked = {}

    def unpack(name):
        if name not in unpacked:
            unpacked[name] = trees.snapshot(name, tmp_path_factory.mktemp(name) / "sys")
        return unpacked[name]

    return unpack


@pytest.fixture
def rig(host, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "STUCK_AFTER", 0.2)
    rig = agents.Rig(tmp_path)
    yield rig
    rig.stop()
