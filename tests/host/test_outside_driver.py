"""The package in doc/writing-a-driver.rst, installed beside accelsvc."""

import json
import os
import re
import subprocess
import sys
import textwrap
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from accelsvc.drivers.fake import FakeDriver
from accelsvc.drivers.nvidia import NvidiaDriver
from accelsvc.model.inventory import Health, Offer, Place
from tests.host.scans import scan

PAGE = Path(__file__).parents[2] / "doc/writing-a-driver.rst"
MANAGE = Path(sys.executable).with_name("accelsvc-manage")


def test_the_documented_package_serves_as_a_driver(tmp_path, host):
    for name, body in re.findall(r"^``(\S+)``::\n((?:\n|    .*\n)+)", PAGE.read_text(), re.MULTILINE):
        (tmp_path / name).write_text(textwrap.dedent(body))
    # What an installer would write, without the network that it would want for a build.
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "accelsvc_shelf-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0\n")
    ((group, points),) = project["entry-points"].items()
    (metadata / "entry_points.txt").write_text(f"[{group}]\nshelf = {points['shelf']}\n")

    arguments = ["--sysfs-root", host.root, "--device-config", "devices.yaml", "-f", "json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    output = subprocess.check_output([MANAGE, "scan", "--host", "a", *arguments], env=environment, cwd=tmp_path)
    (device,) = json.loads(output)["devices"]
    assert (device["driver"], device["address"]) == ("shelf", "shelf-a")
    assert [place["key"] for place in device["places"]] == ["bay-3", "bay-1", "bay-2"]
    assert (device["offers"][0]["total"], device["offers"][0]["traits"]) == (
        2,
        ["CUSTOM_SHELF", "CUSTOM_LAB"],
    )


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"places": (Place("a", {}), Place("a", {}))}, "same key"),
        ({"places": (Place("a" * 65, {}),)}, "1 to 64"),
        ({"places": tuple(Place(str(n), {}) for n in range(4097))}, "limit is 4096"),
        ({"places": (Place("a", {"bus": 3}),)}, "Expected `str`"),
        ({"offers": (Offer("gpu", "PCI", 1),)}, "not a resource class"),
        ({"offers": (Offer("PGPU", "PCI", 1, traits=("OWNER_NOVA",)),)}, "not a trait"),
        ({"health": Health.BLOCKED}, "without a reason"),
    ],
)
def test_a_drivers_mistake_stays_out_of_the_report(host, monkeypatch, mistake, cause):
    host.t4("0000:3b:00.0")
    describe = FakeDriver.describe
    monkeypatch.setattr(FakeDriver, "describe", lambda *arguments: replace(describe(*arguments), **mistake))
    found = scan(host, "driver: fake", "driver: nvidia")
    assert ([d.address for d in found.devices], found.failed_addresses) == (["0000:3b:00.0"], ["fake"])
    assert cause in found.problems[0]


def test_the_card_of_a_failed_driver_does_not_fall_to_a_later_rule(host, monkeypatch):
    host.t4("0000:3b:00.0")
    host.function("0000:5e:00.0", "10ee", "5004", "120000")
    monkeypatch.setattr(NvidiaDriver, "discover", lambda self: 1 / 0)
    found = scan(host, "driver: nvidia, match: {product_id: 1eb8}, type: T4-2Q", "driver: pci, match: {address: '*'}")
    assert [device.address for device in found.devices] == ["0000:5e:00.0"]
    assert (found.failed_drivers, found.failed_addresses) == (["nvidia"], ["0000:3b:00.0"])
