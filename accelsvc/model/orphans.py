"""When Nova's word is enough to release an ARQ whose instance has no allocation on its provider."""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True, slots=True)
class Server:
    status: str
    hypervisor: str | None
    shows_hypervisor: bool  # policy, or a cell that is down, can hide the field
    task: str | None

    @property
    def is_at_work(self) -> bool:
        """In a boot, an unshelve or a delete, Nova changes host, allocation and ARQs one after the other."""
        return self.status == "BUILD" or bool(self.task)


class Verdict(Enum):
    HERE = "is on this host"
    UNSURE = "is busy, or Nova cannot say where it is"
    MOVED = "is on another hypervisor"
    GONE = "is gone or has no host"


def verdict(server: Server | None, hostname: str) -> Verdict:
    if server is None or server.status == "DELETED":
        return Verdict.GONE
    if server.status == "UNKNOWN" or not server.shows_hypervisor:
        return Verdict.UNSURE
    if (server.hypervisor or "").lower() == hostname.lower():
        return Verdict.HERE
    if server.is_at_work:
        return Verdict.UNSURE
    return Verdict.MOVED if server.hypervisor else Verdict.GONE
