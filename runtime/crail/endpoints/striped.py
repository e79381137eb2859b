"""Spreads a long encrypted write over several connections, each with a thread that encrypts.

Reads are not spread. `ssl` encrypts a whole buffer without the GIL, but takes the GIL back for each
16 KiB that it decrypts, so two threads decrypt no faster than one.

The caller's thread takes the connections and binds them, so it never waits for a sender that waits
for a connection. After that each belongs to its sender alone, who gives it back. So an interrupt
can leave nothing half used, and nobody has to wait for a sender to end.
"""

import queue
from collections import deque
from collections.abc import Callable

from crail.endpoints.base import Lane
from crail.net import sockets, sweeper
from crail.net.host import usable_cpus
from crail.wire import limits
from crail.wire.blocks import Copy
from crail.wire.stamps import BlockData

_MOST_SENDERS = 4
# A shorter write would lose more to the start of the senders than it gains.
_STRIPE_AFTER_BYTES = 2 << 20

# Where a sender puts a write's outcome: None, or its error.
_Outcome = queue.SimpleQueue[Exception | None]
# None tells a sender that no more will come.
_Writes = queue.SimpleQueue[tuple[Copy, BlockData, _Outcome] | None]


def senders() -> int:
    """Half of the cores are left to the program, and to the kernel's work on the sockets."""
    return min(_MOST_SENDERS, int(usable_cpus()) // 2)


class StripedLane:
    """A `Lane` for writes. `borrow` gives one more whose ticket is of the same family, or None."""

    def __init__(self, first: Lane, borrow: Callable[[], Lane | None]) -> None:
        self._senders: list[_Sender] = []
        self.ticket, self.was_idle = first.ticket, first.was_idle
        self._first = first
        self._borrow = borrow
        self._has_tried = False
        self._sent = 0
        # The senders that are known to run, with the next to get a write first.
        self._running: deque[_Sender] = deque()
        # For each unfinished write, where its outcome will be, or None if `first` carries it.
        self._unfinished: deque[_Outcome | None] = deque()

    def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        self._first.begin_read(copy, offset, size, into, checksum)

    def finish_read(self, into: memoryview) -> bool:
        return self._first.finish_read(into)

    def begin_write(self, copy: Copy, data: BlockData) -> None:
        if self._sent >= _STRIPE_AFTER_BYTES and not self._has_tried:
            self._start_senders()
        self._sent += len(data.view)
        if self._running:
            self._unfinished.append(outcome := _Outcome())
            self._running[0].writes.put((copy, data, outcome))
            self._running.rotate()
        else:
            self._unfinished.append(None)
            self._first.begin_write(copy, data)

    def finish_write(self) -> None:
        if (outcome := self._unfinished.popleft()) is None:
            self._first.finish_write()
            return
        try:
            # Each of a sender's waits has a shorter bound. This one is for a forked child.
            error = outcome.get(timeout=limits.RETRY_SECONDS)
        except queue.Empty:
            raise sockets.timed_out() from None
        if error is not None:
            raise error

    def flush(self) -> None:
        """Every write was sent, or given to a sender, when it began."""

    def release(self) -> None:
        self._stop_senders()
        self._first.release()

    def _stop_senders(self) -> None:
        for sender in getattr(self, "_senders", ()):
            sender.is_stopped = True
            sender.writes.put(None)

    def __del__(self) -> None:
        self._stop_senders()  # An interrupt can drop the lane before its release.

    def _start_senders(self) -> None:
        self._has_tried = True
        while len(self._senders) < senders() and (lane := self._borrow()):
            self._senders.append(sender := _Sender(lane))
            if not sweeper.start_thread(sender.run):
                lane.release()
                return
            self._running.append(sender)


class _Sender:
    def __init__(self, lane: Lane) -> None:
        self.writes = _Writes()
        self.is_stopped = False
        self._lane = lane
        self._unconfirmed: deque[_Outcome] = deque()

    def run(self) -> None:
        try:
            while self._step():
                pass
            return
        except Exception as error:
            failure = error.with_traceback(None)
        finally:
            self._lane.release()
        for outcome in self._unconfirmed:
            outcome.put(failure)
        while write := self.writes.get():
            write[2].put(failure)

    def _step(self) -> bool:
        """Sends what is waiting before it waits for a confirmation."""
        if self._unconfirmed and self.writes.empty():
            self._lane.finish_write()
            self._unconfirmed.popleft().put(None)
            return True
        if (write := self.writes.get()) is None or self.is_stopped:
            return False
        copy, data, outcome = write
        self._unconfirmed.append(outcome)
        self._lane.begin_write(copy, data)
        return True
