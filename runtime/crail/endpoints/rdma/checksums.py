"""Checksums of several blocks at once, on two CPUs.

A card can deliver blocks faster than one thread checks them, and leaves them in no core's cache,
so it does not matter which core does it. The caller works too, rather than leave it all to the
helper: pyverbs never releases the GIL, so the helper would get no turn while the caller posted.
"""

import contextlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from crail.net.host import has_spare_cpu
from crail.wire.blocks import checksum_of_parts

# With fewer bytes than this, waking the helper costs what it saves.
_SHARED_FROM = 3 << 20


class Checksummer:
    """Safe across threads. Its thread starts on first use, and ends when this is collected."""

    def __init__(self) -> None:
        self._helper = ThreadPoolExecutor(1, "crail-checksums")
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

        try:
            helping = self._helper.submit(work)
        except RuntimeError:  # The interpreter is ending, or may start no thread.
            work()
        else:
            work()
            # If the helper is busy for another caller, it is not waited for.
            if not helping.cancel():
                helping.result()
        return [results[index] for index in range(len(blocks))]
