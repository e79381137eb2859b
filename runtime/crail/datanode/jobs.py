"""Checks this member's copies, and fetches from other members those that it should have."""

import contextlib
import logging
import queue
import threading
import time

from crail.datanode.arena import Arena
from crail.endpoints.blocking import BlockingDataNodes, run
from crail.endpoints.copies import Miss, locate, read_any_copy
from crail.endpoints.group import EndpointGroup
from crail.rpc.client import RpcClient
from crail.wire import namenode as calls
from crail.wire.blocks import Block, Copy, unpack_block
from crail.wire.errors import describe
from crail.wire.records import Job

log = logging.getLogger(__name__)

_REPORT_EVERY = 16


class Jobs:
    """Its queue needs no bound, because the NameNode has only so many jobs open for a member."""

    def __init__(self, arena: Arena, namenode: RpcClient, group: EndpointGroup, rate: int) -> None:
        self.session = 0
        # Held while pages or stamps change. Once a new session has begun, the NameNode may have
        # given an old job's pages to someone else, so that job must not touch them.
        self.lock = threading.Lock()
        self._arena = arena
        self._namenode = namenode
        self._group = group
        self._rate = rate
        self._queue: queue.SimpleQueue[tuple[int, Job]] = queue.SimpleQueue()

    def begin_session(self, session: int) -> None:
        with self.lock:
            self.session = session

    def add(self, jobs: tuple[Job, ...]) -> None:
        for job in jobs:
            self._queue.put((self.session, job))

    def work(self) -> None:
        outcomes: dict[int, list[tuple[int, bool]]] = {}
        while True:
            session, job = self._queue.get()
            if session == self.session:
                outcomes.setdefault(session, []).append((job.generation, self.do(session, job)))
            done = outcomes.get(self.session, [])
            if self._queue.empty() or len(done) >= _REPORT_EVERY:
                if done and session == self.session:
                    self._report(session, done)
                outcomes.clear()

    def do(self, session: int, job: Job) -> bool:
        """Whether this member has a good copy afterwards."""
        block = unpack_block(job.block)
        return self._copy(session, job, block) if job.target else self._check(job, block)

    def _check(self, job: Job, block: Block) -> bool:
        (copy,) = (copy for copy in block.copies if copy.generation == job.generation)
        if self._arena.holds(copy, block.size, block.checksum):
            return True
        log.warning("a copy is damaged or gone: file %d at byte %d", job.inode, block.start)
        with self.lock:
            self._arena.unstamp(copy)
        return False

    def _copy(self, session: int, job: Job, block: Block) -> bool:
        def on_miss(miss: Miss) -> None:
            if miss.error is None:
                with contextlib.suppress(OSError):
                    self._namenode.call(calls.suspect, job.inode, block.start, miss.copy.generation)

        due = time.monotonic() + block.size / self._rate
        data = memoryview(bytearray(block.size))
        located = locate(block, {peer.number: peer for peer in job.peers}, None)
        misses: list[Miss] = []
        is_read = run(read_any_copy(BlockingDataNodes(self._group), located, 0, data, misses))
        for miss in misses:
            on_miss(miss)
        if not is_read:
            return False
        with self.lock:
            if session != self.session:
                return False
            self._arena.write(Copy(0, job.generation, job.target), data)
        time.sleep(max(0, due - time.monotonic()))
        return True

    def _report(self, session: int, outcomes: list[tuple[int, bool]]) -> None:
        try:
            self._namenode.call(calls.report, session, tuple(outcomes))
        except OSError as error:
            # The NameNode would wait for these for ever; a new session lets it plan them again.
            log.warning("could not report to the NameNode: %s", describe(error))
            with self.lock:
                if self.session == session:
                    self.session = 0
