"""The cloud's processes. Each is recorded in a file, so that a later Python process can stop it."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

from tests.cloud.site import CloudError
from tests.cloud.waiting import until

PROGRAMS = Path(__file__).with_name("programs")


class Processes:
    def __init__(self, site):
        self._site = site

    def run(self, *argv, **env):
        """Run a command to its end and return what it printed."""
        argv = [str(word) for word in argv]
        done = subprocess.run(argv, capture_output=True, text=True, env=_environment(env))
        if done.returncode:
            raise CloudError(f"{shlex.join(argv)} failed:\n{(done.stdout + done.stderr)[-4000:]}")
        return done.stdout

    def spawn(self, name, *argv, **env):
        """Start a service in place of any of that name. Its output goes to `site.log(name)`."""
        self.kill(name)
        argv, env = [str(word) for word in argv], {key: str(value) for key, value in env.items()}
        with self._site.log(name).open("ab") as log:
            child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._site.state,
                env=_environment(env),
                start_new_session=True,
            )
        record = {"pid": child.pid, "born": _born(child.pid), "argv": argv, "env": env}
        self._path(name).write_text(json.dumps(record))

    def start(self, name):
        """Start a service again as it was last started."""
        record = self._record(name)
        self.spawn(name, *record["argv"], **record["env"])

    def pid(self, name):
        """None unless the service runs."""
        if not self._path(name).exists():
            return None
        record = self._record(name)
        return record["pid"] if record["born"] and _born(record["pid"]) == record["born"] else None

    def kill(self, name):
        """SIGKILL a service and its workers."""
        if pid := self.pid(name):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            self._await_end(name)

    def terminate(self, name):
        """SIGTERM only the main process, as systemd does with KillMode=mixed."""
        if pid := self.pid(name):
            os.kill(pid, signal.SIGTERM)
            self._await_end(name)

    def forget(self, prefix=""):
        """Kill for good every service whose name starts so."""
        for name in self.names(prefix):
            self.kill(name)
            self._path(name).unlink()

    def names(self, prefix=""):
        return sorted(path.stem for path in self._site.state.glob(f"{prefix}*.process"))

    def until(self, name, ready, seconds=180):
        """Wait for a service to be ready, but not for one that has died."""

        def probe():
            if not self.pid(name):
                raise CloudError(f"{name} ended:\n{self._site.log(name).read_text(errors='replace')[-4000:]}")
            return ready()

        return until(f"{name} (see {self._site.log(name)})", probe, seconds)

    def _await_end(self, name):
        until(f"{name} to end", lambda: not self.pid(name), every=0.02)

    def _path(self, name):
        return self._site.state / f"{name}.process"

    def _record(self, name):
        if not self._path(name).exists():
            raise CloudError(f"no process is named {name}; there are: {', '.join(self.names())}")
        return json.loads(self._path(name).read_text())


def _environment(extra):
    """The caller's own OS_* variables would point these programs at another cloud."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("OS_")}
    direct = ",".join(filter(None, ("127.0.0.1", os.environ.get("no_proxy"))))
    return inherited | {"no_proxy": direct} | {key: str(value) for key, value in extra.items()}


def _born(pid):
    """When a live process started, so that a reused pid is never signalled."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]
