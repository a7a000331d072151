"""Prometheus metrics.

API processes add what they count to the database, and a scrape reads everything from there. So any
process gives the same answer for the whole cloud, however many workers and controllers there are.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from accelsvc.model.capacity import Stats
from accelsvc.model.inventory import Health

BUCKETS = ("0.005", "0.01", "0.025", "0.05", "0.1", "0.25", "1.0", "2.5", "10.0", "+Inf")
FAILURES = ("no_place", "cleaning", "invalid", "error")


class BindCounts:
    """This process's share, until it is handed over."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: defaultdict[str, float] = defaultdict(float)

    def observe(self, seconds: float, failure: str | None) -> None:
        bucket = next(bound for bound in BUCKETS if seconds <= float(bound))
        self._add({f"bind_le_{bucket}": 1, "bind_seconds": seconds} | ({f"bind_{failure}": 1} if failure else {}))

    def hand_over(self, store: Callable[[Mapping[str, float]], None]) -> None:
        with self._lock:
            counts, self._counts = self._counts, defaultdict(float)
        try:
            if counts:
                store(counts)
        except Exception:
            self._add(counts)
            raise

    def _add(self, counts: Mapping[str, float]) -> None:
        with self._lock:
            for name, amount in counts.items():
                self._counts[name] += amount


def registry(read: Callable[[], Stats]) -> CollectorRegistry:
    made = CollectorRegistry()
    made.register(_Cloud(read))
    return made


class _Cloud(Collector):
    def __init__(self, read: Callable[[], Stats]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        stats = self._read()
        places = GaugeMetricFamily("accelsvc_places", "Places", labels=["model", "type", "resource_class", "state"])
        for line in stats.capacity:
            for state in ("bound", "withheld", "free"):
                places.add_metric([line.model, line.type, line.resource_class, state], getattr(line, state))
        yield places
        yield _by("devices", "Devices", "health", {h.value: stats.devices_by_health.get(h.value, 0) for h in Health})
        yield _by("hosts", "Hosts", "state", {s: stats.hosts_by_state.get(s, 0) for s in ("up", "down")})
        yield GaugeMetricFamily("accelsvc_hosts_with_problems", "Hosts that have a problem", stats.hosts_with_problems)
        yield GaugeMetricFamily(
            "accelsvc_hosts_out_of_sync", "Hosts that could not be written to Placement", stats.hosts_out_of_sync
        )
        yield GaugeMetricFamily(
            "accelsvc_reconcile_lag_seconds", "Age of the oldest change not yet in Placement", stats.reconcile_lag
        )
        counts = stats.counters
        buckets = zip(BUCKETS, accumulate(counts[f"bind_le_{bound}"] for bound in BUCKETS), strict=True)
        yield HistogramMetricFamily(
            "accelsvc_bind_seconds", "Time to answer a bind", buckets=list(buckets), sum_value=counts["bind_seconds"]
        )
        failures = CounterMetricFamily("accelsvc_bind_failures", "Binds that failed", labels=["cause"])
        for cause in FAILURES:
            failures.add_metric([cause], counts[f"bind_{cause}"])
        yield failures


def _by(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    gauge = GaugeMetricFamily(f"accelsvc_{name}", text, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
