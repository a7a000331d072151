"""A copy of devstack that has the plugin enabled, and that writes only below one folder."""

import configparser
import getpass
import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]
BIN = Path(__file__).with_name("bin")


def read_ini(path):
    parser = configparser.RawConfigParser(default_section="", strict=False)
    parser.read_string(path.read_text())
    return {name: dict(parser[name]) for name in parser.sections()}


def write_script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{command} "$@"\n')
    path.chmod(0o755)
    return path


class Sandbox:
    def __init__(self, root, devstack):
        self.root, self.etc, self.dest = root, root / "etc", root / "stack"
        self.env = {"SANDBOX": str(root), "PATH": f"{BIN}:{root / 'bin'}:{os.environ['PATH']}"}
        shutil.copytree(devstack, root / "devstack", ignore=_not_devstacks_own, symlinks=True)
        # What enable_plugin would clone.
        ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "tests")
        shutil.copytree(PROJECT, self.dest / "accelsvc", ignore=ignored)
        for folder in ("apache", "nova", "sys/bus/pci/devices"):
            (root / folder).mkdir(parents=True)
        write_script(self.dest / "requirements/.venv/bin/edit-constraints", "true")
        (self.dest / "requirements/global-requirements.txt").write_text("python-cyborgclient\n")

    def configure(self, sample="local.conf", more="", **settings):
        """Write local.conf: the sample, then `settings`, then the meta-sections in `more`."""
        confined = {
            "DATA_DIR": self.dest / "data",
            "STACK_USER": getpass.getuser(),
            "HOST_IP": "127.0.0.1",
            "HOST_IPV6": "::1",
            "OFFLINE": True,
            "DEVSTACK_PARALLEL": False,  # a task that no later phase waits for would never end
            "APACHE_CONF_DIR": self.root / "apache",
            "ACCELSVC_CONF_DIR": self.etc,
            "ACCELSVC_BIN_DIR": Path(sys.executable).parent,
        }
        lines = [f"{name}='{value}'" for name, value in (confined | settings).items()]
        sysfs = f"[[post-config|$ACCELSVC_AGENT_CONF]]\n[agent]\nsysfs_root = {self.root / 'sys'}"
        text = (PROJECT / "devstack/samples" / sample).read_text()
        text = text.replace("\nenable_plugin", f"\nDEST={self.dest}\nenable_plugin")
        (self.root / "devstack/local.conf").write_text("\n".join([text, *lines, sysfs, more, ""]))

    def attempt(self, *phases):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("OS_")}
        return subprocess.run(
            [BIN / "phases", *phases],
            env=inherited | self.env,
            cwd=self.root,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=900,
        )

    def run(self, *phases):
        done = self.attempt(*phases)
        assert done.returncode == 0, done.stdout[-6000:]
        return done.stdout

    def log(self, name):
        return (self.root / f"{name}.log").read_text().splitlines()

    def record_pip(self):
        """With OFFLINE=False, what devstack would install goes to the log "pip"."""
        write_script(self.dest / "data/venv/bin/pip", f"echo >> {self.root / 'pip.log'}")

    def units(self):
        return {path.name: read_ini(path)["Service"] for path in self.root.glob("systemd/*")}


def _not_devstacks_own(_folder, names):
    """A used checkout has its owner's settings, which would win over ours."""
    return [name for name in names if name.startswith(".") or name in ("localrc", "local.conf")]
