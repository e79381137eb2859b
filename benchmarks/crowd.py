"""Many clients at once, each a thread with a connection of its own, in one process or in many."""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from benchmarks.measure import Trial, timed

_WAIT_SECONDS = 120


@contextlib.contextmanager
def crowd_puts(
    connect: Callable[[], SimpleNamespace], processes: int, threads: int, calls: int, size: int
) -> Iterator[Trial]:
    """A round's one sample is its whole time, divided by the puts of all the clients."""

    def work(number: int) -> None:
        store = connect()
        items = {f"/crowd/{number}/{call}": os.urandom(size) for call in range(calls)}
        while True:
            begin.wait()
            times[2 * number] = time.monotonic()
            for key, value in items.items():
                store.put(key, value)
            times[2 * number + 1] = time.monotonic()
            step.wait(_WAIT_SECONDS)
            timed(store.get, items.items())
            for key in items:
                store.clear(key)
            step.wait(_WAIT_SECONDS)

    def work_in_threads(first: int) -> None:
        for number in range(first + 1, first + threads):
            threading.Thread(target=work, args=(number,)).start()
        work(first)

    def run() -> list[float]:
        for barrier in begin, step, step:
            barrier.wait(_WAIT_SECONDS)
        return [(max(times) - min(times)) / (clients * calls)]

    clients = processes * threads
    context = multiprocessing.get_context("fork")
    begin, step = context.Barrier(clients + 1), context.Barrier(clients + 1)
    times = context.RawArray("d", 2 * clients)
    with contextlib.ExitStack() as stack:
        for first in range(0, clients, threads):
            process = context.Process(target=work_in_threads, args=(first,), daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield Trial(run)
