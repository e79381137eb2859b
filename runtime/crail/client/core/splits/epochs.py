"""A trainer's passes over a set of splits, and its own record of what it has had.

The NameNode knows which splits are done. A checkpoint may be older than that, so the trainer keeps
a `Progress` too, and when it is restored the set is made to agree with it.
"""

import errno
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.client.core.splits.consumer import SplitConsumer
from crail.client.core.splits.sets import KnownSets
from crail.wire import limits
from crail.wire import splits as calls
from crail.wire.splits import SplitAssignment, SplitsEpoch

# A split's number, and how many of its first samples the trainer has had, or ALL.
Mark = tuple[int, int]
ALL = -1

_FORMAT = 1
_SEEDS = 1 << 63
_START_OVER = "to start from the beginning, call load_state_dict({})"


@dataclass
class Progress:
    """Splits are counted by their numbers, which depend on the `seed` of this epoch's order."""

    name: str
    epoch: int = 0
    seed: int | None = None
    digest: str = ""
    """Stands for the paths, sizes and cuts of the input."""
    done: bytearray = field(default_factory=bytearray)
    """A bit for each split."""
    partial: dict[int, int] = field(default_factory=dict)
    first_id: int | None = 0
    """That of the set on which this was made, or 0. None if the set must be made to agree."""

    @property
    def is_empty(self) -> bool:
        return not (self.done or self.partial)

    def is_done(self, number: int) -> bool:
        return number // 8 < len(self.done) and bool(self.done[number // 8] >> number % 8 & 1)

    def done_numbers(self) -> Iterator[int]:
        return filter(self.is_done, range(8 * len(self.done)))

    def note(self, marks: Iterable[Mark]) -> None:
        for number, count in marks:
            if count == ALL:
                self.done += bytes(max(0, number // 8 + 1 - len(self.done)))
                self.done[number // 8] |= 1 << number % 8
                self.partial.pop(number, None)
            elif not self.is_done(number):
                self.partial[number] = count

    def to_state(self) -> dict[str, Any]:
        """Plain values under fixed keys, since a distributed checkpoint loads key by key."""
        return {
            "format": _FORMAT,
            "name": self.name,
            "epoch": self.epoch,
            "seed": self.seed,
            "digest": self.digest,
            "done": self.done.hex(),
            "partial": sorted(map(list, self.partial.items())),
        }

    @classmethod
    def from_state(cls, name: str, state: Mapping[str, Any]) -> Self:
        """An empty `state` stands for the beginning."""
        match state:
            case {
                "format": 1,
                "name": str(saved_name),
                "epoch": int(epoch),
                "seed": int() | None as seed,
                "digest": str(digest),
                "done": str(done),
                "partial": list(partial),
            } if _are_counts(epoch, seed or 0) and all(map(_is_pair, partial)):
                progress = cls(name, epoch, seed, digest, _bits(done), dict(partial), None)
                if saved_name != name and not progress.is_empty:
                    cause = f"this is the state of a loader of {saved_name!r}, not of {name!r}"
                    raise ValueError(f"{cause}; make the loader with that name")
                return progress
            case {"format": int(newer)} if newer > _FORMAT:
                raise ValueError(f"the loader's state has the newer format {newer}; upgrade crail")
            case {} if not state:
                return cls(name, first_id=None)
        raise ValueError(f"this is not what a SplitLoader's state_dict returns: {state!r:.200}")


def _are_counts(*values: object) -> bool:
    return all(isinstance(value, int) and 0 <= value < _SEEDS for value in values)


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and _are_counts(*value)


def _bits(text: str) -> bytearray:
    try:
        return bytearray.fromhex(text)
    except ValueError:
        raise ValueError("the loader's state is damaged: 'done' is not hexadecimal") from None


async def begin_epoch(driver: Driver, progress: Progress, shuffles: bool) -> tuple[Progress, int]:
    """Brings the set to the epoch of `progress`, and returns the progress to go on from.

    With that comes the set's id, or 0 if others have left that epoch behind.
    """
    name, epoch, first_id = progress.name, progress.epoch, progress.first_id
    while True:
        found = await ask(driver, name, calls.find_epoch, name)
        if found.plan.mode == "broadcast":
            raise ValueError(f"a SplitLoader needs {name!r} in the mode 'local' or 'queue'")
        is_new = (epoch, first_id) == (0, 0)
        is_restored = first_id is None or (is_new and await _is_left_over(driver, name, found))
        if progress.is_empty or not (is_restored or first_id == found.first_id):
            progress = Progress(name, epoch, _seed_for(found, epoch, shuffles), found.digest)
        elif progress.digest != found.digest:
            cause = f"the files or cuts of {name!r} are not those of the loader's state"
            raise ValueError(f"{cause}; create the splits as they were or, {_START_OVER}")
        id = found.id
        if not is_restored and found.epoch > epoch:
            id = 0
        elif not is_restored and found.epoch == epoch and found.is_begun:
            progress = _in_order_of(found, progress)
        elif is_restored or (found.epoch, found.seed) != (epoch, progress.seed):
            if not (id := await ask(driver, name, calls.restart_splits, id, epoch, progress.seed)):
                continue
            await _finish(driver, name, id, progress.done_numbers())
        progress.first_id = found.first_id
        return progress, id


async def _is_left_over(driver: Driver, name: str, found: SplitsEpoch) -> bool:
    """Whether an earlier run has used up the first epoch, and nobody is at work on the set now."""
    total, done, leased, failed = await ask(driver, name, calls.splits_status, name)
    return not leased and (found.epoch > 0 or done + failed == total)


def _seed_for(found: SplitsEpoch, epoch: int, shuffles: bool) -> int | None:
    if found.plan.seed is None and not shuffles:
        return None
    return ((found.plan.seed or 0) + epoch) % _SEEDS


def _in_order_of(found: SplitsEpoch, progress: Progress) -> Progress:
    """Whoever began the epoch has chosen its order, and numbers of another order mean nothing."""
    if progress.seed == found.seed:
        return progress
    return Progress(progress.name, progress.epoch, found.seed, found.digest)


async def _finish(driver: Driver, name: str, id: int, numbers: Iterable[int]) -> None:
    rest = iter(numbers)
    while page := tuple(itertools.islice(rest, limits.BATCH)):
        await ask(driver, name, calls.finish_splits, id, page)


class EpochConsumer(SplitConsumer):
    """Holds the splits of a trainer's process. One thread may take while another finishes."""

    def __init__(
        self, driver: Driver, progress: Progress, id: int, pid: int, is_shared: bool
    ) -> None:
        super().__init__(driver, KnownSets(), progress.name, None)
        self.start(pid)
        self.progress = progress
        self._set_id = id
        self._is_shared = is_shared

    @property
    def id(self) -> int:
        return self._set_id

    async def take(self, wait: bool = False) -> SplitAssignment | None:
        """A split that the trainer has yet to have. Without `wait`, None if none is free."""
        while assignment := await self._next_or_none(wait):
            self.note_received(assignment.number)
            if not self.progress.is_done(assignment.number):
                return assignment
            await self.finish([assignment.number])
        return None

    async def take_or_end(self) -> SplitAssignment | None:
        """Waits for splits that others hold, and is None only at the end of the epoch."""
        while True:
            try:
                if assignment := await self.take(wait=True):
                    return assignment
            except OSError as error:
                if error.errno != errno.EIO or not await self._follow_restart():
                    raise
            else:
                if not await self._follow_restart():
                    return None

    def follow(self, id: int) -> None:
        self._set_id = id

    async def finish(self, numbers: Iterable[int]) -> None:
        """Marks those done that this process holds."""
        if own := self._held.intersection(numbers):
            await _finish(self.driver, self._name, self._set_id, sorted(own))
            self._held -= own

    async def hand_back_all(self, failures: Mapping[int, str]) -> None:
        """Those with `failures` use up an attempt. What this cannot hand back lapses."""
        held, self._held = self._held, set()
        try:
            for number in held & failures.keys():
                await self.settle(number, False, failures[number])
            rest = iter(held - failures.keys())
            while page := tuple(itertools.islice(rest, limits.BATCH)):
                arguments = self._set_id, self._worker, page
                await ask(self.driver, self._name, calls.hand_back_splits, *arguments)
        except BaseException:
            self.note_doubt()
            raise

    async def _next_or_none(self, wait: bool) -> SplitAssignment | None:
        try:
            return await self.next_split(wait)
        except OSError as error:
            # The splits that were given up on are reported once the trainer has had the others.
            if wait or error.errno != errno.EIO:
                raise
            return None

    async def _follow_restart(self) -> bool:
        """Whether a trainer that shares the set has been restored to this same epoch."""
        if not self._is_shared:
            return False
        mine = self.progress
        try:
            found = await ask(self.driver, self._name, calls.find_epoch, self._name)
        except FileNotFoundError:
            return False
        is_same = (found.first_id, found.epoch) == (mine.first_id, mine.epoch)
        if not is_same or found.seed != mine.seed or found.id == self._set_id:
            return False
        self.follow(found.id)
        await _finish(self.driver, self._name, found.id, mine.done_numbers())
        return True
