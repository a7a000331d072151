import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.devstack.sandbox import Sandbox


@pytest.fixture
def sandbox():
    if not (devstack := os.environ.get("DEVSTACK_DIR")):
        pytest.skip("DEVSTACK_DIR does not name a checkout of devstack")
    # Not tmp_path: Apache's workers must reach a socket in it, by a short path.
    root = Path(tempfile.mkdtemp(prefix="accelsvc-devstack-"))
    root.chmod(0o755)
    yield Sandbox(root, devstack)
    shutil.rmtree(root)
