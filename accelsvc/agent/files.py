"""The two files that steer an agent, as last read. A bad one leaves the last good contents in force."""

import hashlib
from dataclasses import dataclass, field

from accelsvc.agent import devicefile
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

    def reread(self, path: str) -> "RulesFile":
        try:
            if (source := devicefile.read(path)) is None:
                return RulesFile(state=FileState.ABSENT)
            rules = devicefile.parse(source, path)
            return RulesFile(rules, FileState.LOADED, hashlib.sha256(source).hexdigest())
        except ConfigError as error:
            state = FileState.LOADED if self.state is FileState.LOADED else FileState.BROKEN
            return RulesFile(self.rules, state, self.digest, str(error))


@dataclass(frozen=True, slots=True)
class HealthFile:
    """Where a monitor marks devices as unhealthy: lines of `ADDRESS reason`, and comments."""

    reasons: dict[str, str] = field(default_factory=dict)
    problem: str | None = None

    def reread(self, path: str) -> "HealthFile":
        try:
            source = devicefile.read(path) or b""
        except ConfigError as error:
            return HealthFile(self.reasons, str(error))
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
        return HealthFile(self.reasons | reasons if problem else reasons, problem)
