"""An endpoint that gives each caller a connection of its own, and keeps a few for the next."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from crail.endpoints.base import Lane
from crail.wire.blocks import Copy

_IDLE_LANES = 8


class PooledLane(Lane, Protocol):
    lease: int
    may_write: bool
    """False if it was made for reading, and can never be bound to a lease."""

    def bind(self, lease: int) -> None:
        """Asks to write under a lease, or raises LeaseRefused."""

    def hung_up(self) -> bool: ...

    def close(self) -> None: ...


L = TypeVar("L", bound=PooledLane)


class PooledEndpoint(Generic[L]):
    """`dial(put_back, lease)` makes a new lane, which must be able to write if `lease` is not 0.

    A lane that is still usable when it is released passes itself to `put_back`.
    """

    def __init__(self, transport: str, dial: Callable[[Callable[[L], None], int], L]) -> None:
        self.transport = transport
        self._dial = dial
        self._closed = False
        self._idle = [dial(self._put_back, 0)]

    def read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None = None) -> bool:
        lane = self.lane()
        try:
            lane.begin_read(copy, offset, len(into), into, checksum)
            return lane.finish_read(into)
        finally:
            lane.release()

    def lane(self, lease: int = 0) -> L:
        lane = self._take_idle()
        if lease and lane and not lane.may_write:
            lane.close()  # Nothing is lost: the lane that replaces it can read too.
            lane = None
        lane = lane or self._dial(self._put_back, lease)
        if lease and lane.lease != lease:
            try:
                lane.bind(lease)
            except BaseException:
                lane.release()
                raise
        return lane

    def is_gone(self) -> bool:
        lane = self._take_idle()
        if lane is None:
            return False
        try:
            return lane.hung_up()
        finally:
            lane.release()

    def close(self) -> None:
        self._closed = True
        self.trim(0)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def trim(self, keep: int) -> None:
        while len(self._idle) > keep and (lane := self._take_idle()):
            lane.close()

    def _take_idle(self) -> L | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _put_back(self, lane: L) -> None:
        if self._closed or len(self._idle) >= _IDLE_LANES:
            lane.close()
        else:
            self._idle.append(lane)
