"""Holds, by which an open file keeps its version, though the file be replaced or removed.

The call that opens or commits a file takes the hold. Releases go out with the next renewal. A
renewal lists no holds: its reply only counts them, and they are listed anew if that count is wrong
or unknown, as it is after the NameNode's restart.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from crail.client.core.driver import Driver
from crail.client.core.requests import UNANSWERED, ask, ask_again
from crail.client.core.version import FileVersion
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.calls import Call
from crail.wire.records import Holdings, Opened, Renewed
from crail.wire.signals import ignoring

_RELEASE_SECONDS = 0.1
# A client's first hold costs a sync of the journal, so it stays a holder for a while without any.
_LINGER_SECONDS = 10.0
# A listing waits no longer than this for commits, since it holds up the renewal of every lease.
_COMMIT_SECONDS = 0.2


class HeldVersion(FileVersion):
    """It stays readable until `release`."""

    # This is what `__del__` finds if `__init__` is interrupted.
    _holds: "FileHolds | None" = None

    def __init__(
        self, driver: Driver, path: str, opened: Opened, holds: "FileHolds", number: int
    ) -> None:
        super().__init__(driver, path, opened)
        self._number = number
        self._holds = holds

    def release(self) -> None:
        """Makes no call and takes no lock."""
        if self._holds is not None:
            self._holds.release(self._number)

    def __del__(self) -> None:
        self.release()


class FileHolds:
    """A `LeaseHolder`. Threads share it without a lock, since finalizers must be able to."""

    holdings = Holdings()

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._numbers = itertools.count(1)
        # A hold's number passes through these in turn, and joins the next before it leaves one.
        self._opening: set[int] = set()
        self._inodes: dict[int, int] = {}
        self._released: deque[int] = deque()
        # These take the place of `_opening` while a commit's call awaits its reply.
        self._committing: set[int] = set()
        self._listings = 0
        self._is_holder = False
        self._used_at = -math.inf

    async def open(self, driver: Driver, path: str) -> HeldVersion:
        while True:
            number, listings = next(self._numbers), self._listings
            try:
                self._opening.add(number)
                opened = await ask(driver, path, calls.hold_file, path, driver.client_id, number)
                # A file without blocks came whole with the reply, and has been given no hold.
                if opened.page.blocks:
                    self._inodes[number] = opened.inode
                    self._is_holder, self._used_at = True, self._now()
                    await driver.keep_renewing(self)
                # A listing that began meanwhile may have left this hold out, and so ended it.
                if listings == self._listings:
                    return HeldVersion(driver, path, opened, self, number)
                self.release(number)
            except BaseException:
                self.release(number)
                raise
            finally:
                self._opening.discard(number)

    async def publish(
        self, held: list[HeldVersion], driver: Driver, path: str, call: Call[..., Any], *args: Any
    ) -> int:
        """Given `held`, it is a `Publisher` that adds the new version to it, if it gets a hold."""
        number = next(self._numbers)
        made: Call[..., Any] = calls.put_and_hold if call is calls.put else call
        args = *args[:-1], args[-1]._replace(hold=(driver.client_id, number))

        async def send(call: Call[..., int | Opened], *args: Any) -> int:
            # Listings do not wait between attempts, since this write may be waiting for one.
            self._committing.add(number)
            try:
                if isinstance(reply := await driver.call(call, *args), int):
                    return reply
                held.append(HeldVersion(driver, path, reply, self, number))
                if reply.size > len(reply.head):
                    self._inodes[number] = reply.inode
                    self._is_holder, self._used_at = True, self._now()
                    with ignoring(OSError):  # The write has landed, and the renewer keeps trying.
                        await driver.keep_renewing(self)
                return reply.id
            finally:
                self._committing.discard(number)

        try:
            return await send(made, *args)
        except UNANSWERED as error:
            return await ask_again(driver, path, made, args, error, send)

    def release(self, number: int) -> None:
        if number in self._inodes:
            self._released.append(number)
            self._inodes.pop(number, None)

    @property
    def interval(self) -> float:
        return _RELEASE_SECONDS if self._released else math.inf

    @property
    def is_needed(self) -> bool:
        return bool(self._is_holder or self._inodes or self._released)

    async def after_renewal(self, driver: Driver, replies: list[Renewed]) -> None:
        try:
            if not await self._renew(driver):
                await self._list_anew(driver)
            if not self._inodes and self._now() - self._used_at > _LINGER_SECONDS:
                await driver.call(calls.end_holds, driver.client_id)
                self._is_holder = self._now() - self._used_at <= _LINGER_SECONDS
        except ValueError:
            return  # The client has been closed, so its holds lapse.

    async def _renew(self, driver: Driver) -> bool:
        """Reports the releases. Returns whether the NameNode has as many holds as it should."""
        left = len(self._released)
        while True:
            page = tuple(self._released[at] for at in range(min(left, limits.BATCH)))
            fewest = len(self._inodes)
            count = await driver.call(calls.renew_holds, driver.client_id, page)
            for _ in page:
                self._released.popleft()
            if not (left := left - len(page)):
                most = len(self._committing) + len(self._opening)
                most += len(self._inodes) + len(self._released)
                return count is not None and fewest <= count <= most

    async def _list_anew(self, driver: Driver) -> None:
        while True:
            ticket = await driver.call(calls.begin_listing_holds, driver.client_id)
            self._listings += 1
            # A commit cannot be made again as an open can, so its hold must not be left out.
            awaited, pauses = self._committing.copy(), driver.backoff(_COMMIT_SECONDS)
            while awaited & self._committing:
                if not await driver.pause(pauses):
                    return  # All holds stay, and the next renewal lists them.
            holds = tuple(self._inodes.copy().items())
            for start in range(0, len(holds) or 1, limits.BATCH):
                end = start + limits.BATCH
                listed = driver.client_id, ticket, holds[start:end], end >= len(holds)
                if not await driver.call(calls.list_holds, *listed):
                    break  # Another NameNode leads by now.
            else:
                return
