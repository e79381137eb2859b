"""Fetches whole files and trees ahead of their readers, a window at a time."""

import errno
import itertools
from collections.abc import Callable, Iterator

from crail.namenode.state import caching
from crail.namenode.state.backed import Origin
from crail.namenode.state.backing.fetches import Fetch, Fetches, capacity, room_for_cache
from crail.namenode.state.backing.servers import Waiters, wake
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Node, nodes_beneath
from crail.wire.arena import PAGE, pages_for
from crail.wire.quantities import format_size

# A unit of work is the look at one file or block.
_WORK_AT_ONCE = 1500
_WAIT = 0
_MOST_FETCHES = 512
# A preload of more than the store has room for stops at this share of that.
_PRELOAD_SHARE = 0.8
# Objects that come or change after this many rounds are left out, or a load might never end.
_FOLLOWING_ROUNDS = 3
# A load that nobody asks about for this long is given up.
_ABANDONED_SECONDS = 5.0
LOADS_PER_STEP = 4


class Load:
    """It counts what is absent, fetches that, and counts again, since eviction goes on meanwhile.

    A load that is `partial` makes one round, and takes as much as fits.
    """

    def __init__(
        self, state: State, paths: list[str], fetches_of: Callable[[int], Fetches], partial: bool
    ) -> None:
        self.is_over = self.is_cut_short = False
        self.error: tuple[int, str] | None = None
        self.size = self.resident = 0
        self.moved_at = self.asked_at = state.clock.uptime
        self.waiters: Waiters = set()
        self._state = state
        self._paths = paths
        self._fetches_of = fetches_of
        self._partial = partial
        self._under_way: list[tuple[Fetches, Fetch]] = []
        self._steps = self._run()

    @property
    def is_abandoned(self) -> bool:
        return self._state.clock.uptime - self.asked_at > _ABANDONED_SECONDS

    def step(self) -> bool:
        """Does a few milliseconds of work, and says whether more could be done at once."""
        self._collect()
        done = 0
        while done < _WORK_AT_ONCE:
            if self.error or (work := next(self._steps, None)) is None:
                self.is_over = True
                wake(self.waiters)
                return False
            if work == _WAIT:
                return False
            done, self.moved_at = done + work, self._state.clock.uptime
        return True

    def _run(self) -> Iterator[int]:
        """Yields the work that it has done, or `_WAIT` for the servers."""
        # Inodes rise with time, so one number tells which files a round has counted.
        state, absent_before, newest = self._state, 0, 0
        for number in itertools.count():
            size = absent = still_absent = needed = 0
            counted, newest = newest, state.new_id() if number < _FOLLOWING_ROUNDS else newest
            for node, origin in self._nodes():
                if origin and node.inode < newest:
                    size, absent = size + origin.size, absent + origin.absent
                    still_absent += origin.absent if node.inode < counted else 0
                    needed += pages_for(origin.size) * PAGE
                    # What is here already must not be evicted to make room for the rest.
                    caching.note_use(state, node)
                yield 1
            self.size, self.resident = size, size - absent
            if not absent:
                return
            while not (whole := capacity(state)):
                yield _WAIT
            room = min(whole, room_for_cache(state) + self.resident)
            self.is_cut_short = needed > room
            if not self._partial and (self.is_cut_short or 0 < absent_before <= still_absent):
                cause = f"its {format_size(needed)} do not fit the store's {format_size(whole)}"
                beside = "" if needed > whole else " beside what cannot be evicted"
                self.error = errno.ENOSPC, f"{cause}{beside}; load a part, or add DataNodes"
                return
            yield from self._fetch(int(room * _PRELOAD_SHARE) if self.is_cut_short else needed)
            if self._partial:
                return
            absent_before = absent

    def _fetch(self, room: int) -> Iterator[int]:
        for node, origin in self._nodes():
            if origin and origin.absent:
                yield from self._request(node.inode, self._fetches_of(origin.backing), room)
            if origin and (room := room - pages_for(origin.size) * PAGE) <= 0:
                break
            yield 1
        while self._under_way:
            yield _WAIT

    def _request(self, inode: int, fetches: Fetches, most: int) -> Iterator[int]:
        offset = 0
        while (file := self._state.names.file(inode)) and offset < min(file.size, most):
            if len(self._under_way) >= _MOST_FETCHES or fetches.is_crowded:
                self.moved_at = max(self.moved_at, fetches.moved_at)
                yield _WAIT
                continue
            size = min(fetches.window, most - offset, file.size - offset)
            self._under_way += ((fetches, each) for each in fetches.request(file, offset, size))
            offset += size
            yield 4 + size // self._state.settings.block_size

    def _collect(self) -> None:
        waiting, self._under_way = self._under_way, []
        for fetches, fetch in waiting:
            self.moved_at = max(self.moved_at, fetch.moved_at if fetch.server else fetches.moved_at)
            if not fetch.is_over:
                self._under_way.append((fetches, fetch))
            elif fetch.is_filled:
                self.resident, self.moved_at = self.resident + fetch.size, self._state.clock.uptime
            elif fetch.error is None and (file := self._state.names.file(fetch.inode)):
                again = fetches.request(file, fetch.start, fetch.size)
                self._under_way += ((fetches, each) for each in again)
            elif fetch.error and fetch.error[0] != errno.ESTALE:
                self.error = fetch.error

    def _nodes(self) -> Iterator[tuple[Node, Origin | None]]:
        backings = self._state.backings
        for node in nodes_beneath(filter(None, map(self._state.names.find, self._paths))):
            origin = backings.origin(node.inode)
            yield node, origin if origin and origin.backing in backings.by_id else None
