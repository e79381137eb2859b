"""Goes through directories a page at a time, so that no message grows with their size.

A page continues after the last name of the one before. So a listing never repeats a name, and never
misses one that was there throughout, whatever else changes meanwhile.
"""

import errno
import itertools
from collections import deque

from crail.client.core.batches import stat_many
from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.client.core.version import FileVersion
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.paths import join
from crail.wire.records import Opened, Stat


def is_hidden(name: str) -> bool:
    """Whether it is a job's marker, checksum or leftover, by the rule of Hadoop and pyarrow."""
    return name.startswith(("_", "."))


async def list_names(driver: Driver, path: str) -> list[str]:
    names: list[str] = []
    while True:
        page = await ask(driver, path, calls.list_names, path, names[-1] if names else "")
        names += page
        if len(page) < limits.BATCH:
            return names


class Listing:
    """A directory's entries, in name order."""

    def __init__(self, driver: Driver, path: str) -> None:
        self.path = path
        self.is_done = False
        self._driver = driver
        self._after = ""

    async def next_page(self) -> tuple[tuple[str, Stat], ...]:
        """The next names with their stats. At the end there are none."""
        if self.is_done:
            return ()
        page = await ask(self._driver, self.path, calls.list_entries, self.path, self._after)
        self.is_done = len(page) < limits.BATCH
        if page:
            self._after = page[-1][0]
        return page


class Walk:
    """Everything below a directory, each directory before its entries, down to any `depth`."""

    def __init__(
        self, driver: Driver, path: str, depth: int | None = None, skips_hidden: bool = False
    ) -> None:
        self._driver = driver
        self._depth = depth
        self._skips_hidden = skips_hidden
        # For each directory from the top down: its listing, and the rest of its current page.
        self._stack = [(Listing(driver, path), deque[tuple[str, Stat]]())]

    async def next_page(self) -> list[tuple[str, Stat]]:
        """The next paths with their stats, up to the next directory. At the end there are none."""
        found: list[tuple[str, Stat]] = []
        while self._stack and not found:
            listing, entries = self._stack[-1]
            if not entries:
                try:
                    entries += await listing.next_page()
                except (FileNotFoundError, NotADirectoryError):
                    # A subdirectory that has gone meanwhile simply ends.
                    if len(self._stack) == 1:
                        raise
            if not entries:
                self._stack.pop()
            while entries:
                name, stat = entries.popleft()
                if self._skips_hidden and is_hidden(name):
                    continue
                found.append((path := join(listing.path, name), stat))
                if stat.is_dir and len(self._stack) != self._depth:
                    self._stack.append((Listing(self._driver, path), deque()))
                    break
        return found


class BagFiles:
    """Opens a directory's data files in name order.

    All are listed before the first is opened. Otherwise one that went meanwhile would go unnoticed.
    The directory's id is checked too, since another may have taken its place.
    """

    def __init__(self, driver: Driver, path: str) -> None:
        self._driver = driver
        self._listing = Listing(driver, path)
        self._directory_id: int | None = None
        self._names: deque[str] = deque()
        self._opened: deque[tuple[str, bytes | Opened | None]] = deque()

    async def next_file(self) -> FileVersion | bytes | None:
        """The next file, as its bytes if it is small. At the end, None."""
        driver, directory = self._driver, self._listing.path
        if self._directory_id is None:
            self._directory_id = (await ask(driver, directory, calls.stat, directory)).id
        while page := await self._listing.next_page():
            self._names += (name for name, stat in page if not (stat.is_dir or is_hidden(name)))
        if self._names and not self._opened:
            await self._open_more()
        if not self._opened:
            return None
        path, value = self._opened.popleft()
        if value is None:
            raise path_error(errno.ESTALE, path, "the file went while its bag was being read")
        return FileVersion(driver, path, value) if isinstance(value, Opened) else value

    async def _open_more(self) -> None:
        """It keeps nothing until its last wait is over, so a cancel cannot skip the check."""
        directory = self._listing.path
        paths = tuple(join(directory, name) for name in itertools.islice(self._names, limits.BATCH))
        # The reply covers only as many of the first paths as fit one message.
        values = await ask(self._driver, paths[0], calls.get_many, paths)
        (now,) = await stat_many(self._driver, [directory])
        if now is None or now.id != self._directory_id:
            raise path_error(errno.ESTALE, directory, "the directory has been moved or removed")
        for path, value in zip(paths, values, strict=False):
            self._opened.append((path, value))
            self._names.popleft()
