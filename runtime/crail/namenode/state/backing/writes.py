"""The jobs that bring one bucket in line with its directory. A key has one job at a time.

A server may die or freeze at any moment. So it journals each upload before sending a part, and each
change before making it, and gets a *permit* for that, which the bucket honours only for a few
seconds. Whenever it is not known how a permit was used, the key rests until that has run out. Its
next job is then a *check*, which ends the upload, and looks whether the object has our bytes.
"""

import errno
import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from crail.namenode.state import changes as c
from crail.namenode.state import tracking
from crail.namenode.state.backed import Backing
from crail.namenode.state.backing import outcomes
from crail.namenode.state.backing.completing import Completions
from crail.namenode.state.backing.listing import Listing
from crail.namenode.state.backing.ordering import Need, next_for
from crail.namenode.state.backing.schedule import Schedule
from crail.namenode.state.backing.servers import Server, Waiters, wake
from crail.namenode.state.changes import KeyPending
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire.backing import CheckJob, DeleteJob, ListedObject, UploadJob
from crail.wire.errors import describe

WriteJob = UploadJob | DeleteJob | CheckJob

_JOBS_PER_SERVER = 32
_KEYS_AT_ONCE = 200
_MOST_READY = 2000
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 60.0
# Why a key waits can change without a change to the key that it waits for.
_REVIEW_SECONDS = 30.0
_JOBS = Need.CHECK, Need.UPLOAD, Need.DELETE


@dataclass
class Write:
    id: int
    key: str
    need: Need
    server: Server
    began_at: float
    # The inode that it uploads.
    inode: int = 0
    permits: int = 0
    permitted_until: float = -math.inf


class Failure(NamedTuple):
    id: int
    """Of the job, which says whether it began before or after some other event."""
    code: int
    cause: str
    pause: float
    retry_at: float


def permit_seconds(state: State) -> float:
    return max(3.0, state.settings.lease_seconds / 2)


