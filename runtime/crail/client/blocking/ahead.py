"""Reading a file in order, with the next blocks asked for before they are wanted."""

import time

from crail.client.blocking.flights import Flights, Piece, scrub
from crail.client.blocking.source import Source


class ReadAhead:
    """Blocks that were asked for early wait in the transport, not in a buffer of ours."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._flights = Flights(source.link)
        self._permits = source.link.readers_ahead
        self._permitted = False
        self._asked_until = 0

    @property
    def is_current(self) -> bool:
        """False after a fork, which leaves its connections to the parent."""
        return self._flights.group is self._source.link.group

    @property
    def is_under_way(self) -> bool:
        """Whether passing over a block would throw away later ones that are on their way."""
        return self._flights.holds_lanes

    def read(self, offset: int, into: memoryview, ahead: int) -> None:
        """Fills `into`, which ends where a block does, and asks for up to `ahead` bytes more."""
        flights, end = self._flights, offset + len(into)
        if not flights.queue or flights.queue[0][0].offset != offset:
            flights.close()
            self._asked_until = offset
        until = min(self._source.size, end + ahead)
        if until > end and not self._permitted:
            self._permitted = self._permits.acquire(blocking=False)
        until = until if self._permitted else end
        position, flights.progress_at = offset, time.monotonic()
        try:
            while position < end:
                while self._asked_until < until and flights.has_room:
                    self._ask(into[self._asked_until - offset :])
                size = flights.queue[0][0].size
                flights.finish(into[position - offset :][:size])
                position += size
        except BaseException:
            self.close()
            scrub(into[position - offset :])
            raise
        if not flights.queue:
            self.close()

    def close(self) -> None:
        self._flights.close()
        if self._permitted:
            self._permitted = False
            self._permits.release()

    def _ask(self, rest: memoryview) -> None:
        located = self._source.at(self._asked_until)
        size = located.block.start + located.block.size - self._asked_until
        piece = Piece(self._source, located, self._asked_until, size)
        self._flights.begin(piece, rest[:size] if rest else None)
        self._asked_until += size
