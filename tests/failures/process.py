"""A program that a test may kill, freeze and start again."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.servers import eventually, missing


def program(name, *folders):
    return shutil.which(name, path=os.pathsep.join([*folders, *os.get_exec_path()])) or missing(f"no {name}")


def listens(port):
    socket.create_connection(("127.0.0.1", port), timeout=5).close()
    return True


class Process:
    """It has a process group of its own, so that its workers end with it."""

    def __init__(self, log, argv, ready, env=None):
        self._log, self._argv, self._ready = log, list(map(str, argv)), ready
        self._env = {key: value for key, value in os.environ.items() if not key.startswith("OS_")}
        self._env |= {"no_proxy": "127.0.0.1"} | {key: str(value) for key, value in (env or {}).items()}
        self.child, self._log_start = None, 0

    @property
    def running(self):
        return self.child is not None and self.child.poll() is None

    @property
    def log(self):
        """Since it was last started."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def launch(self):
        if not self.running:
            with self._log.open("ab") as log:
                self._log_start = log.tell()
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.child = subprocess.Popen(self._argv, env=self._env, start_new_session=True, **streams)
        return self

    def start(self):
        self.launch()
        eventually(lambda: not self.running or self._ready(), 120)
        assert self.running, f"{self._argv[0]} ended:\n{self.log[-3000:]}"
        return self

    def kill(self):
        if self.running:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()

    def signal(self, number):
        """To the main process only."""
        self.child.send_signal(number)

    def terminate(self):
        """Returns its exit status. systemd would wait for 90 s."""
        self.signal(signal.SIGTERM)
        return self.child.wait(60)

    def workers(self):
        pid = self.child.pid
        return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    @contextmanager
    def down(self):
        self.kill()
        yield
        self.start()

    @contextmanager
    def frozen(self):
        """Its connections stay open and new ones are accepted, but nothing is answered."""
        os.killpg(self.child.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.child.pid, signal.SIGCONT)
