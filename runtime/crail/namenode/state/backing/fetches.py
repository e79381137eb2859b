"""The ranges of one backed directory's files that are to be fetched, each once however many ask.

What a reader waits for goes first, then what it may want next, then loads. Only a share of the
store is ever on its way, or what was fetched would be evicted before it is read.
"""

import enum
import errno
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from crail.namenode.state import caching, residency
from crail.namenode.state.backed import Backing
from crail.namenode.state.backing.servers import Server, Waiters, wake
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire.arena import PAGE
from crail.wire.backing import FetchJob
from crail.wire.blocks import Block

# One request to the bucket. AWS advises ranges of 8 to 16 MB.
_PIECE_BYTES = 8 << 20
_WINDOW_BYTES = 64 << 20
# What one server has under way, and so holds in its memory.
_SERVER_FETCHES, _SERVER_BYTES = 64, 96 << 20
_MOST_FETCHES = 16384
_CRAMPED_SECONDS = 30.0


class Priority(enum.IntEnum):
    WAITED_FOR = 0
    AHEAD = 1
    LOAD = 2


@dataclass(eq=False, slots=True)
class Fetch:
    id: int
    inode: int
    start: int
    end: int
    priority: Priority
    # Where its reader is, and so where its blocks should go.
    location: str | None
    server: Server | None = None
    job: FetchJob | None = None
    moved_at: float = -math.inf
    is_over: bool = False
    is_filled: bool = False
    # Why it failed, if asking again will not help.
    error: tuple[int, str] | None = None
    waiters: Waiters = field(default_factory=set)

    @property
    def size(self) -> int:
        return self.end - self.start


def capacity(state: State) -> int:
    """The bytes of the DataNodes that take new blocks."""
    return sum(member.pages for member in state.pool.placement.members) * PAGE


def room_for_cache(state: State) -> int:
    """The bytes that are free, or hold what may be evicted. It errs on the high side."""
    if state.caches.has_replicated:
        return capacity(state)
    members = state.pool.placement.members
    return sum(member.pages - member.used_pages + member.cached_pages for member in members) * PAGE


