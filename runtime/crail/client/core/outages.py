"""Lets a batch of reads wait for an absent DataNode once, and not once for each file."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from crail.client.core.version import BUCKET, FileVersion
from crail.wire.errors import path_error
from crail.wire.signals import raise_if_from_handler

R = TypeVar("R")


class Outages:
    """The DataNodes for which one batch has already waited in vain."""

    def __init__(self) -> None:
        self._errors: dict[str, OSError] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._errors)

    def note(self, file: FileVersion, error: OSError) -> OSError:
        """Returns the error of a read. It raises one that would only recur for every other file."""
        if isinstance(error, TimeoutError):
            if not file.unreachable:
                raise error  # It is the NameNode that does not answer.
            self._errors.update(dict.fromkeys(file.unreachable, error))
        return error

    async def read(
        self, file: FileVersion, ranges: list[range], read: Callable[[], Awaitable[R]]
    ) -> R | OSError:
        """The outcome of `read`, which is not even tried if `ranges` need such a DataNode."""
        try:
            return await self._known_error(file, ranges) or await read()
        except OSError as error:
            raise_if_from_handler(error)
            return self.note(file, error)

    async def _known_error(self, file: FileVersion, ranges: list[range]) -> OSError | None:
        for wanted in ranges if self._errors else ():
            offset = max(wanted.start, len(file.head))
            while offset < wanted.stop:
                block, routes = file.cached_block(offset) or await file.describe(offset)
                ids = [BUCKET] if block.is_absent else [peer.id for _, peer in routes]
                if ids and all(id in self._errors for id in ids):
                    error = self._errors[ids[0]]
                    return path_error(error.errno or 0, file.path, error.strerror)
                offset = block.start + block.size
        return None
