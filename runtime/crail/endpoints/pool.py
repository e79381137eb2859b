"""An endpoint whose callers take turns on a pool of lanes."""

import functools
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from crail.endpoints.base import Lane
from crail.rpc.pool import ConnectionPool, Slot
from crail.wire import limits
from crail.wire.blocks import Copy

# The lanes in use may be busy with long transfers. Each of their waits has a bound, and when one of
# them fails the endpoint is closed, which ends the wait for a turn too.
_TURN_SECONDS = limits.RETRY_SECONDS


class PooledLane(Lane, Protocol):
    lease: int
    may_write: bool
    """False if it was made for reading, and can never be bound to a lease."""

    def bind(self, lease: int) -> None:
        """Asks to write under a lease, or raises LeaseRefused."""

    def hung_up(self) -> bool: ...

    def close(self) -> None: ...


L = TypeVar("L", bound=PooledLane)


# A lane calls this when it is released: with itself if it is still usable, and else with None.
PutBack = Callable[[L | None], None]


class _LaneSlot(Slot, Generic[L]):
    """It holds its lane only while that is idle. The lane holds it, so both are lost together."""

    __slots__ = ("lane",)

    def __init__(self) -> None:
        self.lane: L | None = None

    def has_ended(self) -> bool:
        return self.lane is None or self.lane.hung_up()

    def close(self) -> None:
        lane, self.lane = self.lane, None
        if lane is not None:
            lane.close()


class PooledEndpoint(Generic[L]):
    """`dial(put_back, lease)` makes a new lane, which must be able to write if `lease` is not 0.

    A crowded DataNode closes idle connections. One that is found closed is replaced at once.
    """

    def __init__(self, transport: str, dial: Callable[[PutBack[L], int], L]) -> None:
        self.transport = transport
        self._dial = dial
        self._pool: ConnectionPool[_LaneSlot[L]] = ConnectionPool(_LaneSlot, keep_one=False)

    def read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None = None) -> bool:
        while True:
            slot = self._pool.take(_TURN_SECONDS)
            was_idle, slot.lane = slot.lane, None
            lane = was_idle or self._new_lane(slot, 0)
            try:
                lane.begin_read(copy, offset, len(into), into, checksum)
                return lane.finish_read(into)
            except ConnectionError:
                if not was_idle:
                    raise
            finally:
                lane.release()

    def idle_lane(self, lease: int) -> L | None:
        """A lane that is ready as it is. It never waits, so the caller must bound their number."""
        slot = self._pool.take(0, is_urgent=True)
        if (lane := slot.lane) is None or lane.hung_up():
            self._pool.discard(slot)
        elif lease and lane.lease != lease:
            self._pool.put_back(slot)
        else:
            slot.lane, lane.was_idle = None, True
            return lane
        return None

    def lane(self, lease: int = 0, is_urgent: bool = False) -> L:
        while True:
            slot = self._pool.take(_TURN_SECONDS, is_urgent)
            # Nothing is lost with a lane that cannot write: the one that replaces it can read too.
            if slot.lane and ((lease and not slot.lane.may_write) or slot.lane.hung_up()):
                slot.close()
            was_idle, slot.lane = slot.lane, None
            lane = was_idle or self._new_lane(slot, lease)
            lane.was_idle = was_idle is not None
            try:
                if lease and lane.lease != lease:
                    lane.bind(lease)
                return lane
            except BaseException as error:
                lane.release()
                if not (was_idle and isinstance(error, ConnectionError)):
                    raise

    def is_gone(self) -> bool:
        return not self._pool.size

    def close(self) -> None:
        self._pool.close()

    @property
    def in_use(self) -> int:
        return self._pool.size - self._pool.idle

    @property
    def idle(self) -> int:
        return self._pool.idle

    def trim(self, keep: int) -> None:
        self._pool.trim(keep)

    def _new_lane(self, slot: _LaneSlot[L], lease: int) -> L:
        try:
            return self._dial(functools.partial(_put_back, self._pool, slot), lease)
        except BaseException:
            self._pool.discard(slot)
            raise


def _put_back(pool: ConnectionPool[_LaneSlot[L]], slot: _LaneSlot[L], lane: L | None) -> None:
    if lane is None:
        pool.discard(slot)
    else:
        slot.lane = lane
        pool.put_back(slot)