class Fetches:
    def __init__(self, state: State, backing: Backing) -> None:
        self.by_id: dict[int, Fetch] = {}
        # When any fetch last moved on, which is progress for those that wait their turn.
        self.moved_at = -math.inf
        # Why the latest fetch failed, unless one has succeeded since.
        self.error: str | None = None
        self._may_error_pass = False
        self._state = state
        self._backing = backing
        self._by_inode: dict[int, list[Fetch]] = {}
        # For each priority, those that no server has. A dict keeps the order.
        self._queues: list[dict[Fetch, None]] = [{} for _ in Priority]
        self._bytes_under_way = 0
        # Until then one block is fetched at a time, since more have found no room together.
        self._cramped_until = -math.inf
        self.measure_store()

    def measure_store(self) -> None:
        block = self._block = self._state.settings.block_size
        is_cramped = self._state.clock.uptime < self._cramped_until
        self._share = 0 if is_cramped else room_for_cache(self._state) // 4
        self.window = max(block, min(_WINDOW_BYTES, self._share // 4))
        """The most that one reader has fetched ahead of it."""
        self.piece = max(1, min(_PIECE_BYTES, self.window // 2) // block) * block

    def request(
        self,
        file: File,
        offset: int,
        size: int,
        priority: Priority = Priority.LOAD,
        location: str | None = None,
    ) -> list[Fetch]:
        """Has the absent blocks of a range fetched, up to a window of it. Returns their fetches."""
        start, end = offset - offset % self._block, offset + min(size, self.window)
        end = min(file.size, end + -end % self._block)
        known = self._by_inode.get(file.inode, ())
        found = sorted((f for f in known if f.start < end and f.end > start), key=lambda f: f.start)
        for fetch in found:
            self.hurry(fetch, priority)
        for low, high in list(_unrequested(file, start, end, found)):
            while low < high and len(self.by_id) < _MOST_FETCHES * (len(Priority) - priority):
                edge = min(high, low - low % self.piece + self.piece)
                found.append(self._add(file.inode, low, edge, priority, location))
                low = edge
        return found

    @property
    def is_crowded(self) -> bool:
        """Whether loads should wait, since the queue may soon take no more of their ranges."""
        return len(self.by_id) > _MOST_FETCHES // 2

    def forget_passing_error(self) -> None:
        """The bucket has answered again."""
        if self._may_error_pass:
            self.error = None

    def stalled_for(self, fetch: Fetch | None) -> float:
        moved_at = fetch.moved_at if fetch and fetch.server else self.moved_at
        return self._state.clock.uptime - moved_at

    def can_give(self, server: Server) -> bool:
        return self._next_for(server) is not None

    def take(self, server: Server, share: float) -> list[FetchJob]:
        """Gives a server up to this `share` of the jobs that wait."""
        jobs: list[FetchJob] = []
        most = math.ceil(share * sum(map(len, self._queues)))
        while len(jobs) < most and (fetch := self._next_for(server)):
            origin = self._state.backings.origin(fetch.inode)
            if origin is None:
                self.end(fetch)  # The file has gone, as its readers will now find.
                continue
            del self._queues[fetch.priority][fetch]
            fetch.job = FetchJob(fetch.id, origin.key, origin.version, fetch.start, fetch.size)
            fetch.server, fetch.moved_at = server, self.moved_at
            self._count(server, fetch, 1)
            jobs.append(fetch.job)
        return jobs

    def held_by(self, server: Server, id: int) -> Fetch | None:
        fetch = self.by_id.get(id)
        return fetch if fetch and fetch.server is server else None

    def note_progress(self, server: Server, ids: tuple[int, ...]) -> None:
        for id in ids:
            if fetch := self.held_by(server, id):
                fetch.moved_at = self.moved_at = self._state.clock.uptime

    def fill_all(
        self, server: Server, ids: tuple[int, ...], blocks: list[Block], lease: int
    ) -> list[Block]:
        """Shares the blocks out among these fetches. Returns those that are of no use any more."""
        state, rest, unused = self._state, deque(blocks), list[Block]()
        fetches = [fetch for id in dict.fromkeys(ids) if (fetch := self.held_by(server, id))]
        placed = [_place(rest, fetch) for fetch in fetches]
        if rest or len(fetches) < len(ids):
            raise ValueError("these blocks are not those of the server's jobs")
        for fetch, its_blocks in zip(fetches, placed, strict=True):
            file = state.names.file(fetch.inode)
            fetch.is_filled = file is not None and residency.fill(state, file, its_blocks, lease)
            if file is not None and fetch.is_filled:
                caching.note_fill(state, state.names.file(file.inode) or file, its_blocks)
            unused += () if fetch.is_filled else its_blocks
            self._backing.fetched += fetch.size
            self.moved_at, self.error = state.clock.uptime, None
            self.end(fetch)
        return unused

    def fail(self, fetch: Fetch, code: int, cause: str) -> None:
        """After EAGAIN, whoever still wants the range asks for it again."""
        if code == errno.ENOSPC and (
            fetch.size > self._block or fetch.size < self._bytes_under_way
        ):
            code = errno.EAGAIN
            self._fetch_less()
        if code != errno.ESTALE:
            self.error, self._may_error_pass = cause, code == errno.EAGAIN
        if code != errno.EAGAIN:
            fetch.error = code, cause
        self.end(fetch)

    def end(self, fetch: Fetch) -> None:
        if fetch.server:
            self._count(fetch.server, fetch, -1)
        else:
            del self._queues[fetch.priority][fetch]
        del self.by_id[fetch.id]
        (others := self._by_inode[fetch.inode]).remove(fetch)
        if not others:
            del self._by_inode[fetch.inode]
        fetch.is_over = True
        wake(fetch.waiters)

    def give_up(self, server: Server) -> None:
        """Queues a lost server's fetches again."""
        for fetch in self.by_id.values():
            if fetch.server is server:
                self._count(server, fetch, -1)
                fetch.server = None
                self._queues[fetch.priority][fetch] = None

    def _fetch_less(self) -> None:
        """Pins may leave less room than the store seems to have."""
        self._cramped_until = self._state.clock.uptime + _CRAMPED_SECONDS
        self.measure_store()
        for queue in self._queues:
            for fetch in [fetch for fetch in queue if fetch.size > self._block]:
                self.end(fetch)

    def _add(
        self, inode: int, start: int, end: int, priority: Priority, location: str | None
    ) -> Fetch:
        fetch = Fetch(self._state.new_id(), inode, start, end, priority, location)
        self.by_id[fetch.id] = fetch
        self._by_inode.setdefault(inode, []).append(fetch)
        self._queues[priority][fetch] = None
        return fetch

    def hurry(self, fetch: Fetch, priority: Priority = Priority.WAITED_FOR) -> Fetch:
        if priority < fetch.priority and fetch.server is None:
            del self._queues[fetch.priority][fetch]
            self._queues[priority][fetch] = None
        fetch.priority = min(priority, fetch.priority)
        return fetch

    def _next_for(self, server: Server) -> Fetch | None:
        fetch = next((next(iter(queue)) for queue in self._queues if queue), None)
        if fetch is None or not self._bytes_under_way:
            return fetch
        # Some room is kept for the readers that wait.
        part = 1 if fetch.priority is Priority.WAITED_FOR else 0.75
        has_room = (
            server.fetches < part * _SERVER_FETCHES
            and server.fetch_bytes + fetch.size <= part * _SERVER_BYTES
            and self._bytes_under_way + fetch.size <= part * self._share
        )
        return fetch if has_room else None

    def _count(self, server: Server, fetch: Fetch, sign: int) -> None:
        server.fetches += sign
        server.fetch_bytes += sign * fetch.size
        self._bytes_under_way += sign * fetch.size


def _place(blocks: deque[Block], fetch: Fetch) -> list[Block]:
    """Takes the first blocks, which must make up the fetch's range."""
    placed, start = [], fetch.start
    while start < fetch.end and blocks:
        placed.append(block := blocks.popleft()._replace(start=start))
        start += block.size
    if start != fetch.end:
        raise ValueError(f"the blocks of a job have {start - fetch.start} bytes, not {fetch.size}")
    return placed


def _unrequested(
    file: File, start: int, end: int, requested: list[Fetch]
) -> Iterator[tuple[int, int]]:
    """The parts of a range that are absent, and that none of these fetches, in order, covers."""
    for block in residency.blocks_between(file, start, end):
        if block.is_absent:
            low, high = max(start, block.start), min(end, block.start + block.size)
            for fetch in requested:
                if fetch.start < high and fetch.end > low:
                    yield low, fetch.start
                    low = fetch.end
            yield low, high
