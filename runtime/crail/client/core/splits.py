"""A worker's side of splits: creating and taking them, keeping their leases, and reading them."""

import contextlib
import functools
import math
import secrets

import xxhash

from crail.client.core.arguments import checked_label
from crail.client.core.batches import stat_many
from crail.client.core.driver import Driver
from crail.client.core.listings import Walk
from crail.client.core.reading import read_bytes
from crail.client.core.records import next_record
from crail.client.core.requests import ask
from crail.client.core.version import FileVersion
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.records import Holdings, Renewed, SplitAssignment, SplitPlan, Worker

_RENEWALS_PER_LEASE = 4
_LONGEST_INTERVAL = 10.0


async def create_splits(driver: Driver, name: str, paths: list[str], plan: SplitPlan) -> None:
    """Each directory among `paths` stands for the files below it."""
    files: list[str] = []
    for path, stat in zip(paths, await stat_many(driver, paths), strict=True):
        if stat and stat.is_dir:
            walk = Walk(driver, path)
            while page := await walk.next_page():
                files += (file for file, found in page if not found.is_dir)
        else:
            files.append(path)
    if len(files) > limits.SPLITS:
        raise ValueError(f"{len(files)} files are over the limit of {limits.SPLITS} splits")
    name = checked_label("the name of splits", name)
    await ask(driver, name, calls.create_splits, name, plan, tuple(files))


class SplitConsumer:
    """One worker's loop over a set of splits. It is the `LeaseHolder` of those it holds.

    Once the loop has been left early, say by an exception, a split that the program has dropped can
    never be marked done. So it is handed back, and not renewed for ever.
    """

    def __init__(self, driver: Driver, name: str, worker: str | None) -> None:
        self.driver = driver
        self.interval = _LONGEST_INTERVAL
        self.was_left_early = False
        self._name = checked_label("the name of splits", name)
        self._worker_name = None if worker is None else checked_label("a worker", str(worker))
        self._has_asked = False
        # Both hold pairs of a set's id and a split's index.
        self._held: set[tuple[int, int]] = set()
        self._dropped: set[tuple[int, int]] = set()

    def start(self, pid: int) -> None:
        """Names the worker. A loop may be made in one process and run in its forked child."""
        process = _process_id(pid)
        name = self._worker_name or process
        holder = xxhash.xxh3_64_intdigest(f"{process}/{name}".encode()) >> 1
        self._worker = Worker(name, holder, self.driver.client_id)

    async def next_split(self, wait: bool) -> SplitAssignment | None:
        """None at the end. Without `wait`, that is as soon as no split is free."""
        driver, name, backoff = self.driver, self._name, None
        while True:
            try:
                reply = await ask(
                    driver, name, calls.take_split, name, self._worker, driver.location
                )
            except FileNotFoundError:
                if not self._has_asked:
                    raise
                return None  # Another worker saw the end first, and has removed the set.
            self._has_asked = True
            if isinstance(reply, SplitAssignment):
                self._held.add((reply.id, reply.number))
                self.interval = min(reply.lease / _RENEWALS_PER_LEASE, _LONGEST_INTERVAL)
                try:
                    await driver.keep_renewing(self)
                except BaseException:
                    self._held.discard((reply.id, reply.number))
                    raise
                return reply
            if not (reply and wait):
                return None
            # Others still hold splits. Wait until each is done, or is free again for this worker.
            backoff = backoff or driver.backoff(math.inf)
            await driver.pause(backoff)

    async def settle(self, id: int, index: int, done: bool) -> None:
        """Marks a split done, or hands it back."""
        try:
            await ask(self.driver, self._name, calls.settle_split, id, self._worker, index, done)
        finally:
            self._held.discard((id, index))

    def note_dropped(self, id: int, index: int) -> None:
        """The program has dropped a split without settling it. A finalizer may call this."""
        self._dropped.add((id, index))

    async def hand_back_dropped(self) -> None:
        if self.was_left_early:
            for id, index in self._dropped.copy() & self._held.copy():
                with contextlib.suppress(OSError, ValueError):
                    await self.settle(id, index, done=False)

    @property
    def is_needed(self) -> bool:
        return bool(self._held)

    @property
    def holdings(self) -> Holdings:
        return Holdings(splits=tuple((id, self._worker, index) for id, index in self._held.copy()))

    async def after_renewal(self, driver: Driver, replies: list[Renewed]) -> None:
        if removed := {id for reply in replies for id in reply.removed_sets}:
            self._held -= {held for held in self._held.copy() if held[0] in removed}
        await self.hand_back_dropped()


class SplitInput:
    """The bytes of one split."""

    def __init__(self, driver: Driver, assignment: SplitAssignment) -> None:
        self._driver = driver
        self._assignment = assignment
        self._bounds: tuple[int, int] | None = None

    async def bounds(self) -> tuple[int, int]:
        """Its start and end. With a delimiter, both are moved forward to where a record begins."""
        if self._bounds is None:
            assignment = self._assignment
            start, end = assignment.offset, assignment.offset + assignment.size
            if assignment.delimiter is not None and assignment.size != assignment.file_size:
                file = await self._open()
                pread = functools.partial(_pread, file)
                start = await next_record(pread, file.size, assignment.delimiter, start)
                end = await next_record(pread, file.size, assignment.delimiter, end)
            self._bounds = start, end
        return self._bounds

    async def read(self) -> bytes:
        file = await self._open()
        start, end = await self.bounds()
        return await read_bytes(file, start, end - start)

    async def _open(self) -> FileVersion:
        assignment, path = self._assignment, self._assignment.path
        opened = await ask(
            self._driver, path, calls.reopen, path, assignment.inode, assignment.offset
        )
        # What has been appended since the splits were made is no part of the input.
        size = assignment.file_size
        return FileVersion(self._driver, path, opened._replace(size=size, head=opened.head[:size]))


async def _pread(file: FileVersion, size: int, offset: int) -> bytes:
    return await read_bytes(file, offset, max(0, min(size, file.size - offset)))


@functools.cache
def _process_id(pid: int) -> str:
    """Unlike a pid, this differs between pods, and between a process and its successor."""
    return secrets.token_hex(8)
