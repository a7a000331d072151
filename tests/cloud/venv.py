"""The virtual environment that every cloud's OpenStack services run from."""

import fcntl
import sys
from pathlib import Path

from tests.cloud.site import HOME
from tests.support.processes import run

ROOT = HOME / "venv"
BIN = ROOT / "bin"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def install():
    """Build it, unless it already matches requirements.txt."""
    HOME.mkdir(parents=True, exist_ok=True)
    installed = ROOT / REQUIREMENTS.name
    with (HOME / "venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if installed.exists() and installed.read_text() == REQUIREMENTS.read_text():
            return
        run(sys.executable, "-m", "venv", ROOT)
        run(BIN / "pip", "install", "--quiet", "uv")
        _add("--requirement", REQUIREMENTS)
        installed.write_text(REQUIREMENTS.read_text())


def uwsgi():
    """The uWSGI program. It is built apart from the rest because it needs a C compiler."""
    if not (BIN / "uwsgi").exists():
        _add("uwsgi>=2.0.28,<2.1")
    return BIN / "uwsgi"


def _add(*requirements):
    run(BIN / "uv", "pip", "install", "--quiet", "--python", BIN / "python", *requirements)
