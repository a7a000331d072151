"""Where the plugin installs the Nova driver, and which driver nova-compute then starts with."""

import shlex
from pathlib import Path

import pytest

from tests.devstack.sandbox import read_ini

OURS, STOCK = "accelsvc.LibvirtDriver", "libvirt.LibvirtDriver"


def start_compute(sandbox):
    """The file that nova-compute's unit names, once devstack has written it."""
    (sandbox.root / "nova/nova.conf").write_text(f"[DEFAULT]\ncompute_driver = {STOCK}\n")
    sandbox.run("post-config", "start-compute")
    command = shlex.split(sandbox.units()["devstack@n-cpu.service"]["execstart"])
    return read_ini(Path(command[command.index("--config-file") + 1]))


@pytest.mark.parametrize(
    ("sample", "settings", "driver"),
    [
        ("local.conf", {}, STOCK),
        ("local.conf", {"ACCELSVC_MDEV_SAMPLES": True}, OURS),
        ("local.conf", {"ACCELSVC_NOVA_DRIVER": "yes"}, OURS),
        ("local.conf", {"ACCELSVC_MDEV_SAMPLES": True, "ACCELSVC_NOVA_DRIVER": False}, STOCK),
        ("local.conf.compute", {"ACCELSVC_MDEV_SAMPLES": True}, OURS),
    ],
)
def test_the_driver_follows_the_samples_unless_it_is_chosen(sandbox, sample, settings, driver):
    sandbox.configure(sample, **settings)

    assert start_compute(sandbox)["DEFAULT"]["compute_driver"] == driver


def test_the_driver_gets_credentials_even_where_devstack_gives_none(sandbox):
    sandbox.configure("local.conf.compute", ACCELSVC_NOVA_DRIVER=True, NOVA_USE_SERVICE_TOKEN=False)

    account = start_compute(sandbox)["service_user"]
    assert account["auth_type"] == "password"
    assert account["username"] == "nova"


@pytest.mark.parametrize("file", ["$NOVA_CONF", "$NOVA_CPU_CONF"])
def test_a_compute_driver_in_local_conf_wins(sandbox, file):
    mine = f"[[post-config|{file}]]\n[DEFAULT]\ncompute_driver = mine.Driver\n"
    sandbox.configure(more=mine, ACCELSVC_MDEV_SAMPLES=True)

    assert start_compute(sandbox)["DEFAULT"]["compute_driver"] == "mine.Driver"


def test_another_hypervisor_keeps_its_driver(sandbox):
    sandbox.configure(VIRT_DRIVER="fake", ACCELSVC_MDEV_SAMPLES=True)
    (sandbox.root / "nova/nova.conf").write_text("[DEFAULT]\ncompute_driver = fake.FakeDriver\n")
    sandbox.run("post-config")

    assert read_ini(sandbox.root / "nova/nova.conf")["DEFAULT"]["compute_driver"] == "fake.FakeDriver"


@pytest.mark.parametrize(
    ("sample", "settings", "installed"),
    [
        ("local.conf", {}, True),
        ("local.conf.compute", {}, True),
        ("local.conf", {"VIRT_DRIVER": "fake"}, False),
        ("local.conf", {"ENABLED_SERVICES": "key,mysql,rabbit,n-api,n-cond,n-sch"}, False),
    ],
)
def test_only_a_libvirt_compute_installs_the_driver(sandbox, sample, settings, installed):
    sandbox.record_pip()
    sandbox.configure(sample, OFFLINE=False, **settings)
    sandbox.run("install")

    packages = [line.split()[-1] for line in sandbox.log("pip")]
    assert (str(sandbox.dest / "accelsvc/nova-driver") in packages) is installed
