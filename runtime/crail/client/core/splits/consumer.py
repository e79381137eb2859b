"""A worker's loop over a set of splits: taking them, keeping their leases, and settling them."""

import contextlib
import errno
import functools
import math
import secrets

import xxhash

from crail.client.core.arguments import checked_label
from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.client.core.splits.sets import KnownSets
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.records import Holdings, NoSplit, Renewed, SplitAssignment, Worker

_RENEWALS_PER_LEASE = 4


class SplitConsumer:
    """One worker's loop over a set of splits. It is the `LeaseHolder` of those that it holds.

    Once the loop has been left early, say by an exception, a split that the program has dropped can
    never be marked done. So it is handed back, and not renewed for ever.
    """

    def __init__(self, driver: Driver, known: KnownSets, name: str, worker: str | None) -> None:
        self.driver = driver
        self.interval = math.inf
        self.was_left_early = False
        self._known = known
        self._name = checked_label("the name of splits", name)
        self._worker_name = None if worker is None else checked_label("a worker", str(worker))
        # The loop stays with the set that it began on, even if another takes its name.
        self._set_id = 0
        self._held: set[int] = set()
        # By number, why each has failed, or None if it has not.
        self._dropped: dict[int, str | None] = {}

    def start(self, pid: int) -> None:
        """Names the worker. A loop may be made in one process and run in its forked child."""
        process = _process_id(pid)
        name = self._worker_name or process
        holder = xxhash.xxh3_64_intdigest(f"{process}/{name}".encode()) >> 1
        self._worker = Worker(name, holder, self.driver.client_id)

    async def next_split(self, wait: bool) -> SplitAssignment | None:
        """None at the end. Without `wait`, that is as soon as no split is free."""
        driver, backoff = self.driver, None
        while isinstance(reply := await self._take(), NoSplit):
            if not (wait and reply.others_hold):
                if reply.error:
                    raise path_error(errno.EIO, self._name, reply.error)
                return None
            # Others still hold splits. Wait until each is done, or is free again for this worker.
            backoff = backoff or driver.backoff(math.inf)
            await driver.pause(backoff)
        try:
            self._held.add(reply.number)
            self.interval = reply.lease / _RENEWALS_PER_LEASE
            await driver.keep_renewing(self)
        except BaseException:
            self._held.discard(reply.number)
            raise
        return reply

    async def settle(self, number: int, done: bool, failure: str | None = None) -> None:
        """Marks a split done, or hands it back. With a `failure` that uses up an attempt."""
        arguments = self._set_id, self._worker, number, done, failure
        try:
            await ask(self.driver, self._name, calls.settle_split, *arguments)
        finally:
            self._held.discard(number)
            self._dropped.pop(number, None)

    def note_dropped(self, number: int, failure: str | None) -> None:
        """The program has dropped a split without settling it. A finalizer may call this."""
        self._dropped[number] = failure

    async def hand_back_dropped(self) -> None:
        if self.was_left_early:
            for number, failure in self._dropped.copy().items():
                if number in self._held:
                    with contextlib.suppress(OSError, ValueError):
                        await self.settle(number, False, failure)

    @property
    def is_needed(self) -> bool:
        return bool(self._held)

    @property
    def holdings(self) -> Holdings:
        return Holdings(splits=tuple((self._set_id, self._worker, n) for n in self._held.copy()))

    async def after_renewal(self, driver: Driver, replies: list[Renewed]) -> None:
        if any(self._set_id in reply.removed_sets for reply in replies):
            self._held.clear()
        await self.hand_back_dropped()

    async def _take(self) -> SplitAssignment | NoSplit:
        driver, name = self.driver, self._name
        arguments = name, self._set_id, self._worker, driver.location
        try:
            reply = await ask(driver, name, calls.take_split, *arguments)
        except FileNotFoundError:
            if self._set_id or not (created := self._known.created.get(name)):
                raise
            # Since this client created the set, other workers have finished and removed it.
            self._set_id = created
            return await self._take()
        self._set_id = reply.id
        self._known.note_worked_on(name, reply.id)
        return reply


@functools.cache
def _process_id(pid: int) -> str:
    """Unlike a pid, this differs between pods, and between a process and its successor."""
    return secrets.token_hex(8)
