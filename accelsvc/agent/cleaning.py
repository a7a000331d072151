"""Seeing released places through. Each has a thread, so one that blocks stalls nothing else.

Nothing is stored: the conductor lists all pending clean-ups in every reply, also after a restart.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from accelsvc.drivers.base import NotClean
from accelsvc.model.inventory import Cleanup

LOG = logging.getLogger(__name__)
STUCK_AFTER = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_AFTER_A_MINUTE = 0.1, 0.5, 3.0


@dataclass(slots=True)
class _Job:
    cleanup: Cleanup
    began: float = field(default_factory=time.monotonic)
    cancelled: threading.Event = field(default_factory=threading.Event)
    done: bool = False
    obstacle: str = "its driver is still at work"


class Cleaner:
    def __init__(self, clean: Callable[[Cleanup], None], on_news: Callable[[], None]) -> None:
        self._clean, self._on_news = clean, on_news
        self._jobs: dict[str, _Job] = {}  # replaced, never changed, so any thread may read it

    def assign(self, pending: Iterable[Cleanup], reported: Collection[str] = ()) -> None:
        """Work on just these. One that was `reported` clean and is still pending is checked again."""
        jobs = {}
        for cleanup in pending:
            job = self._jobs.get(cleanup.uuid)
            if job is None or cleanup.uuid in reported:
                delay = _LONGEST_PAUSE if job else 0
                job = _Job(cleanup)
                threading.Thread(target=self._work, args=(job, delay), name="cleanup", daemon=True).start()
            jobs[cleanup.uuid] = job
        for uuid in self._jobs.keys() - jobs.keys():
            self._jobs[uuid].cancelled.set()
        self._jobs = jobs

    def cleaned(self) -> tuple[str, ...]:
        return tuple(uuid for uuid, job in self._jobs.items() if job.done)

    def problems(self) -> list[str]:
        overdue = time.monotonic() - STUCK_AFTER
        stuck = (job for job in self._jobs.values() if not job.done and job.began < overdue)
        return sorted({f"cannot clean {job.cleanup.place} yet: {job.obstacle}" for job in stuck})

    def _work(self, job: _Job, delay: float) -> None:
        told = None
        while not job.cancelled.wait(delay):
            try:
                self._clean(job.cleanup)
            except Exception as error:
                obstacle = str(error) or type(error).__name__
                if obstacle != job.obstacle and not isinstance(error, NotClean | OSError):
                    LOG.exception("The %s driver failed to clean %s", job.cleanup.driver, job.cleanup.place)
                job.obstacle = obstacle
            else:
                LOG.info("Cleaned %s after %s", job.cleanup.place, job.cleanup.uuid)
                job.done = True
                self._on_news()
                return
            age = time.monotonic() - job.began
            if age > STUCK_AFTER and told != job.obstacle:
                told = job.obstacle
                self._on_news()
            longest = _LONGEST_PAUSE if age < 60 else _LONGEST_PAUSE_AFTER_A_MINUTE
            delay = min(max(2 * delay, _FIRST_PAUSE), longest)
