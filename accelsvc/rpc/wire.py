"""What an agent and a conductor say to each other.

A reader ignores fields that it does not know and fills in those that are absent, so adding a field
with a default needs no new version. Anything else does, and a conductor keeps serving the version before.
"""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import msgspec

from accelsvc.model.inventory import Cleanup, HostReport

VERSION = "1.0"
CONDUCTOR_TOPIC = "accelsvc-conductor"
AGENT_TOPIC = "accelsvc-agent"


@dataclass(frozen=True, slots=True)
class Report:
    host: str
    machine: str  # the kernel's boot id, which tells apart two machines under one host name
    digest: str
    # The `turn` of the last reply, 0 at first. An inventory or a clean-up counts only if no other report
    # was accepted since, which orders reports without trusting a clock.
    turn: int = 0
    interval: float = 60
    inventory: HostReport | None = None
    # Send these with the digest of a scan that began after the cleaning ended, until a reply
    # no longer lists them.
    cleaned: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    turn: int = 0
    resend: bool = False  # report again at once, with this turn and the whole inventory
    refusal: str | None = None  # why this agent is not heard; it must clean and prepare nothing
    cleanups: tuple[Cleanup, ...] = ()  # all that are pending; meaningless with `resend` or `refusal`
    held: tuple[str, ...] = ()  # with an accepted inventory or `cleaned`: addresses of devices with a bound ARQ


class Conductor(Protocol):
    def report(self, report: Report) -> Reply:
        """Raises `Unavailable` when no conductor answers."""


def digest(inventory: HostReport) -> str:
    return hashlib.sha256(msgspec.json.encode(inventory, order="deterministic")).hexdigest()
