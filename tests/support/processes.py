"""Running programs: to their end, or as a service that a test may kill, freeze and start again."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import until

BIN = Path(sys.executable).parent


class ProgramFailed(Exception):
    pass


def environment(extra=None):
    """Ours, without what would point a program at a real cloud or at a proxy for loopback."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("OS_", "CLIFF_"))}
    direct = ",".join(filter(None, ("127.0.0.1", os.environ.get("no_proxy"))))
    return inherited | {"no_proxy": direct} | {key: str(value) for key, value in (extra or {}).items()}


def run(*argv, env=None, cwd=None, check=True, timeout=None):
    """Run a command to its end. Returns its `returncode`, `stdout` and `stderr`."""
    argv = list(map(str, argv))
    done = subprocess.run(
        argv, env=environment(env), cwd=cwd, timeout=timeout, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if check and done.returncode:
        raise ProgramFailed(f"{shlex.join(argv)} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return done


class Process:
    """A service in a process group of its own, so that its workers end with it. `with` starts it and kills it.

    It is recorded in a file beside its log, so that a later Python process can find it with `recorded`.
    """

    def __init__(self, log_file, argv, ready=lambda: True, env=None, cwd=None):
        self.log_file, self._ready = log_file, ready
        self._command = {
            "argv": list(map(str, argv)),
            "env": {key: str(value) for key, value in (env or {}).items()},
            "cwd": cwd and str(cwd),
        }
        self._identity = None  # its pid, and when that pid was started
        self._log_start = 0
        self.child = None  # the Popen, if this Python process started it

    @classmethod
    def recorded(cls, log_file):
        """The one that last wrote to this log, or None."""
        try:
            record = json.loads(log_file.with_suffix(".process").read_text())
        except FileNotFoundError:
            return None
        process = cls(log_file, record["argv"], env=record["env"], cwd=record.get("cwd"))
        process._identity, process._log_start = (record["pid"], record["born"]), record.get("log_start", 0)
        return process

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()

    @property
    def pid(self):
        """None unless it runs."""
        pid, started = self._identity or (None, None)
        return pid if started and _start_time(pid) == started else None

    @property
    def running(self):
        return self.pid is not None

    @property
    def log(self):
        """What it has written since it was last started."""
        return self.log_file.read_bytes()[self._log_start :].decode(errors="replace")

    def launch(self):
        """Start it unless it runs, and do not wait."""
        if not self.running:
            with self.log_file.open("ab") as log:
                self._log_start = log.tell()
                self.child = subprocess.Popen(
                    self._command["argv"],
                    env=environment(self._command["env"]),
                    cwd=self._command["cwd"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self._identity = self.child.pid, _start_time(self.child.pid)
            record = self._command | {"pid": self.child.pid, "born": self._identity[1], "log_start": self._log_start}
            self.log_file.with_suffix(".process").write_text(json.dumps(record))
        return self

    def start(self):
        self.launch().until(self._ready)
        return self

    def until(self, ready, seconds=180):
        """Wait for something that it does, but not once it has died."""

        def probe():
            if not self.running:
                raise ProgramFailed(f"{self.log_file.stem} ended:\n{self.log[-4000:]}")
            return ready()

        return until(probe, seconds, f"{self.log_file.stem} (see {self.log_file})")

    def signal(self, number):
        """To the main process only."""
        os.kill(self._running_pid(), number)

    def wait(self, seconds=60):
        """Wait for it to end. Returns its exit status, if this Python process started it."""
        until(lambda: not self.running, seconds, f"{self.log_file.stem} to end", every=0.02)
        return self.child and self.child.wait()

    def terminate(self):
        """SIGTERM only the main process, as systemd does with KillMode=mixed. Returns its exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        """SIGKILL it and its workers."""
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            self.wait()

    def workers(self):
        pid = self._running_pid()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        # Python's multiprocessing has one more child, which serves nothing.
        return {int(child) for child in children if b"resource_tracker" not in _command_line(child)}

    @contextmanager
    def down(self):
        self.kill()
        yield
        self.start()

    @contextmanager
    def frozen(self):
        """Its connections stay open and new ones are accepted, but nothing is answered."""
        os.killpg(pid := self._running_pid(), signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(pid, signal.SIGCONT)

    def _running_pid(self):
        pid = self.pid
        assert pid, f"{self.log_file.stem} does not run"
        return pid


def start_all(*processes):
    """Side by side."""
    for process in processes:
        process.launch()
    for process in processes:
        process.start()


def _command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def _start_time(pid):
    """None for a process that has ended. With this, a pid that another process has taken is never signalled."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    state, threads, started = fields[0], fields[17], fields[19]
    return None if state == "Z" and threads == "1" else started  # its ports are open until its last thread ends
