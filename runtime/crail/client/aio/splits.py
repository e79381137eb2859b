"""The splits that a task loops over."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable
from types import TracebackType
from typing import Self

from crail.client.core.splits.consumer import SplitConsumer
from crail.client.core.splits.taken import TakenSplit

# How long a task that has been cancelled may spend on handing its split back.
_HAND_BACK_SECONDS = 2.0


class Split(TakenSplit):
    """A part of one file. Leaving `async with` marks it done, or by an exception failed.

    `offset`, `size` and `header` may take a read, so they are awaited too.
    """

    @property
    def offset(self) -> Awaitable[int]:
        return self._offset()

    @property
    def size(self) -> Awaitable[int]:
        return self._size()

    @property
    def header(self) -> Awaitable[bytes]:
        return self._input.header()

    async def read(self) -> bytes:
        return await self._read()

    async def done(self) -> None:
        await self._settle(done=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        if kind is None:
            await self.done()
            return
        # If this fails too, the lease lapses a little later, to the same effect.
        with contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(
                None if isinstance(error, Exception) else _HAND_BACK_SECONDS
            ):
                await self._settle(False, error)


async def iterate_splits(consumer: SplitConsumer, wait: bool) -> AsyncIterator[Split]:
    consumer.start(os.getpid())
    try:
        while assignment := await consumer.next_split(wait):
            yield Split(assignment, consumer)
    except BaseException:
        consumer.was_left_early = True
        raise
