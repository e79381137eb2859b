"""When a backed directory's bucket is listed, and by which server. Lookups never list it."""

import errno
import itertools
from collections.abc import Iterator

from crail.namenode.state.backed import Backing
from crail.namenode.state.backing.merging import Merge, Refusals
from crail.namenode.state.backing.servers import Server
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire.backing import ListedObject, ListJob
from crail.wire.quantities import format_size

_WORK_AT_ONCE = 2500
# A listing begins this much of `refresh` after the last began, which leaves time to reach a key.
_EARLY = 0.8
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 15.0


class Listing:
    def __init__(self, state: State, backing: Backing) -> None:
        # The refusals of the last whole listing.
        self.reported = Refusals()
        self.error: str | None = None
        self._state = state
        self._backing = backing
        self._merge: Merge | None = None
        self._began_at: float | None = None
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
        self._server: Server | None = None
        self._job = 0
        # The number of the server's next page, and the rest of the work on it, if that has begun.
        self._number = 0
        self._steps: Iterator[int] | None = None
        # The keys of which something is known that may be newer than the listing under way.
        self._touched: set[str] = set()

    @property
    def refusals(self) -> Refusals:
        merge, last = self._merge, self.reported
        return merge.refusals if merge and merge.refusals.count > last.count else last

    def may_change(self, key: str) -> bool:
        """Whether the listing may make, replace or remove the file or directory of this key."""
        return key not in self._touched and not self._state.pending.of(self._backing.id).get(key)

    def touch(self, key: str) -> None:
        """Says that an object has just been changed, or been seen to have changed."""
        if self._merge is not None:
            self._touched.add(key)

    def is_due(self) -> bool:
        uptime, began_at = self._state.clock.uptime, self._began_at
        if self._server is not None or uptime < self._retry_at:
            return False
        is_old = began_at is None or uptime >= began_at + _EARLY * self._backing.refresh
        return is_old or self._merge is not None

    def take(self, server: Server) -> list[ListJob]:
        """A listing that was cut short goes on where it was."""
        if not self.is_due():
            return []
        if self._merge is None:
            self._merge = Merge(self._state, self._backing, self.may_change)
            self._began_at = self._state.clock.uptime
        self._server, self._job, self._number = server, self._state.new_id(), 0
        return [ListJob(self._job, self._merge.reached)]

    def is_held_by(self, server: Server, job: int) -> bool:
        return self._server is server and self._job == job

    def merge_page(
        self,
        number: int,
        page: tuple[ListedObject, ...],
        unfit: tuple[tuple[str, str], ...],
        is_last: bool,
        now: float,
    ) -> bool:
        """Does some milliseconds of work on a page, and says whether that has finished it."""
        merge, backing = self._merge, self._backing
        if merge is None or number < self._number:
            return True
        if self._steps is None:
            _require_order(merge.reached, page)
            self._steps = merge.page(page, is_last)
        merge.now, backing.listed_at = now, self._state.clock.uptime
        if any(work >= _WORK_AT_ONCE for work in itertools.accumulate(self._steps)):
            return False
        for key, reason in unfit:
            merge.refusals.add(key, reason)
        self._steps, self._number, self._retry_seconds = None, number + 1, _FIRST_RETRY_SECONDS
        if merge.lacks_memory:
            memory = format_size(self._state.settings.memory)
            cause = f"its names do not fit the NameNode's {memory} of memory; raise its --memory"
            self.error, backing.failure = cause, (errno.ENOSPC, cause)
        elif merge.reached >= backing.listed_to or is_last or backing.is_listed:
            self.error, backing.failure, backing.listed_to = None, None, merge.reached
        if is_last:
            self._finish(merge)
        return True

    def correct(self, key: str, listed: ListedObject | None, now: float) -> None:
        """Follows one object that a server has found changed or gone, between listings."""
        self._touched.discard(key)
        merge = Merge(self._state, self._backing, self.may_change)
        merge.now = now
        if isinstance(file := self._state.names.find(self._backing.prefix + key), File):
            if listed is None:
                merge.remove(file, key)
            else:
                merge.take((key, *listed[1:]))
        self.touch(key)

    def fail(self, code: int, cause: str) -> None:
        self.error = cause
        self._backing.failure = None if code == errno.EAGAIN else (code, cause)
        self._retry_at = self._state.clock.uptime + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        self._server = self._steps = None

    def retry_now(self) -> None:
        """A new server may have better keys."""
        self._retry_at, self._backing.failure = 0.0, None
        if not self._backing.is_listed and self._merge is None:
            self._began_at = None

    def give_up(self, server: Server) -> None:
        if self._server is server:
            self._server = self._steps = None

    def _finish(self, merge: Merge) -> None:
        self.reported, self._merge, self._server = merge.refusals, None, None
        self._touched = set()
        if not (self._backing.is_listed or merge.lacks_memory):
            self._state.record(self._backing.record._replace(is_listed=True))


def _require_order(after: str, page: tuple[ListedObject, ...]) -> None:
    """Otherwise files would be removed for keys that are still to come."""
    keys = [after] * bool(after) + [key for key, *_ in page]
    for earlier, later in itertools.pairwise(keys):
        if later <= earlier:
            raise ValueError(f"the bucket lists {later!r} after {earlier!r}, which is out of order")
