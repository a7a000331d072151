import shutil
import sys
from pathlib import Path

import pytest

from tests.devstack.sandbox import BIN, PROJECT
from tests.support.processes import run

TOOLS = Path(sys.executable).parent
PLUGIN = PROJECT / "devstack"
SCRIPTS = [PLUGIN / "plugin.sh", PLUGIN / "settings", *PLUGIN.glob("lib/*"), *BIN.iterdir()]


def findings(*command):
    done = run(*command, cwd=PROJECT, check=False)
    return done.returncode, done.stdout + done.stderr


def test_shellcheck():
    assert findings(TOOLS / "shellcheck", "--external-sources", *SCRIPTS) == (0, "")


def test_bashate():
    # E006 is the line length, which devstack itself does not enforce.
    assert findings(TOOLS / "bashate", "--ignore", "E006", *SCRIPTS) == (0, "")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
@pytest.mark.parametrize("unit", sorted(PROJECT.glob("etc/systemd/*.service")), ids=lambda path: path.name)
def test_systemd_accepts_the_unit(unit, tmp_path):
    # It also checks that each command exists, so point the unit at this installation.
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace("/opt/accelsvc/bin", str(TOOLS)))
    _, output = findings("systemd-analyze", "verify", str(copy).replace("@", "@0000:41:00.0"))
    assert [line for line in output.splitlines() if "accelsvc" in line] == []
