"""What is stored about a compute host."""

from datetime import datetime, timedelta

from msgspec import Struct

# A stored time that is further ahead than this was written by a control node with a wrong clock.
MAX_CLOCK_SKEW = timedelta(seconds=30)


def is_recent(time: datetime | None, seconds: float, now: datetime) -> bool:
    return time is not None and now - timedelta(seconds=seconds) <= time <= now + MAX_CLOCK_SKEW


class ReportState(Struct, frozen=True):
    """What decides whether an agent's report counts."""

    id: int
    boot_id: str | None  # of the machine that reported last
    report_generation: int  # rises with each accepted report
    digest: str | None  # of the report that is stored; None asks the agent for a whole one
    last_seen_at: datetime | None
    root_traits: frozenset[str] | None  # as in `Host`


class Host(Struct, frozen=True):
    id: int
    name: str  # its agent's `[DEFAULT] host`
    hostname: str  # its root provider's name, or the best guess until that is found
    root_names: tuple[str, ...]  # the agent's candidates for that name, best first
    root_name: str | None  # these two are set while the host has the claim on a root
    root_uuid: str | None
    disabled: str | None  # the reason, which may be empty
    deleted: bool  # by an operator; the record goes when its providers have
    last_seen_at: datetime | None
    duplicate_agent_seen_at: datetime | None  # a second machine reported under this name
    agent_version: str | None
    file_digest: str | None
    agent_problems: tuple[str, ...]
    # The rest is the reconciler's.
    problems: tuple[str, ...]
    synced: bool
    failures: int  # passes in a row
    verify_at: datetime
    # When Placement was last read without trusting what is remembered of it. None has that done at once.
    full_read_at: datetime | None
    # The root provider's traits that say what its Nova can attach, as they were at this generation.
    root_generation: int | None
    root_traits: frozenset[str] | None


class HostStatus(Struct, frozen=True):
    """A host as operators see it."""

    host: Host
    is_up: bool
    has_duplicate_agent: bool
    has_dirty_devices: bool
    devices: int

    @property
    def problems(self) -> list[str]:
        duplicate = ["a second machine reports under this host's name, and is refused"] * self.has_duplicate_agent
        return [*self.host.agent_problems, *self.host.problems, *duplicate]
