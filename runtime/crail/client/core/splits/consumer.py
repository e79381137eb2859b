"""A worker's loop over a set of splits: taking them, keeping their leases, and settling them."""

import errno
import functools
import math
import secrets
import weakref

import xxhash

from crail.client.core.arguments import checked_label
from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.client.core.splits.sets import KnownSets, create
from crail.wire import splits as calls
from crail.wire.errors import path_error
from crail.wire.records import Holdings, Renewed
from crail.wire.signals import ignoring
from crail.wire.splits import NoSplit, SplitAssignment, Worker

_RENEWALS_PER_LEASE = 4

# The loops of this process that have begun.
_consumers: "set[weakref.ref[SplitConsumer]]" = set()
# The holders, each with a set's name, that may have lost track of a split: a call to take or to
# settle one was cut short, by an interrupt or a time-out.
_in_doubt: set[tuple[int, str]] = set()


class SplitConsumer:
    """One worker's loop over a set of splits. It is the `LeaseHolder` of those that it holds.

    Once the loop has been left early, say by an exception, a split that the program has dropped can
    never be marked done. So it is handed back, and not renewed for ever.
    """

    def __init__(self, driver: Driver, known: KnownSets, name: str, worker: str | None) -> None:
        self.driver = driver
        self.interval = math.inf
        self.was_left_early = False
        # If False, it waits only for the splits of workers that seem to have died.
        self.waits_for_the_living = True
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
        _consumers.add(weakref.ref(self, _consumers.discard))

    async def next_split(self, wait: bool) -> SplitAssignment | None:
        """None at the end. Without `wait`, that is as soon as no split is free.

        The split counts as dropped until `note_received`.
        """
        try:
            while isinstance(reply := await self._take_or_wait(wait), NoSplit):
                if not await self._hand_back_lost(reply.own):
                    if reply.error:
                        raise path_error(errno.EIO, self._name, reply.error)
                    return None
            self._dropped[reply.number] = None
            self.interval = reply.lease / _RENEWALS_PER_LEASE
            self._held.add(reply.number)
            await self.driver.keep_renewing(self)
            return reply
        except BaseException:
            self.note_doubt()
            raise

    async def settle(
        self, number: int, done: bool, failure: str | None = None, driver: Driver | None = None
    ) -> None:
        """Marks a split done, or hands it back. With a `failure` that uses up an attempt."""
        arguments = self._set_id, self._worker, number, done, failure
        try:
            await ask(driver or self.driver, self._name, calls.settle_split, *arguments)
        except BaseException:
            self.note_doubt()
            raise
        finally:
            self._held.discard(number)
            self._dropped.pop(number, None)

    def note_doubt(self) -> None:
        _in_doubt.add((self._worker.holder, self._name))

    def note_received(self, number: int) -> None:
        self._dropped.pop(number, None)

    def note_dropped(self, number: int, failure: str | None) -> None:
        """The program has dropped a split without settling it. A finalizer may call this."""
        self._dropped[number] = failure

    async def hand_back_dropped(self, driver: Driver) -> bool:
        """Says whether there was any."""
        dropped = self._dropped.copy() if self.was_left_early else {}
        for number in (numbers := dropped.keys() & self._held.copy()):
            with ignoring(OSError, ValueError):
                await self.settle(number, False, dropped[number], driver)
        return bool(numbers)

    @property
    def is_needed(self) -> bool:
        return bool(self._held)

    @property
    def holdings(self) -> Holdings:
        return Holdings(splits=tuple((self._set_id, self._worker, n) for n in self._held.copy()))

    async def after_renewal(self, driver: Driver, replies: list[Renewed]) -> None:
        if any(self._set_id in reply.removed_sets for reply in replies):
            self._held.clear()
        await self.hand_back_dropped(driver)

    async def _take_or_wait(self, wait: bool) -> SplitAssignment | NoSplit:
        """While others hold splits, it waits until each is done or is free again."""
        backoff = None
        while isinstance(reply := await self._take(), NoSplit) and wait and reply.others_hold:
            if not await self._hand_back_lost(reply.own):
                if not self.waits_for_the_living and not await self._has_absent_holder():
                    return await self._take()  # A lease may have lapsed since the last try.
                backoff = backoff or self.driver.backoff(math.inf)
                await self.driver.pause(backoff)
        return reply

    async def _has_absent_holder(self) -> bool:
        return await ask(self.driver, self._name, calls.has_absent_holder, self._set_id)

    async def _hand_back_lost(self, own: tuple[int, ...]) -> bool:
        """Frees what the worker holds and the program does not. Says whether there was any."""
        holder = self._worker.holder
        begun = [loop for each in (_consumers.copy() if own else ()) if (loop := each())]
        loops = [it for it in begun if (it._worker.holder, it._set_id) == (holder, self._set_id)]
        is_in_doubt = (holder, self._name) in _in_doubt
        lost = set(own if is_in_doubt else ()).difference(*(loop._held.copy() for loop in loops))
        _in_doubt.discard((holder, self._name))
        for number in lost:
            await self.settle(number, done=False)
        return any([lost, *[await loop.hand_back_dropped(self.driver) for loop in loops]])

    async def _take(self) -> SplitAssignment | NoSplit:
        driver, name = self.driver, self._name
        arguments = name, self._set_id, self._worker, driver.location
        try:
            reply = await ask(driver, name, calls.take_split, *arguments)
        except FileNotFoundError:
            if self._set_id or not (created := self._known.created.get(name)):
                raise
            # Since this client created the set, other workers have finished and removed it.
            if broadcast := self._known.broadcasts.get(name):
                await create(driver, self._known, name, *broadcast)  # This worker needs it all too.
            else:
                self._set_id = self._known.worked_on.get(name, created)
            return await self._take()
        self._set_id = reply.id
        self._known.note_worked_on(name, reply.id)
        return reply


@functools.cache
def _process_id(pid: int) -> str:
    """Unlike a pid, this differs between pods, and between a process and its successor."""
    return secrets.token_hex(8)
