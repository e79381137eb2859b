"""Sends a file's full blocks while the program that writes it prepares its next write.

Before the kernel copies a `write` into its pages, it asks for the file's `security.capability`.
Blocks that were sent right after a write would keep that question waiting, and the program with it.
So they are sent after the question has been answered, side by side with the kernel's copy. The
later parts of one long `write` come with no question, so each of those is followed at once.
"""

import logging
import math
import time

from crail.mount.contents import Contents
from crail.mount.nodes import NodeTable

log = logging.getLogger(__name__)


class WriteBehind:
    """Threads share it without a lock, since a lost update only moves when a block is sent."""

    def __init__(self, nodes: NodeTable, contents: Contents) -> None:
        self._nodes, self._contents = nodes, contents
        self._announced = 0
        self._began_at = -math.inf

    def began_within(self, seconds: float) -> bool:
        """Whether a thread is sending blocks, and began so lately that it is not stuck."""
        return time.monotonic() - self._began_at < seconds

    def before_write(self, number: int) -> None:
        self._announced = number
        self._send(number)

    def after_write(self, number: int) -> None:
        announced, self._announced = self._announced, 0
        if announced != number:
            self._send(number)

    def _send(self, number: int) -> None:
        self._began_at = time.monotonic()
        try:
            if node := self._nodes.get(number):
                self._contents.write_behind(node)
        except Exception:
            # The request has had its answer, and a second one would crash libfuse.
            log.exception("writing behind failed")
        finally:
            self._began_at = -math.inf
