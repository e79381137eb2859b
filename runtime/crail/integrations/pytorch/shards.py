"""Writes a rank's values into its files.

One stream leaves the DataNodes idle whenever it asks for blocks or fetches a tensor from a device.
So a large save has a second file, which a thread writes. The planner and the devices are used only
by the caller's thread, which passes on what the other has time for.
"""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.storage import WriteResult

from crail.client.blocking.client import Client
from crail.client.internal import put_parts
from crail.integrations.pytorch import layout
from crail.wire.paths import join

# A value's index in the checkpoint, and its `stored_parts`.
Value = tuple[Any, tuple[list[memoryview], tuple[Any, Any] | None]]

_SECOND_FILE_AFTER = 16 << 20
_MOST_WAITING = 2


class Shard:
    """One file, which takes the place of the empty one with the id `replaces`."""

    def __init__(self, fs: Client, directory: str, name: str, replaces: int) -> None:
        self.path = join(directory, name)
        self.size = 0
        self.results: list[Any] = []
        self._fs, self._name, self._replaces = fs, name, replaces

    def write(self, values: Iterable[Value]) -> None:
        put_parts(self._fs, self.path, self._parts(values), self._replaces)

    def _parts(self, values: Iterable[Value]) -> Iterator[memoryview]:
        for index, (parts, form) in values:
            place = filesystem._StorageInfo(self._name, self.size, sum(map(len, parts)))
            if form:
                setattr(place, layout.PLAIN, (self.size + len(parts[0]), *form))
            self.results.append(WriteResult(index, place.length, place))
            self.size += place.length
            yield from parts


def write_shards(first: Shard, second: Shard, values: Iterable[Value]) -> None:
    """A small save leaves `second` as it is."""
    helper = _ShardThread(second)

    def own_values() -> Iterator[Value]:
        for value in values:
            if first.size < _SECOND_FILE_AFTER or not helper.takes(value):
                yield value
        helper.end(is_whole=True)

    try:
        first.write(own_values())
    except BaseException:
        helper.end(is_whole=False)
        raise
    helper.wait()


class _ShardThread(threading.Thread):
    def __init__(self, shard: Shard) -> None:
        super().__init__(name="crail-checkpoint", daemon=True)
        self._shard = shard
        self._waiting = queue.SimpleQueue[Value | None]()
        self._is_given_up = False
        self._error: BaseException | None = None

    def takes(self, value: Value) -> bool:
        if self._error is not None:
            raise self._error
        if self._waiting.qsize() >= _MOST_WAITING:
            return False
        self._waiting.put(value)
        if self.ident is None:
            self.start()
        return True

    def end(self, is_whole: bool) -> None:
        self._is_given_up = not is_whole
        self._waiting.put(None)

    def wait(self) -> None:
        if self.ident is not None:
            self.join()
        if self._error is not None:
            raise self._error

    def run(self) -> None:
        try:
            self._shard.write(self._values())
        except BaseException as error:
            self._error = error

    def _values(self) -> Iterator[Value]:
        while (value := self._waiting.get()) and not self._is_given_up:
            yield value
        if self._is_given_up:
            raise InterruptedError("the save's other file has failed")
