"""A server's Prometheus metrics. The hot paths only add to plain numbers, which a scrape reads."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

_SECONDS = (1e-5, 2.5e-5, 1e-4, 2.5e-4, 1e-3, 5e-3, 0.025, 0.1, 0.5, 2.5)


class CallStats:
    __slots__ = ("buckets", "errors", "seconds")

    def __init__(self) -> None:
        self.buckets = [0] * (len(_SECONDS) + 1)
        self.errors = 0
        self.seconds = 0.0

    def record(self, seconds: float) -> None:
        self.buckets[bisect.bisect_left(_SECONDS, seconds)] += 1
        self.seconds += seconds


_calls: dict[str, CallStats] = {}
_sources: list[Callable[[], Iterable[Metric]]] = []


def stats_for(call: str) -> CallStats:
    return _calls.setdefault(call, CallStats())


def watch(source: Callable[[], Iterable[Metric]]) -> None:
    """Adds to what a scrape reports. `source` is called on the server's event loop."""
    _sources.append(source)


def gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(name, help, value)


def gauges(name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def scrape() -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Everything())
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Everything(Collector):
    def collect(self) -> Iterator[Metric]:
        if _calls:
            yield from _call_metrics()
        for source in _sources:
            yield from source()


def _call_metrics() -> Iterator[Metric]:
    calls = CounterMetricFamily("crail_rpc_calls", "Calls answered.", labels=["call"])
    errors = CounterMetricFamily("crail_rpc_errors", "Calls that raised.", labels=["call"])
    seconds = HistogramMetricFamily("crail_rpc_seconds", "Time to answer.", labels=["call"])
    bounds = [*map(str, _SECONDS), "+Inf"]
    for name, stats in _calls.items():
        calls.add_metric([name], sum(stats.buckets))
        errors.add_metric([name], stats.errors)
        buckets = list(zip(bounds, itertools.accumulate(stats.buckets), strict=True))
        seconds.add_metric([name], buckets, stats.seconds)
    yield from (calls, errors, seconds)
