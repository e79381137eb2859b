"""Checks this member's copies, and fetches from other members those that it should have."""

import contextlib
import io
import logging
import queue
import threading
import time

from crail.datanode.arena import Arena
from crail.endpoints.blocking import BlockingDataNodes, run
from crail.endpoints.copies import Miss, locate, read_any_copy
from crail.endpoints.group import EndpointGroup
from crail.rpc.client import RpcClient
from crail.wire import cluster as cluster_calls
from crail.wire import namenode as calls
from crail.wire.blocks import Block, Copy, unpack_block
from crail.wire.cluster import Job
from crail.wire.errors import describe

log = logging.getLogger(__name__)

_REPORT_EVERY = 16


class Jobs:
    """Its queue needs no bound, because the NameNode has only so many jobs open for a member."""

    def __init__(self, arena: Arena, namenode: RpcClient, group: EndpointGroup, rate: int) -> None:
        self.session = 0
        # Held while pages or stamps change. Once a new session has begun, the NameNode may have
        # given an old job's pages to someone else, so that job must not touch them.
        self._lock = threading.Lock()
        self._arena = arena
        self._namenode = namenode
        self._group = group
        self._rate = rate
        self._queue: queue.SimpleQueue[tuple[int, Job]] = queue.SimpleQueue()

    def begin_session(self, session: int) -> None:
        with self._lock:
            self.session = session

    def add(self, jobs: tuple[Job, ...]) -> None:
        for job in jobs:
            self._queue.put((self.session, job))

    def work(self) -> None:
        """Does job after job, and reports on them a few at a time."""
        storage = self._arena.storage
        while True:
            session, job = self._queue.get()
            failed_syncs, outcomes = storage.failed_syncs, []
            while session == self.session:
                outcomes.append((job, self._do(session, job)))
                if self._queue.empty() or len(outcomes) >= _REPORT_EVERY:
                    self._report(session, outcomes, failed_syncs)
                    break
                its_session, job = self._queue.get()
                if its_session != session:
                    session, outcomes = its_session, []

    def _do(self, session: int, job: Job) -> bool | None:
        """Whether this member has a good copy afterwards, or None if its disk gave an error."""
        block = unpack_block(job.block)
        due = time.monotonic() + block.size / self._rate
        try:
            return (self._copy if job.target else self._check)(session, job, block)
        except OSError as error:
            log.error("file %d at byte %d: %s", job.inode, block.start, describe(error))
            return None
        finally:
            time.sleep(max(0, due - time.monotonic()))

    def _check(self, session: int, job: Job, block: Block) -> bool:
        """The block's checksum decides. If only stamps are wrong, they are put right."""
        (copy,) = (copy for copy in block.copies if copy.generation == job.generation)
        if (stamps := self._arena.stamps_if_good(block, copy)) is None:
            log.warning("a copy is damaged or gone: file %d at byte %d", job.inode, block.start)
            return False
        with self._lock:
            if session == self.session:
                self._arena.mend_stamps(block, copy, stamps)
        return True

    def _copy(self, session: int, job: Job, block: Block) -> bool:
        data = io.BytesIO(bytes(block.size))
        located = locate(block, {peer.number: peer for peer in job.peers}, None)
        misses: list[Miss] = []
        is_read = run(
            read_any_copy(BlockingDataNodes(self._group), located, 0, data.getbuffer(), misses)
        )
        for miss in misses:
            if miss.error is None:
                with contextlib.suppress(OSError):
                    self._namenode.call(calls.suspect, job.inode, block.start, miss.copy.generation)
        if not is_read:
            return False
        with self._lock:
            if session != self.session:
                return False
            spans = Copy(0, job.generation, job.target).spans(0, block.size)
            return self._arena.write(spans, job.generation, data.readinto) == block.checksum

    def _report(
        self, session: int, outcomes: list[tuple[Job, bool | None]], failed_syncs: int
    ) -> None:
        try:
            # The NameNode may drop another copy for a new one, and call that copy's member drained.
            self._arena.storage.sync(failed_syncs)
        except OSError:
            outcomes = [(job, None if job.target else is_good) for job, is_good in outcomes]
        try:
            reported = tuple((job.generation, is_good) for job, is_good in outcomes)
            self._namenode.call(cluster_calls.report, session, reported)
        except OSError as error:
            # The NameNode would wait for these for ever; a new session lets it plan them again.
            log.warning("could not report to the NameNode: %s", describe(error))
            with self._lock:
                if self.session == session:
                    self.session = 0
