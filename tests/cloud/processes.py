"""The cloud's processes, by name. Their records are on disk, so that a later Python process can stop them."""

from pathlib import Path

from tests.cloud.site import CloudError
from tests.support.processes import Process, run

PROGRAMS = Path(__file__).with_name("programs")


class Processes:
    def __init__(self, site):
        self._site = site

    def run(self, *argv, **env):
        """Run a command to its end and return what it printed."""
        return run(*argv, env=env).stdout

    def spawn(self, name, *argv, **env):
        """Start a service in place of any of that name. Its output goes to `site.log(name)`."""
        self.kill(name)
        Process(self._site.log(name), argv, env=env, cwd=self._site.state).launch()

    def start(self, name):
        """Start a service again as it was last started."""
        self.kill(name)
        self._named(name).launch()

    def pid(self, name):
        """None unless the service runs."""
        process = Process.recorded(self._site.log(name))
        return process and process.pid

    def kill(self, name):
        if self.pid(name):
            self._named(name).kill()

    def terminate(self, name):
        if self.pid(name):
            self._named(name).terminate()

    def forget(self, prefix=""):
        """Kill for good every service whose name starts so."""
        for name in self.names(prefix):
            self.kill(name)
            (self._site.state / f"{name}.process").unlink()

    def names(self, prefix=""):
        return sorted(path.stem for path in self._site.state.glob(f"{prefix}*.process"))

    def until(self, name, ready, seconds=180):
        return self._named(name).until(ready, seconds)

    def _named(self, name):
        if not (process := Process.recorded(self._site.log(name))):
            raise CloudError(f"no process is named {name}; there are: {', '.join(self.names())}")
        return process
