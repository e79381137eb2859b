"""Waits for what backing servers fetch from a bucket. While bytes arrive, that is progress."""

import secrets

from crail.client.core.driver import Driver
from crail.client.core.failures import timed_out
from crail.client.core.requests import ask
from crail.wire import backing as calls
from crail.wire.backing import FileRange, Waiting
from crail.wire.records import BlockPage

# The NameNode limits it further, to a share of the store.
_MOST_AHEAD = 64 << 20
_AHEAD_PER_BYTE_READ = 4
# The kernel's reads of a mounted file come a little out of order.
_SMALL_SKIP = 512 << 10


class ReadPattern:
    """Fetches further ahead the longer a file is read in order, and not at all after a seek."""

    # Where the reader's run began, and where the blocks that it knows of end.
    _run = 0, 0

    def ahead_of(self, offset: int) -> int:
        start, end = self._run
        if not 0 <= offset - end < _SMALL_SKIP:
            self._run = offset, offset
            return 0
        # Threads that share the file may have left the start after the end.
        return min(_MOST_AHEAD, _AHEAD_PER_BYTE_READ * max(0, end - start))

    def note_known(self, end: int) -> None:
        self._run = self._run[0], end


async def fetch(
    driver: Driver, path: str, wanted: tuple[FileRange, ...], ahead: int
) -> tuple[BlockPage, ...] | Waiting:
    """The blocks of one or more of the first ranges or, once the time is up, what is in the way."""
    began = driver.now()
    while True:
        reply = await ask(driver, path, calls.fetch_ranges, path, wanted, ahead, driver.location)
        if not isinstance(reply, Waiting) or _is_time_up(driver, began, reply):
            return reply


async def load(driver: Driver, path: str) -> None:
    began, id = driver.now(), secrets.randbits(63)
    while waiting := await ask(driver, path, calls.load, path, id):
        if _is_time_up(driver, began, waiting):
            raise timed_out(path, driver.timeout, waiting.cause)


def _is_time_up(driver: Driver, began: float, waiting: Waiting) -> bool:
    return min(driver.now() - began, waiting.stalled_for) >= driver.timeout
