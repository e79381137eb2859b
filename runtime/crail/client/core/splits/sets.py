"""Creates, watches and removes sets of splits.

Every worker may create the same set. The first is given a draft, which it fills a page at a time
under a lease. The others wait for that, and then only compare their input with the set's. So the
files are cut once, however many workers there are.
"""

import errno
import math
from collections import deque
from typing import TypeVar

from crail.client.core.batches import stat_many
from crail.client.core.driver import Driver
from crail.client.core.listings import Walk
from crail.client.core.requests import ask
from crail.client.core.splits.cutting import find_cuts
from crail.client.core.version import open_file
from crail.wire import limits
from crail.wire import splits as calls
from crail.wire.records import Holdings, Renewed
from crail.wire.signals import ignoring
from crail.wire.splits import FileCuts, SplitPlan, SplitsStatus, Worker

T = TypeVar("T")

_MOST_REMEMBERED = 1024
_CUT_BYTES_IN_PAGE = 1 << 20
_DRAFTS = 3


class KnownSets:
    """The ids that a client has seen under each name, since a name can be used again."""

    def __init__(self) -> None:
        self.created: dict[str, int] = {}
        self.worked_on: dict[str, int] = {}
        # The arguments of the broadcasts that it has created and has yet to begin.
        self.broadcasts: dict[str, tuple[list[str], SplitPlan]] = {}

    def note_created(self, name: str, id: int, paths: list[str], plan: SplitPlan) -> None:
        _remember(self.created, name, id)
        if plan.mode == "broadcast":
            _remember(self.broadcasts, name, (paths, plan))

    def note_worked_on(self, name: str, id: int) -> None:
        _remember(self.worked_on, name, id)
        self.broadcasts.pop(name, None)

    def forget(self, name: str) -> None:
        self.created.pop(name, None)
        self.worked_on.pop(name, None)
        self.broadcasts.pop(name, None)


async def create(
    driver: Driver, known: KnownSets, name: str, paths: list[str], plan: SplitPlan
) -> None:
    known.forget(name)
    backoff, drafts = driver.backoff(math.inf), 0
    while True:
        found = await ask(driver, name, calls.begin_splits, name, plan, driver.client_id)
        if found.state == "complete":
            files = _InputFiles(driver, paths, skips_hidden=found.knows_formats)
            await _compare(driver, name, found.id, files)
            break
        if found.state == "yours":
            if await _Draft(driver, name, found.id, plan).fill(_InputFiles(driver, paths)):
                break
            if (drafts := drafts + 1) == _DRAFTS:
                cause = "the splits were removed, again and again, while they were being created"
                raise OSError(errno.ESTALE, cause, name)
        await driver.pause(backoff)
    known.note_created(name, found.id, paths, plan)


async def remove(driver: Driver, known: KnownSets, name: str) -> None:
    """A worker removes the set that it worked on, not one that a quicker peer is now at work on."""
    await ask(driver, name, calls.remove_splits, name, known.worked_on.get(name, 0))
    known.forget(name)


async def all_statuses(driver: Driver) -> dict[str, SplitsStatus]:
    found: dict[str, SplitsStatus] = {}
    while page := await ask(driver, "splits", calls.list_splits, next(reversed(found), "")):
        found.update(page)
    return found


class _InputFiles:
    """The files that some paths stand for, each with its size, in order."""

    def __init__(self, driver: Driver, paths: list[str], skips_hidden: bool = True) -> None:
        self._driver = driver
        self._skips_hidden = skips_hidden
        self._unasked = deque(paths)
        # Each with its size, or None for a directory.
        self._asked: deque[tuple[str, int | None]] = deque()
        self._walk: Walk | None = None
        self._files: deque[tuple[str, int]] = deque()

    async def next_page(self) -> tuple[list[tuple[str, int]], bool]:
        """The next files, and whether they are the last."""
        while len(self._files) <= limits.BATCH and (self._walk or self._asked or self._unasked):
            await self._find_more()
        return _take(self._files, limits.BATCH), not self._files

    async def _find_more(self) -> None:
        if self._walk:
            if not (page := await self._walk.next_page()):
                self._walk = None
            self._files += ((path, stat.size) for path, stat in page if not stat.is_dir)
        elif self._asked:
            path, size = self._asked.popleft()
            if size is None:
                self._walk = Walk(self._driver, path, skips_hidden=self._skips_hidden)
            else:
                self._files.append((path, size))
        else:
            paths = _take(self._unasked, limits.BATCH)
            for path, stat in zip(paths, await stat_many(self._driver, paths), strict=True):
                # The NameNode reports a file that is missing.
                self._asked.append((path, 0 if not stat else None if stat.is_dir else stat.size))


