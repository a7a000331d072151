"""The two files that steer an agent, as last read. A bad one leaves the last good contents in force."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from accelsvc.agent import devicefile
from accelsvc.drivers.shared import state_files
from accelsvc.model import pci
from accelsvc.model.errors import ConfigError
from accelsvc.model.inventory import FileState
from accelsvc.model.rules import Rule


@dataclass(frozen=True, slots=True)
class RulesFile:
    """devices.yaml."""

    rules: tuple[Rule, ...] = ()
    state: FileState = FileState.BROKEN
    digest: str = ""
    problem: str | None = None

    def reread(self, path: str, state_dir: Path) -> "RulesFile":
        """A copy of the last good file is kept in `state_dir`, for an agent that starts with a bad one."""
        copy = state_dir / "last-good-devices.yaml"
        try:
            source = devicefile.read(path)
            fresh = RulesFile(state=FileState.ABSENT) if source is None else _parsed(source, path)
        except ConfigError as error:
            return replace(self if self.state is FileState.LOADED else _from_copy(copy), problem=str(error))
        try:
            _keep(copy, source)
        except OSError as error:
            return replace(fresh, problem=f"cannot keep a copy of {path}: {error}")
        return fresh


def _parsed(source: bytes, path: str) -> RulesFile:
    return RulesFile(devicefile.parse(source, path), FileState.LOADED, hashlib.sha256(source).hexdigest())


def _from_copy(copy: Path) -> RulesFile:
    try:
        return _parsed(copy.read_bytes(), str(copy))
    except (OSError, ConfigError):
        return RulesFile()


def _keep(copy: Path, source: bytes | None) -> None:
    if source is None:
        copy.unlink(missing_ok=True)
    elif not copy.exists() or copy.read_bytes() != source:
        try:
            state_files.write(copy, source)
        except OSError:
            copy.unlink(missing_ok=True)  # older rules might offer what has been excluded since
            raise


@dataclass(frozen=True, slots=True)
class HealthFile:
    """Where a monitor marks devices as unhealthy: lines of `ADDRESS reason`, and comments."""

    reasons: dict[str, str] = field(default_factory=dict)
    problem: str | None = None
    is_complete: bool = False  # it exists and all of it was understood, so what it does not mark is well

    def reread(self, path: str) -> "HealthFile":
        try:
            source = devicefile.read(path)
        except ConfigError as error:
            return HealthFile(self.reasons, str(error))
        if source is None:
            return HealthFile()
        if len(source) > devicefile.MAX_BYTES:
            return HealthFile(self.reasons, f"{path}: larger than {devicefile.MAX_BYTES // 2**20} MiB")
        reasons, problem = {}, None
        for number, line in enumerate(source.decode("utf-8-sig", errors="replace").splitlines(), 1):
            name, *words = line.split() or ["#"]
            if name.startswith("#"):
                continue
            try:
                if not name.isprintable() or pci.is_glob(name):
                    raise ValueError("must start with one device's address, in UTF-8")
                reason = "".join(filter(str.isprintable, " ".join(words)[:200]))
                reasons[pci.device_name(name[:100].rstrip(":,"))] = reason or "marked in the health file"
            except ValueError as error:
                problem = problem or f"{path}: line {number}: {error}"
        # The bad line may be a garbled mark, so none is lifted until the file is right.
        return HealthFile(self.reasons | reasons if problem else reasons, problem, is_complete=not problem)
