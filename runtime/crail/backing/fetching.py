"""Reads ranges of objects, and stores them as blocks.

The NameNode bounds the jobs that a server has, and their bytes, and so its memory. A thread that
has read its range stores it at once. If others are storing, it leaves the range to them, so batches
form by themselves when there are many small objects.
"""

import errno
import mmap
import threading
from collections import deque

from crail.backing.bucket import Changed
from crail.backing.session import Session
from crail.client.internal import Fetched, fill, session_of
from crail.wire import backing as calls
from crail.wire import limits
from crail.wire.backing import FetchJob

_STORING_THREADS = 2
_BATCH_BYTES = 8 << 20
# The allocator would keep a large buffer for each thread. A mapping goes back to the system.
_MAPPED_FROM = 256 << 10
# A few mappings are used again, since a new one costs a page fault for each 4 KiB.
_SPARE_BUFFERS = 8
# A lease has lapsed, or a DataNode has gone with the blocks.
_WORTH_RETRYING = errno.ESTALE, errno.EIO


class Fetcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._block_size = session_of(session.client).namenode.greeting.block_size
        self._lock = threading.Lock()
        self._unstored: deque[Fetched] = deque()
        self._storing_threads = 0
        self._read: set[int] = set()
        self._spares: deque[mmap.mmap] = deque(maxlen=_SPARE_BUFFERS)

    def being_stored(self) -> set[int]:
        """These jobs count as moving, since storing has a time-out of its own."""
        with self._lock:
            return self._read.copy()

    def fetch(self, job: FetchJob) -> None:
        session = self._session
        data = memoryview(self._buffer(job.size))
        try:
            session.bucket.read_into(
                job.key, job.version, job.offset, data, lambda: session.note_progress(job.id)
            )
        except Changed:
            self._report_change(job)
            return
        with self._lock:
            self._unstored.append((job, data))
            self._read.add(job.id)
            if self._storing_threads == _STORING_THREADS:
                return
            self._storing_threads += 1
        del data
        while self._store_next_batch():
            pass

    def _buffer(self, size: int) -> bytearray | mmap.mmap:
        if size < _MAPPED_FROM:
            return bytearray(size)
        with self._lock:
            if spare := next((each for each in self._spares if len(each) == size), None):
                self._spares.remove(spare)
            elif self._spares:
                self._spares.popleft()
        return spare or mmap.mmap(-1, size, mmap.MAP_PRIVATE)

    def _report_change(self, job: FetchJob) -> None:
        session = self._session
        now = session.bucket.head(job.key)
        if now and now.version == job.version and now.size >= job.offset + job.size:
            cause = "the bucket lists this version of it, but does not serve it"
            raise OSError(errno.EIO, cause, session.bucket.url_of(job.key))
        session.call(calls.object_changed, session.id, job.id, now)

    def _store_next_batch(self) -> bool:
        session = self._session
        if not (batch := self._take_batch()):
            return False
        jobs = [job.id for job, _ in batch]
        try:
            if not session.is_over:
                fill(session.client, session.path, session.id, batch)
        except Exception as error:
            may_pass = isinstance(error, OSError) and error.errno in _WORTH_RETRYING
            session.report_failure(jobs, error, may_pass)
        with self._lock:
            self._read.difference_update(jobs)
            buffers = (data.obj for _, data in batch)
            self._spares += (
                each
                for each in buffers
                if isinstance(each, mmap.mmap) and len(each) <= _BATCH_BYTES
            )
        return True

    def _take_batch(self) -> list[Fetched]:
        """If there is none, the caller is no longer one of the threads that store."""
        batch, size, blocks = list[Fetched](), 0, 0
        with self._lock:
            while self._unstored and len(batch) < limits.SHORT_BATCH:
                job = self._unstored[0][0]
                size, blocks = size + job.size, blocks + job.size // self._block_size + 2
                if batch and (size > _BATCH_BYTES or blocks > limits.PAGE_OF_BLOCKS):
                    break
                batch.append(self._unstored.popleft())
            self._storing_threads -= not batch
        return batch
