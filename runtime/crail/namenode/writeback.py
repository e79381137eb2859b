"""The NameNode's answers about write-back. crail.wire.backing describes each call."""

import asyncio
import errno
import functools
import logging

from crail.namenode import wallclock
from crail.namenode.backing import BackingService, until_woken
from crail.namenode.state import tracking
from crail.namenode.state.backing import persisting
from crail.namenode.state.backing.work import Work
from crail.namenode.state.backing.writes import Write
from crail.namenode.state.core import State
from crail.wire.backing import Keep, ListedObject
from crail.wire.errors import path_error

log = logging.getLogger(__name__)

_PARKED_SECONDS = 0.25
_KEYS_AT_ONCE = 200


class WriteBackService:
    def __init__(self, state: State, backings: BackingService) -> None:
        self._state = state
        self._backings = backings
        self._now = functools.partial(wallclock.now, state)

    def begin_persist(self, path: str, keep: Keep | None) -> int | None:
        state = self._state
        tracking.require_noted(state, path)
        persisting.require_place(state, path)
        if keep and not persisting.decide(state, path, keep, self._now()):
            return None
        return state.new_id()

    async def persisted(self, path: str, mark: int) -> None:
        # Conflicts are raised last, so that all else is in the buckets by then.
        conflict = None
        for backing, top in persisting.places(self._state, path):
            if (work := self._backings.works.get(backing.id)) is None:
                continue
            if isinstance(
                obstacle := await self._look_over(work, path, top, mark), BlockingIOError
            ):
                work.wake_servers()
                await until_woken(work.writes.waiters, _PARKED_SECONDS)
                obstacle = await self._look_over(work, path, top, mark)
            if obstacle and obstacle.errno != errno.ESTALE:
                raise obstacle
            conflict = conflict or obstacle
        if conflict:
            raise conflict
        # Detaching gives up what was pending, which must not look like success.
        found = persisting.places(self._state, path)
        if not found or any(backing.is_detaching for backing, _ in found):
            raise path_error(errno.EINVAL, path, "its directory has been detached from the bucket")

    def note_upload(
        self, session: int, job: int, upload: str | None, others: tuple[str, ...]
    ) -> None:
        work, write = self._held(session, job)
        if write is None:
            raise OSError(errno.ECANCELED, "the job has ended")
        work.writes.note_upload(write, upload, others)

    def permit_write(self, session: int, job: int, id: int, size: int, digest: str) -> float | None:
        work, write = self._held(session, job)
        tracking.require_noted(self._state, work.backing.path)
        return work.writes.permit(write, id, size, digest) if write else None

    def write_done(self, session: int, job: int, version: str | None) -> None:
        work, write = self._held(session, job)
        tracking.require_noted(self._state, work.backing.path)
        if write:
            work.writes.done(write, version, self._now())
            work.wake_servers()

    def write_conflicts(
        self, session: int, job: int, reason: str, theirs: ListedObject | None
    ) -> None:
        work, write = self._held(session, job)
        if write and work.writes.conflicts(write, reason, theirs):
            log.warning("%r is in conflict: %s", work.backing.prefix + write.key, reason)

    def _held(self, session: int, job: int) -> tuple[Work, Write | None]:
        """There is no job if the reply to the call that ended it was lost."""
        server, work = self._backings.heard(session)
        return work, work.writes.held_by(server, job)

    async def _look_over(self, work: Work, path: str, top: str, mark: int) -> OSError | None:
        steps = persisting.look_over(self._state, work, path, top, mark)
        for count, obstacle in enumerate(steps, 1):
            if obstacle:
                return obstacle
            if count % _KEYS_AT_ONCE == 0:
                await asyncio.sleep(0)
        return None
