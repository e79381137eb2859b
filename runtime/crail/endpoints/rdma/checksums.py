"""Checksums of several blocks at once, on two CPUs.

A card can deliver blocks faster than one thread checks them, and leaves them in no core's cache,
so it does not matter which core does it. The caller works too, rather than leave it all to the
helper: pyverbs never releases the GIL, so the helper would get no turn while the caller posted.
"""

import contextlib
import functools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from crail.net.host import has_spare_cpu
from crail.net.sweeper import start_thread
from crail.wire.blocks import checksum_of_parts

# With fewer bytes than this, waking the helper costs what it saves.
_SHARED_FROM = 3 << 20


class Checksummer:
    """Safe across threads. Its thread starts on first use, and ends when this is collected."""

    def __init__(self) -> None:
        # An executor's locks would stop a signal handler that read during a `submit`.
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._has_helper = False
        weakref.finalize(self, self._jobs.put, None)
        self._has_spare_cpu = has_spare_cpu()

    def is_worth_sharing(self, size: int) -> bool:
        return size >= _SHARED_FROM and self._has_spare_cpu

    def checksums(self, blocks: Sequence[Sequence[memoryview]]) -> list[int]:
        """Each block comes as its parts, in order."""
        results: dict[int, int] = {}
        left = deque(enumerate(blocks))

        def work() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    index, parts = left.popleft()
                    results[index] = checksum_of_parts(parts)

        def help_out() -> None:
            with helping:
                work()

        helping = threading.Lock()
        if not self._has_helper:
            self._has_helper = start_thread(functools.partial(_do_jobs, self._jobs))
        if self._has_helper:
            self._jobs.put(help_out)
        work()
        # If the helper is still busy for another caller, it finds nothing left and is not awaited.
        with helping:
            return [results[index] for index in range(len(blocks))]


def _do_jobs(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        del job
    jobs.put(None)  # A race may have started a second helper.
