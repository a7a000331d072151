"""The agent's side of the report protocol. It knows nothing of hardware, so it can also simulate a host."""

from collections.abc import Iterable

from accelsvc.common.backoff import Backoff
from accelsvc.model.errors import Unavailable
from accelsvc.model.inventory import HostReport
from accelsvc.rpc import wire

RETRY = Backoff(first=0.5, longest=15, jitter=0.5)  # after a report that failed
_TRIES = 4


class Reporter:
    def __init__(self, host: str, boot_id: str, conductor: wire.Conductor) -> None:
        self._host, self._boot_id, self._conductor = host, boot_id, conductor
        self._generation = 0
        self._accepted_digest: str | None = None

    def report(
        self, inventory: HostReport, results: Iterable[wire.TaskResult] = (), interval: float = 60, whole: bool = False
    ) -> wire.Reply:
        """Send the digest, and the inventory if it changed or is asked for. The reply is never a `resend`.

        `inventory` must come from a scan that began after the tasks in `results` ended. Raises `Unavailable`.
        """
        digest, results = wire.digest(inventory), tuple(results)
        whole = whole or self._accepted_digest not in (None, digest)
        for _ in range(_TRIES):
            sent = inventory if whole else None
            reply = self._conductor.report(
                wire.Report(self._host, self._boot_id, digest, self._generation, interval, sent, results)
            )
            self._generation = reply.report_generation
            if reply.refusal or not reply.resend:
                self._accepted_digest = None if reply.refusal else digest
                return reply
            whole = True
        raise Unavailable("the conductor keeps asking for the inventory; does another agent use this host name?")
