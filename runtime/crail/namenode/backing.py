"""The NameNode's answers about backed directories. crail.wire.backing describes each call."""

import asyncio
import errno
import functools
import itertools
import logging
import math
import time
from collections.abc import Awaitable

from crail.namenode import wallclock
from crail.namenode.state import changes as c
from crail.namenode.state import eviction, lookups, pins, tracking, writers
from crail.namenode.state.backing import attaching, demands
from crail.namenode.state.backing.fetches import Fetch
from crail.namenode.state.backing.loads import LOADS_PER_STEP, Load
from crail.namenode.state.backing.servers import Server, Waiters, wake
from crail.namenode.state.backing.work import Work
from crail.namenode.state.core import State
from crail.wire import limits
from crail.wire.backing import BackingOptions, FileRange, Jobs, ListedObject, Waiting
from crail.wire.blocks import WrittenBlock
from crail.wire.errors import path_error
from crail.wire.records import Allocation, AllocationRequest, BlockPage
from crail.wire.status import BackingStatus

log = logging.getLogger(__name__)

# How long a call is parked. A busy server reports its progress with each call.
_PARKED_SECONDS, _IDLE_SERVER_SECONDS = 0.25, 0.5


class BackingService:
    def __init__(self, state: State) -> None:
        self._state = state
        self.works = {id: Work(state, backing) for id, backing in state.backings.by_id.items()}
        self._sessions: dict[int, Server] = {}
        self._loads: dict[int, Load] = {}

    def step(self) -> None:
        """Does a few milliseconds of upkeep."""
        state, uptime = self._state, self._state.clock.uptime
        longest_silence = max(state.settings.dead_seconds, 4 * _IDLE_SERVER_SECONDS)
        for server in list(self._sessions.values()):
            if uptime - server.heard_at > longest_silence:
                self._end_session(server, "has fallen silent")
        self._step_loads(LOADS_PER_STEP)
        tracking.note_trees(state, tracking.WORK_IN_UPKEEP)
        for id, work in list(self.works.items()):
            work.step()
            if id not in state.backings.by_id:
                log.info("%r has been detached from %r", work.backing.path, work.backing.url)
                del self.works[id]

    def _step_loads(self, most: int) -> None:
        for id in list(itertools.islice(self._loads, most)):
            load = self._loads.pop(id)
            if not load.is_abandoned:
                self._loads[id] = load  # It goes last, so that all get their turn.
                load.step()

    def statuses(self) -> tuple[BackingStatus, ...]:
        return tuple(sorted(work.status(time.time()) for work in self.works.values()))

    # Readers

    def fetch_ranges(
        self, path: str, wanted: tuple[FileRange, ...], ahead: int, location: str | None
    ) -> tuple[BlockPage, ...] | Awaitable[tuple[BlockPage, ...] | Waiting]:
        if not wanted:
            raise ValueError("fetch needs a range")
        awaited = demands.request(self._state, self.works, wanted, ahead, location)
        for work in self.works.values():
            work.wake_servers()
        if awaited is None:
            pages = demands.pages_of(self._state, wanted)
            return pages or (demands.page_without_bucket(self._state, path, *wanted[0][:2]),)
        return self._await_fetch(path, wanted, *awaited)

    async def _await_fetch(
        self, path: str, wanted: tuple[FileRange, ...], work: Work, fetch: Fetch | None
    ) -> tuple[BlockPage, ...] | Waiting:
        if fetch is None or not fetch.is_over:
            await until_woken(fetch.waiters if fetch else set(), _PARKED_SECONDS)
        if fetch and fetch.error:
            raise path_error(fetch.error[0], path, fetch.error[1])
        stalled_for = work.fetches.stalled_for(fetch)
        return demands.pages_of(self._state, wanted) or Waiting(stalled_for, work.backing.delay)

    async def load(self, path: str, id: int) -> Waiting | None:
        state, covering = self._state, self._state.backings.covering(path)
        backings = [covering] if covering else state.backings.within(path)
        if (load := self._loads.get(id)) is None:
            lookups.existing(state, path)
            paths = [path] if covering else [backing.path for backing in backings]
            for each in paths:
                state.backings.require_listed(each)
            if len(self._loads) >= limits.LOADS:
                raise path_error(errno.EINPROGRESS, path, f"{limits.LOADS} loads are under way")
            load = Load(state, paths, lambda id: self.works[id].fetches, partial=False)
            self._loads[id] = load
            load.step()
            for work in self.works.values():
                work.wake_servers()
        load.asked_at = state.clock.uptime
        if not load.is_over:
            await until_woken(load.waiters, _PARKED_SECONDS)
        if not load.is_over:
            cause = next((backing.delay for backing in backings), "")
            return Waiting(state.clock.uptime - load.moved_at, cause)
        self._loads.pop(id, None)
        if load.error:
            raise path_error(load.error[0], path, load.error[1])
        return None

    def pin(self, path: str) -> tuple[str, ...]:
        return pins.pin(self._state, path)

    def take_pin_back(self, path: str) -> None:
        pins.take_pin_back(self._state, path)

    def unpin(self, path: str) -> tuple[str, ...]:
        return pins.unpin(self._state, path)

    def free(self, paths: tuple[str, ...]) -> int:
        return pins.free(self._state, paths)

    # Backing servers

    def attach(self, path: str, options: BackingOptions, name: str, earlier: int) -> int:
        state = self._state
        if replaced := self._sessions.get(earlier):
            self._end_session(replaced, "begins anew")
        if len(self._sessions) >= limits.BATCH:
            raise path_error(errno.EAGAIN, path, f"{limits.BATCH} backing servers are connected")
        backing = attaching.attach(state, path, options, wallclock.now(state))
        work = self.works.get(backing.id)
        if work is not None and work.url != options.url:
            for other in list(work.servers):
                self._end_session(other, "has been replaced by one with another URL")
            work, backing.listed_to, backing.listed_at = None, "", -math.inf
        work = self.works[backing.id] = work or Work(state, backing)
        server = Server(state.new_id(), backing.id, name, state.clock.uptime)
        self._sessions[server.session] = server
        work.servers.append(server)
        work.listing.retry_now()
        work.writes.retry_now()
        work.note_delay()
        log.info("backing server %r serves %r from %r", name, path, options.url)
        return server.session

    async def take_jobs(
        self, session: int, sequence: int, moving: tuple[int, ...], trouble: str | None
    ) -> Jobs:
        server, work = self.heard(session)
        if sequence != server.sequence:
            self._end_session(server, "has missed a reply")
            self.heard(session)
        server.sequence, server.trouble = sequence + 1, trouble
        work.fetches.note_progress(server, moving)
        work.writes.note_progress(server, moving)
        if any(jobs := work.take(server)):
            return jobs
        try:
            seconds = _PARKED_SECONDS if server.fetches or server.writes else _IDLE_SERVER_SECONDS
            await until_woken(server.waiters, seconds)
        except asyncio.CancelledError:
            # Its connection has closed, which is the quickest news of its death.
            self._end_session(server, "has left")
            raise
        return work.take(self.heard(session)[0])

    def merge_listing(
        self,
        session: int,
        job: int,
        number: int,
        page: tuple[ListedObject, ...],
        unfit: tuple[tuple[str, str], ...],
        is_last: bool,
    ) -> bool:
        server, work = self.heard(session)
        if not work.listing.is_held_by(server, job):
            return True  # The reply to the last page was lost.
        tracking.require_noted(self._state, work.backing.path)
        before = work.listing.reported
        is_done = work.listing.merge_page(number, page, unfit, is_last, wallclock.now(self._state))
        work.fetches.forget_passing_error()
        if (refusals := work.listing.reported) != before and refusals.count:
            path, (key, reason) = work.backing.path, refusals.first[0]
            log.warning(
                "%d keys make no file in %r, such as %r: %s", refusals.count, path, key, reason
            )
        return is_done

    def allocate_fetched(
        self, session: int, lease: int, blocks: tuple[tuple[int, int], ...], avoid: tuple[int, ...]
    ) -> Allocation:
        state, (server, work) = self._state, self.heard(session)
        path, granted = work.backing.path, list[bytes]()
        eviction.require_turn_to_fill(state, path)
        for job, size in blocks:
            fetch = work.fetches.held_by(server, job)
            file = state.names.file(fetch.inode) if fetch else None
            want = AllocationRequest(size, 0, False, fetch.location if fetch else None, avoid)
            try:
                granted += writers.grant(
                    state, lease, path, file.copy_rule if file else (0, 1), want
                )
            except OSError:
                if not granted:
                    raise
                break
            if sum(map(len, granted)) >= writers.GRANT_BYTES:
                break
        state.caches.fill_granted_at = state.clock.uptime
        page = lookups.page_of(state, tuple(granted))
        return Allocation(state.pool.alias(lease), page, needs_sync=False)

    def fill(
        self, session: int, lease: int, jobs: tuple[int, ...], written: tuple[WrittenBlock, ...]
    ) -> None:
        state, (server, work) = self._state, self.heard(session)
        blocks = writers.written_blocks(state, lease, work.backing.path, written)
        if unused := work.fetches.fill_all(server, jobs, blocks, lease):
            state.record(c.BlocksReturned(lease, tuple(block.key for block in unused)))
        if not work.fetches.by_id:
            self._step_loads(1)  # A short load should not have to wait for the next upkeep.
        work.wake_servers()

    def object_changed(self, session: int, job: int, now: ListedObject | None) -> None:
        server, work = self.heard(session)
        if (fetch := work.fetches.held_by(server, job)) is None or fetch.job is None:
            return
        origin, key = self._state.backings.origin(fetch.inode), fetch.job.key
        has_moved = origin and (origin.key, origin.version) != (key, fetch.job.version)
        # Write-back has moved the bytes to another object meanwhile, or may be about to say so.
        if has_moved or ((pending := work.writes.keys.get(key)) and pending.attempt):
            work.fetches.end(fetch)
            return
        work.listing.correct(key, now, wallclock.now(self._state))
        work.fetches.fail(fetch, errno.ESTALE, "its object has changed or gone in the bucket")
        work.wake_servers()

    def job_failed(self, session: int, job: int, code: int, cause: str) -> None:
        server, work = self.heard(session)
        if work.listing.is_held_by(server, job):
            work.listing.fail(code, cause)
        elif fetch := work.fetches.held_by(server, job):
            work.fetches.fail(fetch, code, cause)
        elif write := work.writes.held_by(server, job):
            work.writes.fail(write, code, cause)
        work.note_delay()

    # Admins

    def detach(self, path: str, keep_dirty: bool) -> None:
        backing = self._state.backings.covering(path)
        if backing is None:
            return
        if backing.path != path:
            raise path_error(errno.EINVAL, path, f"the backed directory is {backing.path}")
        if not backing.is_detaching:
            self.works[backing.id].begin_detaching(keep_dirty)
        raise path_error(errno.EINPROGRESS, path, "it is being detached")

    def heard(self, session: int) -> tuple[Server, Work]:
        server = self._sessions.get(session)
        if server is None:
            raise ConnectionAbortedError(errno.ECONNABORTED, "the NameNode ended this session")
        server.heard_at = self._state.clock.uptime
        return server, self.works[server.backing]

    def _end_session(self, server: Server, why: str) -> None:
        if self._sessions.pop(server.session, None):
            log.info("backing server %r %s", server.name, why)
            self.works[server.backing].give_up(server)
            wake(server.waiters)


async def until_woken(waiters: Waiters, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    woken = loop.create_future()
    waiters.add(end := functools.partial(_settle, woken))
    timer = loop.call_later(seconds, end)
    try:
        await woken
    finally:
        timer.cancel()
        waiters.discard(end)


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
