"""What the real-kernel suite cannot stage: NVIDIA's driver, and an mdevctl that fails."""

import re
from pathlib import Path

import pytest

from accelsvc.drivers import privileged, registry
from accelsvc.drivers.base import Host, NotClean
from accelsvc.drivers.kernel import definitions
from accelsvc.drivers.kernel.sysfs import Sysfs
from accelsvc.drivers.nvidia.privileged import set_vgpu_type
from accelsvc.drivers.shared import removal
from accelsvc.model.inventory import Cleanup

CARD = "0000:3b:00.0"


@pytest.fixture(params=["nvidia", "mdev"])
def vgpu(request, host, tmp_path, monkeypatch):
    """A defined vGPU in a tree that passes for /sys, the steps taken, and those that are to fail."""
    host.t4(CARD)
    uuid = host.add_mdev(CARD, "nvidia-231")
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
    monkeypatch.setattr(removal, "time", type("Clock", (), {"sleep": lambda time: time and steps.append("grace")}))
    driver = registry.load(request.param)(Host("gpu-01", host.root, tmp_path))
    monkeypatch.setattr(Sysfs, "is_live", property(lambda _: True, lambda *_: None), raising=False)
    return lambda: driver.clean(Cleanup(uuid, request.param, CARD, CARD, "MDEV")), steps, failing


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
        (set_vgpu_type, ("no-such-address", 1)),
    ],
)
def test_the_privileged_side_checks_its_arguments(monkeypatch, entrypoint, arguments):
    monkeypatch.setattr(privileged.context, "client_mode", False)
    with pytest.raises(ValueError, match="refusing"):
        entrypoint(*arguments)


def test_the_helper_is_started_as_the_shipped_sudoers_file_allows():
    *_, helper, option, context, socket_option, path = privileged.context.helper_command("/tmp/tmpa_1/privsep.sock")
    allowed = (Path(__file__).parents[2] / "etc/accelsvc.sudoers").read_text().rpartition("/privsep-helper ")[2]
    assert Path(helper).name == "privsep-helper"
    assert re.fullmatch(allowed.strip(), f"{option} {context} {socket_option} {path}")
