"""What each command says to --help and to a bad accelsvc.conf."""

import re
import socket

import pytest

from tests.failures.deployment import merged
from tests.support import processes
from tests.support.rig import write_conf

COMMANDS = {"api": [], "conductor": [], "agent": [], "manage": ["db", "sync"]}


def run(command, *arguments):
    return processes.run(processes.BIN / f"accelsvc-{command}", *arguments, check=False, timeout=60)


def complaint(command, conf_file):
    done = run(command, "--config-file", conf_file, *COMMANDS[command])
    assert done.returncode == 2, done.stdout + done.stderr
    assert done.stderr.count("\n") == 1, done.stdout + done.stderr
    assert done.stderr.startswith(f"accelsvc-{command}: ")
    assert not re.search("secret|Traceback", done.stdout + done.stderr)  # the log goes to stdout
    return done.stderr


@pytest.mark.parametrize("command", [*COMMANDS, "standalone"])
def test_help(command):
    done = run(command, "--help")
    assert done.returncode == 0
    assert done.stderr == ""
    assert done.stdout.startswith(f"usage: accelsvc-{command}")


@pytest.mark.parametrize(
    ("command", "content", "cause"),
    [
        ("api", None, "accelsvc.conf"),
        ("conductor", b"[database]\nconnection secret\n", "line 2"),
        ("agent", "[agent]\n".encode("utf-16"), "not a UTF-8 text file"),
        ("manage", b"[database]\n", "[database] connection: not set"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, command, content, cause):
    if content:
        (tmp_path / "accelsvc.conf").write_bytes(content)
    assert cause in complaint(command, tmp_path / "accelsvc.conf")


@pytest.mark.parametrize(
    ("command", "section", "option", "value"),
    [
        ("api", "api", "workers", "many"),
        ("api", "keystone_authtoken", "auth_type", "pasword"),
        ("api", "DEFAULT", "transport_url", "rabit://user:secret@127.0.0.1/"),
        ("conductor", "conductor", "verify_intervall", "5"),
        ("conductor", "database", "connection", "mysql:user:secret"),
        ("conductor", "DEFAULT", "transport_url", "rabbit://user:secret@127.0.0.1:port/"),
        ("agent", "agent", "report_interval", "nan"),
        ("agent", "DEFAULT", "transport_url", "user:secret@127.0.0.1"),
    ],
)
def test_a_bad_option_is_named(cloud, tmp_path, command, section, option, value):
    conf_file = write_conf(tmp_path / "accelsvc.conf", merged(cloud.sections, {section: {option: value}}))
    assert f"{conf_file}: [{section}] {option}: " in complaint(command, conf_file)


@pytest.mark.parametrize(("command", "option"), [("api", "port"), ("conductor", "metrics_port")])
def test_a_port_that_is_taken(cloud, tmp_path, command, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        sections = merged(cloud.sections, {command: {option: taken.getsockname()[1]}})
        assert f"{option}: cannot listen" in complaint(command, write_conf(tmp_path / "accelsvc.conf", sections))


@pytest.mark.parametrize("command", ["conductor", "agent"])
def test_the_queue_manager_without_a_folder_for_its_lock(cloud, tmp_path, command):
    for lock_path, cause in (("", "not set"), (tmp_path / "accelsvc.conf" / "locks", "cannot write")):
        changes = {"oslo_messaging_rabbit": {"use_queue_manager": True}, "oslo_concurrency": {"lock_path": lock_path}}
        conf_file = write_conf(tmp_path / "accelsvc.conf", merged(cloud.sections, changes))
        assert f"[oslo_concurrency] lock_path: {cause}" in complaint(command, conf_file)


def test_a_database_that_was_never_synced(cloud, tmp_path):
    sections = merged(cloud.sections, {"database": {"connection": f"sqlite:///{tmp_path}/empty.sqlite"}})
    assert "run accelsvc-manage db sync" in complaint("conductor", write_conf(tmp_path / "accelsvc.conf", sections))
