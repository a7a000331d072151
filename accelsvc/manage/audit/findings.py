"""What an audit has to tell the operator."""

import json
from dataclasses import asdict, dataclass, field

import prettytable


@dataclass(frozen=True, slots=True, order=True)
class Finding:
    host: str  # empty for what concerns the whole cloud
    kind: str
    subject: str
    difference: str
    remedy: str
    fixable: bool = False

    @property
    def key(self) -> tuple[str, str, str]:
        return self.host, self.kind, self.subject


@dataclass
class Outcome:
    hosts: int
    findings: list[Finding]
    unchecked: list[str]
    fixed: list[Finding] = field(default_factory=list)

    @property
    def status(self) -> int:
        return 2 if self.unchecked else 1 if self.findings else 0

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def as_text(self) -> str:
        lines = [f"Fixed on {found.host}: {found.subject}: {found.difference}" for found in self.fixed]
        if self.findings:
            table = prettytable.PrettyTable(
                ["Host", "Subject", "Difference", "Remedy"], align="l", hrules=prettytable.HRuleStyle.ALL
            )
            table.max_width.update({"Difference": 48, "Remedy": 48})
            table.add_rows([[f.host, f"{f.kind}\n{f.subject}", f.difference, f.remedy] for f in self.findings])
            lines.append(table.get_string())
        lines += [f"Not checked: {cause}" for cause in self.unchecked]
        fixable = sum(found.fixable for found in self.findings)
        summary = f"Hosts: {self.hosts}. Differences: {len(self.findings)}."
        return "\n".join([*lines, summary + (f" For --fix: {fixable}." if fixable else "")])