class Writes:
    def __init__(
        self, state: State, backing: Backing, listing: Listing, completions: Completions
    ) -> None:
        self.keys = state.pending.of(backing.id)
        self.failures: dict[str, Failure] = {}
        self.by_key: dict[str, Write] = {}
        # Those who wait for any key to be settled.
        self.waiters: Waiters = set()
        self._state = state
        self._backing = backing
        self._listing = listing
        self._completions = completions
        self._by_id: dict[int, Write] = {}
        self._ready: OrderedDict[str, None] = OrderedDict()
        self._schedule = Schedule(state.clock)
        self._reviewed_at = -math.inf
        # Until when the permits of an earlier leader may last, and the keys that have had ours.
        self._earlier_permits_end = state.clock.uptime + permit_seconds(state)
        self._own_attempts: set[str] = set()
        self.keys.on_change = self._note_change

    @property
    def error(self) -> str | None:
        return next((failure.cause for failure in reversed(self.failures.values())), None)

    def step(self) -> None:
        """Does a few milliseconds of upkeep."""
        state, schedule = self._state, self._schedule
        if state.pending.trees:
            self.keys.moved_at = state.clock.uptime
            return
        if schedule.is_idle and state.clock.uptime > self._reviewed_at + _REVIEW_SECONDS:
            self._reviewed_at = state.clock.uptime
            schedule.start_over(self.keys.keys.under(""))
        for key in schedule.take_due(min(_KEYS_AT_ONCE, max(0, _MOST_READY - len(self._ready)))):
            self._consider(key)
        for key, error in self._completions.step():
            if error:
                self._note_failure(key, state.new_id(), error.errno or errno.EIO, describe(error))
            else:
                self._consider(key)

    def hurry(self, key: str, since: int) -> None:
        """Puts a key first. One that last failed before the id `since` is tried again at once."""
        if (failure := self.failures.get(key)) and failure.id < since:
            self.failures[key] = failure._replace(retry_at=0)
        if key not in self.by_key:
            self._ready[key] = None
            self._ready.move_to_end(key, last=False)

    def can_give(self, server: Server) -> bool:
        is_open = self._backing.write_back and not self._state.pending.trees
        return bool(self._ready) and is_open and server.writes < _JOBS_PER_SERVER

    def take(self, server: Server, share: float) -> list[WriteJob]:
        """Gives a server up to this `share` of the jobs that wait. It records nothing."""
        jobs: list[WriteJob] = []
        most = math.ceil(share * len(self._ready))
        for _ in range(_KEYS_AT_ONCE):
            if len(jobs) >= most or not self.can_give(server):
                break
            key = self._ready.popitem(last=False)[0]
            if (pending := self.keys.get(key)) is None or not self._is_free(pending):
                continue
            need, file, _ = next_for(self._state, self._backing, pending)
            if need not in _JOBS:
                self._schedule.add(iter([key]))
                continue
            id, uptime = self._state.new_id(), self._state.clock.uptime
            write = Write(id, key, need, server, uptime, file.inode if file else 0)
            self._by_id[id] = self.by_key[key] = write
            server.writes += 1
            jobs.append(self._job(write, pending, file))
        return jobs

    def held_by(self, server: Server, id: int) -> Write | None:
        write = self._by_id.get(id)
        return write if write and write.server is server else None

    def note_progress(self, server: Server, ids: tuple[int, ...]) -> None:
        if any(self.held_by(server, id) for id in ids):
            self.keys.moved_at = self._state.clock.uptime

    def note_upload(self, write: Write, upload: str | None, others: tuple[str, ...]) -> None:
        tracking.update(self._state, self._pending(write)._replace(upload=(upload, others)))

    def permit(self, write: Write, id: int, size: int, digest: str) -> float | None:
        """For how long the server may change the object, or None if that is no longer wanted."""
        state, pending = self._state, self._pending(write)
        needed = next_for(state, self._backing, pending._replace(attempt=None, upload=None))
        # An earlier version of a file may go up, or one that keeps changing would never get there.
        if needed.need is not write.need or write.need is Need.CHECK:
            return None
        tracking.update(state, pending._replace(attempt=(write.inode, id, size, digest)))
        self._own_attempts.add(write.key)
        write.permits += 1
        write.permitted_until = state.clock.uptime + permit_seconds(state)
        return permit_seconds(state)

    def done(self, write: Write, version: str | None, now: float) -> None:
        """The bucket has this version now. After a check, it may be the one that it had."""
        state, pending = self._state, self._pending(write)
        if write.need is Need.CHECK and (version == pending.version or not pending.attempt):
            state.record(pending._replace(upload=None, attempt=None))
        else:
            if write.need is Need.UPLOAD and self._has_changed_since(write):
                # Whoever began to wait before this job did is not owed what came after.
                waited = state.clock.uptime - write.began_at
                pending = pending._replace(id=write.id, since=now - waited)
                # A file that was renamed here during this job goes up with the next.
                pending = pending._replace(carried=0, carried_earlier=pending.carried)
            outcomes.landed(state, self._backing, pending, version)
            self.failures.pop(write.key, None)
            self.keys.moved_at = state.clock.uptime
        self._own_attempts.discard(write.key)
        self._end(write, is_sure=write.permits <= 1)

    def conflicts(self, write: Write, reason: str, theirs: ListedObject | None) -> bool:
        """Returns False if what is in the way may be the job's own change, as a check shows."""
        pending = self._pending(write)
        if not pending.attempt:
            self._state.record(pending._replace(conflict=(reason, theirs)))
            self.failures.pop(write.key, None)
        self._end(write, is_sure=False)
        return not pending.attempt

    def fail(self, write: Write, code: int, cause: str) -> None:
        """With ECANCELED, the job was overtaken by a change and nothing is wrong."""
        if code != errno.ECANCELED:
            self._note_failure(write.key, write.id, code, cause)
        self._end(write, is_sure=False)

    def give_up(self, server: Server) -> None:
        for write in [write for write in self._by_id.values() if write.server is server]:
            self._end(write, is_sure=False)

    def retry_now(self) -> None:
        """A new server may have better keys."""
        self.failures, self._reviewed_at = {}, -math.inf

    def is_resting(self, key: str) -> bool:
        return self._schedule.is_resting(key)

    def _note_change(self, key: str) -> None:
        self._listing.touch(key)
        self._schedule.note_change(key)

    def _pending(self, write: Write) -> KeyPending:
        pending = self.keys.get(write.key)
        assert pending is not None, "a key is not settled while it has a job"
        return pending

    def _has_changed_since(self, write: Write) -> bool:
        attempt = self._pending(write).attempt
        file = tracking.file_at(self._state, self._backing, write.key)
        return attempt is not None and (file is None or file.id != attempt[1])

    def _is_free(self, pending: KeyPending) -> bool:
        """Whether the key may have a job now. If not, it comes up again by itself."""
        key = pending.key
        if pending.attempt and key not in self._own_attempts:
            self._schedule.rest(key, self._earlier_permits_end)
        if (failure := self.failures.get(key)) and failure.retry_at > self._state.clock.uptime:
            return False
        return key not in self.by_key and not self._schedule.is_resting(key)

    def _consider(self, key: str) -> None:
        state = self._state
        if (pending := self.keys.get(key)) is None or key in self.by_key:
            return
        need, file, after = next_for(state, self._backing, pending)
        if need is Need.NOTHING:
            state.record(c.KeySettled(self._backing.id, key))
            self.failures.pop(key, None)
            wake(self.waiters)
        elif need is Need.TURN:
            self._schedule.wait_for(after, key)
        elif need in _JOBS and self._is_free(pending):
            self._ready[key] = None
        elif need is Need.WHOLE_HEIR and file and self._is_free(pending):
            self._completions.add(key, file)
        if file and (need is Need.DECISION or (need is Need.UPLOAD and key in self.failures)):
            self._completions.add_if_room(key, file)

    def _note_failure(self, key: str, id: int, code: int, cause: str) -> None:
        last = self.failures.pop(key, None)
        pause = min(2 * last.pause, _LAST_RETRY_SECONDS) if last else _FIRST_RETRY_SECONDS
        self.failures[key] = Failure(id, code, cause, pause, self._state.clock.uptime + pause)
        self._schedule.remind(key, self.failures[key].retry_at)
        wake(self.waiters)

    def _end(self, write: Write, is_sure: bool) -> None:
        del self._by_id[write.id], self.by_key[write.key]
        write.server.writes -= 1
        if not is_sure:
            self._schedule.rest(write.key, write.permitted_until)
        if write.need is Need.UPLOAD and is_sure:
            self._schedule.note_change(write.key)
        else:
            self._schedule.add(iter([write.key]))
        wake(self.waiters)

    def _job(self, write: Write, pending: KeyPending, file: File | None) -> WriteJob:
        if write.need is Need.CHECK:
            content = pending.attempt[2:] if pending.attempt else None
            return CheckJob(write.id, write.key, pending.version, pending.upload, content)
        if file is None:
            return DeleteJob(write.id, write.key, pending.version or tracking.MARKER)
        origin = self._state.backings.origin(file.inode)
        source = origin[1:3] if origin and origin.backing == self._backing.id else None
        return UploadJob(write.id, write.key, pending.version, file.inode, source)
