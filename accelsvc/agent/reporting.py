"""The agent's side of the report protocol. It knows nothing of hardware, so it can also simulate a host."""

from collections.abc import Iterable

from accelsvc.model.errors import Unavailable
from accelsvc.model.inventory import HostReport
from accelsvc.rpc import wire

_TRIES = 4


class Reporter:
    def __init__(self, host: str, machine: str, conductor: wire.Conductor) -> None:
        self._host, self._machine, self._conductor = host, machine, conductor
        self._turn = 0
        self._heard: str | None = None  # the digest that the conductor last accepted

    def report(
        self, inventory: HostReport, cleaned: Iterable[str] = (), interval: float = 60, whole: bool = False
    ) -> wire.Reply:
        """Send the digest, and the inventory if it changed or is asked for. The reply is never a `resend`.

        `inventory` must come from a scan that began after `cleaned` were clean. Raises `Unavailable`.
        """
        digest, done = wire.digest(inventory), tuple(cleaned)
        whole = whole or self._heard not in (None, digest)
        for _ in range(_TRIES):
            reply = self._conductor.report(
                wire.Report(self._host, self._machine, digest, self._turn, interval, inventory if whole else None, done)
            )
            self._turn = reply.turn
            if reply.refusal or not reply.resend:
                self._heard = None if reply.refusal else digest
                return reply
            whole = True
        raise Unavailable("the conductor keeps asking for the inventory; does another agent use this host name?")
