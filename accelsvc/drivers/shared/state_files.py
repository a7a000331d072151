"""Writing the files in `[agent] state_dir`."""

import os
from pathlib import Path


def write(path: Path, content: bytes) -> None:
    """After a crash or a power cut, the file has either its old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (fresh := path.with_suffix(".new")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    fresh.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
