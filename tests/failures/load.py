"""Servers that boot and are deleted side by side, through several APIs."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from uuid import uuid4

from tests.failures.compute import CARDS, FAKE, T4, handle
from tests.support.waiting import until

CALLERS = 4


def race_for_sixteen_places(host, apis):
    """Each bind is made through one API, and its ARQ is created and read back through the other."""
    start = threading.Barrier(64)

    def bind(number):
        one, other, instance = apis[number % 2], apis[1 - number % 2], str(uuid4())
        arqs = other.nova.create(host.profiles[FAKE])
        start.wait(60)
        reply = one.nova.bind(arqs, host.providers[FAKE], instance, host.name)
        if reply.status == 202:
            host.note(FAKE, instance, other)
            return 202
        assert other.nova.get(f"/v2/accelerator_requests/{arqs[0]}")["state"] == "Initial"
        return reply.status, reply.fault.partition(" has ")[2]

    with ThreadPoolExecutor(64) as pool:
        assert Counter(pool.map(bind, range(64))) == {202: 16, (409, "no free place: all are bound"): 48}
    assert len({handle(arq)[-1] for _, arq in host.servers.values()}) == 16
    host.heals()


class Load:
    """A call that gets no answer, or a 503, is made again. Any other surprise fails the test."""

    def __init__(self, host, apis, seed):
        self.boots, self._host, self._apis, self._seed = 0, host, apis, seed
        self._stopping, self._lock, self._holders, self._callers = threading.Event(), threading.Lock(), {}, []

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(CALLERS) as pool:
            self._callers = [pool.submit(self._call, random.Random(f"{self._seed} {n}")) for n in range(CALLERS)]
            try:
                yield self
            finally:
                self._stopping.set()
            for caller in self._callers:
                caller.result()

    def wait_for_boots(self, number):
        goal = self.boots + number
        until(lambda: self.boots >= goal or any(caller.done() for caller in self._callers))

    def _call(self, rng):
        mine = []
        while not self._stopping.is_set():
            if mine and rng.random() < len(mine) / 4:
                self._delete(mine.pop(rng.randrange(len(mine))), rng)
            elif instance := self._boot(rng.choice(CARDS), rng):
                mine.append(instance)

    def _boot(self, card, rng):
        host, instance = self._host, str(uuid4())
        if not host.allocate(card, instance):
            return None
        arqs = until(lambda: rng.choice(self._apis).nova.create(host.profiles[card]))

        def bind():
            reply = host.bind(card, instance, rng.choice(self._apis), arqs)
            assert reply.status != 503
            return reply

        if (reply := until(bind)).status != 202:
            assert reply.status == 409, reply.text
            assert "not yet cleaned" in reply.fault, reply.text
            host.cloud.placement.deallocate(instance)
            return None
        place = handle(host.servers[instance][1])[-1]
        with self._lock:
            assert list(self._holders.values()).count(place) < (card.places if card is T4 else 1)
            self._holders[instance] = place
            self.boots += 1
        return instance

    def _delete(self, instance, rng):
        with self._lock:
            del self._holders[instance]
        until(lambda: self._host.delete(instance, rng.choice(self._apis)) or True)
