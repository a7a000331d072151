"""Runs `openstack` commands in one long-lived process, as starting the command takes seconds.

Each goes through the command's own `main`, with its plugin discovery, authentication and exit status.
"""

import io
import json
import logging
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any


@dataclass
class Result:
    status: int
    out: str
    err: str


@dataclass(frozen=True)
class OpenStack:
    worker: Any
    environment: dict

    def using(self, **environment):
        return replace(self, environment=environment)

    def without_keystone(self, url):
        return self.using(OS_AUTH_TYPE="none", OS_ENDPOINT=url)

    def run(self, words):
        print(json.dumps([words, self.environment]), file=self.worker.stdin, flush=True)
        return Result(*json.loads(self.worker.stdout.readline()))

    def __call__(self, line):
        return self.run(["accelerator", *shlex.split(line)])

    def ok(self, line):
        result = self(line)
        assert (result.status, result.err) == (0, ""), line
        return result.out

    def json(self, line):
        return json.loads(self.ok(f"{line} -f json"))

    def refusal(self, line):
        """The one line with which the command fails."""
        result = self(line)
        assert (result.status, result.out, result.err.count("\n")) == (1, "", 1), result
        return result.err.strip()


def clean_environment():
    """Without anything that points at a real cloud, or at a proxy."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OS_", "CLIFF_"))}
    return kept | {"no_proxy": "127.0.0.1"}


@contextmanager
def openstack():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", __file__], env=clean_environment(), **pipes) as worker:
        yield OpenStack(worker, {})


def _serve():
    from openstackclient.shell import main
    from osc_lib.clientmanager import ClientCache, ClientManager

    for request in sys.stdin:
        words, environment = json.loads(request)
        os.environ.update(environment)
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            try:
                status = main(words)
            except SystemExit as stop:
                status = stop.code or 0
        # What a new process would not have.
        logging.getLogger().handlers.clear()
        for name, cache in list(vars(ClientManager).items()):
            if isinstance(cache, ClientCache):
                setattr(ClientManager, name, ClientCache(cache.factory))
        for name in environment:
            del os.environ[name]
        print(json.dumps([status, out.getvalue(), err.getvalue()]), flush=True)


if __name__ == "__main__":
    _serve()
