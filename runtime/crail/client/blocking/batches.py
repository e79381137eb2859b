"""Whole files, one or many, in as few round trips as the limits on a message allow."""

import errno
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from crail.client.blocking.flights import pieces, read_bytes, read_pieces
from crail.client.blocking.reader import Reader
from crail.client.blocking.session import ClientSession
from crail.client.blocking.source import Source
from crail.client.blocking.writer import store
from crail.net.backoff import Backoff
from crail.net.mapping import unfilled
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.records import Opened, Policy, Stat

T = TypeVar("T")

# Keeps a batch of small values to a few milliseconds of the NameNode's time.
_PUTS = 256


def read_whole(link: ClientSession, path: str, value: bytes | Opened) -> bytes:
    """If the file is replaced while it is read, this reads the new one."""
    backoff = None
    while isinstance(value, Opened):
        source = Source(link, path, value)
        try:
            return read_bytes(source, 0, source.size)
        except OSError as error:
            backoff = backoff or Backoff(link.settings.timeout)
            if error.errno != errno.ESTALE or backoff.left <= 0:
                raise
        value = link.ask(path, calls.get, path)
    return value


def get_many(link: ClientSession, paths: list[str]) -> list[bytes | None]:
    results: list[bytes | None] = []
    for batch, values in _look_up(link, paths):
        if Opened in map(type, values):
            results += _read_together(link, batch, values)
        else:
            results += values  # type: ignore[arg-type]
    return results


def open_each(
    link: ClientSession, directory: str, paths: Iterable[str]
) -> Iterator[io.BufferedIOBase]:
    """Opens a directory's files in turn, passing over those that are gone while it stays."""

    def check_directory() -> None:
        (now,) = stat_many(link, [directory])
        if now is None or now.id != first.id:
            raise path_error(errno.ESTALE, directory, "the directory has been moved or removed")

    def listed() -> Iterator[str]:
        yield from paths
        check_directory()  # The listing may have ended in another directory of that name.

    first = link.ask(directory, calls.stat, directory)
    for batch, values in _look_up(link, listed()):
        check_directory()
        for path, value in zip(batch, values, strict=True):
            if isinstance(value, Opened):
                yield Reader(Source(link, path, value))
            elif value is not None:
                yield io.BytesIO(value)


def stat_many(link: ClientSession, paths: list[str]) -> list[Stat | None]:
    batches = ((batch,) for batch in _batched(paths, limits.BATCH))
    return list(itertools.chain.from_iterable(link.namenode.pipeline(calls.stat_many, batches)))


def put_many(link: ClientSession, files: dict[str, memoryview], policy: Policy | None) -> None:
    small = [path for path, data in files.items() if len(data) <= limits.SMALL_VALUE]
    rest = [path for path, data in files.items() if len(data) > limits.SMALL_VALUE]
    for batch in _batched(small, _PUTS):
        values = tuple([(path, files[path].tobytes()) for path in batch])
        rest += batch[link.ask(batch[0], calls.put_many, values, policy) :]
    for path in rest:
        store(link, path, files[path], policy, None)


def _look_up(
    link: ClientSession, paths: Iterable[str]
) -> Iterator[tuple[tuple[str, ...], tuple[bytes | Opened | None, ...]]]:
    for batch in _batched(paths, limits.BATCH):
        while batch:
            values = link.ask(batch[0], calls.get_many, batch)
            yield batch[: len(values)], values
            batch = batch[len(values) :]


def _read_together(
    link: ClientSession, paths: tuple[str, ...], values: tuple[bytes | Opened | None, ...]
) -> list[bytes | None]:
    holders = {
        index: (Source(link, paths[index], value), unfilled(value.size))
        for index, value in enumerate(values)
        if isinstance(value, Opened)
    }
    try:
        wanted = (pieces(source, 0, holder.getbuffer()) for source, holder in holders.values())
        read_pieces(link, itertools.chain.from_iterable(wanted))
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        return [_read_if_there(link, *both) for both in zip(paths, values, strict=True)]
    return [
        holders[index][1].getvalue() if isinstance(value, Opened) else value
        for index, value in enumerate(values)
    ]


def _read_if_there(link: ClientSession, path: str, value: bytes | Opened | None) -> bytes | None:
    try:
        return None if value is None else read_whole(link, path, value)
    except FileNotFoundError:
        return None


def _batched(items: Iterable[T], size: int) -> Iterator[tuple[T, ...]]:
    remaining = iter(items)
    while batch := tuple(itertools.islice(remaining, size)):
        yield batch
