"""Timing that is fair to every contender."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any


def timed(operation: Callable[[Any], Any], cases: Iterable[tuple[Any, Any]]) -> list[float]:
    """The seconds that each argument took. Each result is checked, outside the timing."""
    samples = []
    for argument, expected in cases:
        began = time.perf_counter()
        result = operation(argument)
        samples.append(time.perf_counter() - began)
        if expected is not None and result != expected:
            raise AssertionError(f"wrong bytes for {argument!r:.60}")
    return samples


@dataclass
class Trial:
    """One contender at one task. `run` does a round and returns its samples."""

    run: Callable[[], list[float]]
    rounds: list[list[float]] = field(default_factory=list)

    @property
    def samples(self) -> list[float]:
        return sorted(sample for samples in self.rounds for sample in samples)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        samples = self.samples
        return samples[len(samples) * 99 // 100]

    def speed_against(self, other: "Trial") -> float:
        """Compared round by round, so that a slow moment of the machine weighs on both."""
        pairs = zip(self.rounds, other.rounds, strict=True)
        return statistics.median(statistics.median(b) / statistics.median(a) for a, b in pairs)


def interleave(trials: Iterable[Trial], rounds: int) -> None:
    """Runs a round of each in turn, in alternating order. The first round only warms up."""
    order = list(trials)
    for number in range(rounds + 1):
        for trial in order:
            samples = trial.run()
            if number:
                trial.rounds.append(samples)
        order.reverse()


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def print_table(rows: Iterable[Iterable[object]]) -> None:
    """As Markdown, ready for docs/performance.md."""
    header, *body = [[str(cell) for cell in row] for row in rows]
    for row in header, ["---"] * len(header), *body:
        print("| " + " | ".join(row) + " |", flush=True)
