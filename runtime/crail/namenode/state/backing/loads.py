"""Fetches whole files and trees ahead of their readers, a window at a time."""

import errno
from collections.abc import Callable, Iterator

from crail.namenode.state.backed import Origin
from crail.namenode.state.backing.fetches import Fetch, Fetches, capacity
from crail.namenode.state.backing.servers import Waiters, wake
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Node, nodes_beneath
from crail.wire.arena import PAGE, pages_for
from crail.wire.quantities import format_size

_FILES_AT_ONCE = 1000
_MOST_FETCHES = 512
# A preload of more than the store holds stops at this share of it.
_PRELOAD_SHARE = 0.8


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

    def step(self) -> None:
        """Does a few milliseconds of work."""
        self._collect()
        for _ in range(_FILES_AT_ONCE):
            if self.error or (is_busy := next(self._steps, None)) is None:
                self.is_over = True
                wake(self.waiters)
                return
            if not is_busy:
                return

    def _run(self) -> Iterator[bool]:
        """Yields True after a unit of work, and False to wait for the servers."""
        absent_before = None
        while True:
            size = absent = room_needed = 0
            for _, origin in self._nodes():
                if origin:
                    size, absent = size + origin.size, absent + origin.absent
                    room_needed += pages_for(origin.size) * PAGE
                self.moved_at = self._state.clock.uptime
                yield True
            self.size, self.resident = size, size - absent
            if not absent:
                return
            while not (room := capacity(self._state)):
                yield False
            self.is_cut_short = room_needed > room
            if not self._partial and (self.is_cut_short or absent >= (absent_before or size + 1)):
                cause = f"its {format_size(room_needed)} do not fit the store's {format_size(room)}"
                beside = "" if self.is_cut_short else " beside what cannot be evicted"
                self.error = errno.ENOSPC, f"{cause}{beside}; load a part, or add DataNodes"
                return
            yield from self._fetch(int(room * _PRELOAD_SHARE) if self.is_cut_short else room_needed)
            if self._partial:
                return
            absent_before = absent

    def _fetch(self, room: int) -> Iterator[bool]:
        for node, origin in self._nodes():
            if origin and origin.absent:
                yield from self._request(node.inode, self._fetches_of(origin.backing), room)
            if origin and (room := room - pages_for(origin.size) * PAGE) <= 0:
                break
            yield True
        while self._under_way:
            yield False

    def _request(self, inode: int, fetches: Fetches, most: int) -> Iterator[bool]:
        offset = 0
        while (file := self._state.names.file(inode)) and offset < min(file.size, most):
            if len(self._under_way) >= _MOST_FETCHES:
                yield False
                continue
            size = min(fetches.window, most - offset)
            self._under_way += ((fetches, each) for each in fetches.request(file, offset, size))
            offset += size
            yield True

    def _collect(self) -> None:
        waiting, self._under_way = self._under_way, []
        for fetches, fetch in waiting:
            self.moved_at = max(self.moved_at, fetch.moved_at)
            if not fetch.is_over:
                self._under_way.append((fetches, fetch))
            elif fetch.error is None and (file := self._state.names.file(fetch.inode)):
                again = [] if fetch.is_filled else fetches.request(file, fetch.start, fetch.size)
                self._under_way += ((fetches, each) for each in again)
                self.resident += fetch.is_filled * fetch.size
            elif fetch.error and fetch.error[0] != errno.ESTALE:
                self.error = fetch.error
        if waiting:
            self.moved_at = max(self.moved_at, waiting[0][0].moved_at)

    def _nodes(self) -> Iterator[tuple[Node, Origin | None]]:
        backings = self._state.backings
        for node in nodes_beneath(filter(None, map(self._state.names.find, self._paths))):
            origin = backings.origin(node.inode)
            yield node, origin if origin and origin.backing in backings.by_id else None
