"""What the real-kernel suite cannot stage: NVIDIA's driver, and an mdevctl that fails."""

import pytest

from accelsvc.drivers import definitions, privileged, removal
from accelsvc.drivers.base import NotClean
from accelsvc.drivers.sysfs import Sysfs

CARD = "0000:3b:00.0"


@pytest.fixture
def vgpu(host, tmp_path, monkeypatch):
    """A defined vGPU in a tree that passes for /sys, the steps taken, and those that are to fail."""
    host.t4(CARD)
    uuid = host.add_mdev(CARD, "nvidia-231")
    (host.path(CARD) / uuid / "nvidia").mkdir()
    host.write(tmp_path / "mdevctl.d", {f"{CARD}/{uuid}": "{}"})
    effects = {
        "undefine": (tmp_path / "mdevctl.d" / CARD / uuid).unlink,
        "stop": lambda: host.remove_mdev(uuid),
    }
    steps, failing = [], []

    def run(entrypoint, action, *_):
        if entrypoint is privileged.is_group_open:
            return False
        steps.append(action)
        if action not in failing:
            effects[action]()
        return ""

    monkeypatch.setattr(privileged, "run", run)
    monkeypatch.setattr(definitions, "DIRECTORY", tmp_path / "mdevctl.d")
    monkeypatch.setattr(definitions, "are_visible", lambda: True)
    monkeypatch.setattr(removal, "time", type("Clock", (), {"sleep": lambda _: steps.append("grace")}))
    sysfs = Sysfs(host.root)
    sysfs.is_live = True
    return lambda: removal.remove(sysfs, CARD, uuid), steps, failing


def test_a_vgpu_is_undefined_then_given_a_grace_then_stopped_and_gone_is_success(vgpu):
    remove, steps, _ = vgpu
    remove()
    remove()
    assert steps == ["undefine", "grace", "stop"]


@pytest.mark.parametrize("step", ["undefine", "stop"])
def test_mdevctls_silence_proves_nothing(vgpu, step):
    remove, steps, failing = vgpu
    failing.append(step)
    with pytest.raises(NotClean, match=f"did not {step}"):
        remove()
    assert steps[-1] == step
    failing.clear()
    remove()


@pytest.mark.parametrize(
    ("entrypoint", "arguments"),
    [
        (privileged.mdevctl, ("list", "00000000-0000-4000-8000-000000000001")),
        (privileged.mdevctl, ("stop", "--help")),
        (privileged.set_vgpu_type, ("no-such-address", 1)),
    ],
)
def test_the_privileged_side_checks_its_arguments(monkeypatch, entrypoint, arguments):
    monkeypatch.setattr(privileged.context, "client_mode", False)
    with pytest.raises(ValueError, match="refusing"):
        entrypoint(*arguments)
