"""All that is under way for one backed directory: its servers, and the jobs for them."""

import errno
import itertools
from collections.abc import Iterator
from typing import Literal

from crail.namenode.state import tracking
from crail.namenode.state.backed import Backing
from crail.namenode.state.backing import attaching
from crail.namenode.state.backing.completing import Completions
from crail.namenode.state.backing.fetches import Fetches
from crail.namenode.state.backing.listing import Listing
from crail.namenode.state.backing.loads import Load
from crail.namenode.state.backing.servers import Server, wake
from crail.namenode.state.backing.writer_loads import WriterLoads
from crail.namenode.state.backing.writes import Writes
from crail.namenode.state.core import State
from crail.wire.backing import CheckJob, DeleteJob, Jobs, UploadJob
from crail.wire.errors import path_error
from crail.wire.status import BackingStatus

_DETACHED_AT_ONCE = 500
_PRELOAD_RETRY_SECONDS = 15.0


class Work:
    def __init__(self, state: State, backing: Backing) -> None:
        self.backing = backing
        self.url = backing.url
        self.servers: list[Server] = []
        self.listing = Listing(state, backing)
        self.fetches = Fetches(state, backing)
        self.completions = Completions(state, backing, self.fetches)
        self.writes = Writes(state, backing, self.listing, self.completions)
        self._writer_loads = WriterLoads(state, backing, self.fetches)
        self._state = state
        self._preload: Load | None = None
        self._detaching: Iterator[None] | None = None

    def take(self, server: Server) -> Jobs:
        if server not in (fit := self._fit_servers()):
            return Jobs()
        fetches = self.fetches.take(server, share=1 / len(fit))
        writes = self.writes.take(server, share=1 / len(fit))
        return Jobs(
            tuple(self.listing.take(server)),
            tuple(fetches),
            tuple(job for job in writes if isinstance(job, UploadJob)),
            tuple(job for job in writes if isinstance(job, DeleteJob)),
            tuple(job for job in writes if isinstance(job, CheckJob)),
        )

    def give_up(self, server: Server) -> None:
        """A server has gone, so others get its jobs."""
        self.servers.remove(server)
        self.listing.give_up(server)
        self.fetches.give_up(server)
        self.writes.give_up(server)
        self.note_delay()
        self.wake_servers()

    def wake_servers(self) -> None:
        """Call it when there may be new jobs, or room for more."""
        for server in sorted(self._fit_servers(), key=lambda server: server.fetch_bytes):
            if server.waiters and (
                self.fetches.can_give(server)
                or self.writes.can_give(server)
                or self.listing.is_due()
            ):
                wake(server.waiters)

    def step(self) -> None:
        """Does a few milliseconds of upkeep."""
        if self.backing.is_detaching:
            self._detaching = self._detaching or attaching.detach(self._state, self.backing)
            list(itertools.islice(self._detaching, _DETACHED_AT_ONCE))
            return
        self.fetches.measure_store()
        self._step_preload()
        self._writer_loads.step()
        self.writes.step()
        self.note_delay()
        self.wake_servers()

    def begin_detaching(self, keep_dirty: bool) -> None:
        path = self.backing.path
        if self.servers:
            names = ", ".join(server.name for server in self.servers)
            raise path_error(errno.EBUSY, path, f"stop its backing servers first ({names})")
        tracking.require_noted(self._state, path)
        if not keep_dirty and (changes := len(self.writes.keys.keys)):
            raise path_error(errno.EBUSY, path, f"{changes} changes are not in the bucket yet")
        self.completions.require_none_needed()
        for fetch in list(self.fetches.by_id.values()):
            self.fetches.fail(fetch, errno.ESTALE, "its directory has been detached")
        self._state.record(self.backing.record._replace(is_detaching=True))

    def note_delay(self) -> None:
        if self.servers:
            self.backing.delay = self._error() or "the bucket has not answered yet"
        else:
            self.backing.delay = Backing.delay

    def status(self, now: float) -> BackingStatus:
        backing, refusals, keys = self.backing, self.listing.refusals, self.writes.keys
        oldest = keys.oldest()
        return BackingStatus(
            path=backing.path,
            url=backing.url,
            write_back=backing.write_back,
            owner=backing.owner,
            state=self._phase(),
            servers=tuple(sorted(server.name for server in self.servers)),
            error=self._error(),
            files=backing.files,
            size=backing.size,
            resident_files=backing.resident_files,
            resident=backing.size - backing.absent,
            refused=refusals.count,
            refused_keys=tuple(refusals.first),
            preloaded=self._preloaded(),
            hits=backing.hits,
            misses=backing.misses,
            fetched=backing.fetched,
            evictions=backing.evictions,
            dirty_files=keys.files,
            dirty=keys.size,
            conflicts=len(keys.conflicts),
            dirty_seconds=max(0.0, now - oldest.since) if oldest else 0.0,
            deletions=keys.deletions,
            conflict_keys=keys.first_conflicts(),
            incomplete=len(keys.inherited),
        )

    def _phase(self) -> Literal["listing", "ready", "detaching"]:
        if self.backing.is_detaching:
            return "detaching"
        return "ready" if self.backing.is_listed else "listing"

    def _fit_servers(self) -> list[Server]:
        """One that has wrong keys, or is cut off from the bucket, leaves the jobs to the others."""
        return [server for server in self.servers if not server.trouble] or self.servers

    def _error(self) -> str | None:
        errors = [server.trouble for server in self.servers]
        errors += self.listing.error, self.fetches.error, self.writes.error
        return next(filter(None, errors), None)

    def _preloaded(self) -> float | None:
        backing, load = self.backing, self._preload
        if not backing.preload:
            return None
        if backing.is_preloaded and not (load and load.is_cut_short):
            return 1.0
        return min(1.0, load.resident / load.size) if load and load.size else 0.0

    def _step_preload(self) -> None:
        """It is done once, or each restart would evict what has been read since."""
        backing, load, uptime = self.backing, self._preload, self._state.clock.uptime
        if not backing.preload or not backing.is_listed:
            self._preload = None
        elif backing.is_preloaded:
            pass
        elif load is None or (load.is_over and uptime - load.moved_at > _PRELOAD_RETRY_SECONDS):
            self._preload = Load(self._state, [backing.path], lambda _: self.fetches, partial=True)
        elif not load.is_over:
            load.step()
            if load.is_over and not load.error:
                self._state.record(backing.record._replace(is_preloaded=True))