class _Draft:
    """A set that is being created, and the `LeaseHolder` of it."""

    interval = math.inf

    def __init__(self, driver: Driver, name: str, id: int, plan: SplitPlan) -> None:
        self.holdings = Holdings(splits=((id, Worker("creator", 0, driver.client_id), 0),))
        self.is_needed = True
        self._is_given_up = self._may_be_complete = False
        self._driver, self._name, self._id, self._plan = driver, name, id, plan

    async def after_renewal(self, driver: Driver, replies: list[Renewed]) -> None:
        """If the draft has been removed, adding the next page shows that."""
        if self._is_given_up:
            self.is_needed = False
            await self._remove(driver)

    async def fill(self, files: _InputFiles) -> bool:
        """False if the draft was removed meanwhile."""
        try:
            await self._driver.keep_renewing(self)
            is_last = False
            while not is_last:
                page, is_last = await files.next_page()
                if not await self._add(page, is_last):
                    return False
            return True
        except BaseException as error:
            # Others may be at work on a set that is complete. A draft that is left lapses, and
            # after a time-out, asking again would only double the wait.
            if not self._may_be_complete and not isinstance(error, TimeoutError):
                # An interrupt must not wait, so it leaves this to the next renewal.
                self._is_given_up = not isinstance(error, Exception)
                if not self._is_given_up:
                    await self._remove(self._driver)
            raise
        finally:
            self.is_needed = self._is_given_up

    async def _remove(self, driver: Driver) -> None:
        with ignoring(OSError, ValueError):
            await driver.call(calls.remove_splits, self._name, self._id)

    async def _add(self, page: list[tuple[str, int]], is_last: bool) -> bool:
        split_size, delimiter = self._plan.size, self._plan.delimiter
        inputs: list[tuple[str, FileCuts | None]] = []
        cut_bytes = 0
        for path, size in page:
            if cut_bytes > _CUT_BYTES_IN_PAGE:
                if not await self._send(inputs, is_last=False):
                    return False
                inputs, cut_bytes = [], 0
            cuts = None
            if delimiter and split_size and size > split_size:
                cuts = await find_cuts(await open_file(self._driver, path), split_size, delimiter)
                cut_bytes += len(cuts.starts) if cuts else 0
            inputs.append((path, cuts))
        return await self._send(inputs, is_last)

    async def _send(self, inputs: list[tuple[str, FileCuts | None]], is_last: bool) -> bool:
        arguments = self._id, tuple(inputs), is_last
        self._may_be_complete = is_last
        try:
            return await ask(self._driver, self._name, calls.add_split_inputs, *arguments)
        except (OSError, ValueError) as error:
            self._may_be_complete &= isinstance(error, TimeoutError)
            raise


async def _compare(driver: Driver, name: str, id: int, files: _InputFiles) -> None:
    first, is_last = 0, False
    while not is_last:
        page, is_last = await files.next_page()
        paths = tuple(path for path, _ in page)
        await ask(driver, name, calls.compare_split_inputs, id, first, paths, is_last)
        first += len(paths)


def _take(items: deque[T], most: int) -> list[T]:
    return [items.popleft() for _ in range(min(most, len(items)))]


def _remember(by_name: dict[str, T], name: str, value: T) -> None:
    by_name[name] = value
    if len(by_name) > _MOST_REMEMBERED:
        by_name.pop(next(iter(by_name.copy())), None)
