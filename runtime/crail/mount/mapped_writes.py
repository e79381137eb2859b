"""Publishes what a program writes through a mapping after it has closed the file.

No `close` follows such writes, and nobody waits for the request that says the mapping has gone. A
pod could lose its network before they were stored. But since Linux 6.16, `munmap` and a process's
exit wait for the answers to the writes themselves. So the answer to the latest one is held back:
until the next comes, or else until the file has been published.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

from crail.mount import libfuse
from crail.mount.nodes import Node

# The kernel sends a mapping's pages in a burst, and this much quiet is taken for its end.
_QUIET_SECONDS = 0.01


class _Held(NamedTuple):
    request: int
    size: int
    timer: threading.Timer


class MappedWrites:
    """Safe across threads. The kernel's `max_background` bounds the answers that are held."""

    def __init__(self, publish_and_answer: Callable[[int, Node, int], None]) -> None:
        self._publish_and_answer = publish_and_answer
        self._lock = threading.Lock()
        self._held: dict[Node, _Held] = {}

    def answer_earlier(self, node: Node) -> None:
        """Another write has come, whose answer will wait instead."""
        with self._lock:
            earlier = self._held.pop(node, None)
        _answer(earlier)

    def hold(self, request: int, node: Node, size: int) -> None:
        timer = threading.Timer(_QUIET_SECONDS, self._end_burst, [node])
        timer.daemon = True
        with self._lock:
            timer.start()
            earlier, self._held[node] = self._held.get(node), _Held(request, size, timer)
        _answer(earlier)

    def _end_burst(self, node: Node) -> None:
        with self._lock:
            held = self._held.get(node)
            if held is None or held.timer is not threading.current_thread():
                return
            del self._held[node]
        self._publish_and_answer(held.request, node, held.size)


def _answer(held: _Held | None) -> None:
    if held is not None:
        held.timer.cancel()
        libfuse.reply_written(held.request, held.size)
