"""Many whole files, in as few round trips as the limits on a message allow."""

import errno
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from crail.client.core.buffers import filled_size, room_for
from crail.client.core.driver import Driver
from crail.client.core.outages import Outages
from crail.client.core.reading import read_together, read_version, read_whole
from crail.client.core.requests import ask
from crail.client.core.version import FileVersion, open_file
from crail.client.core.writing import put
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.records import Opened, Policy, Stat
from crail.wire.signals import raise_if_from_handler

T = TypeVar("T")

# Keeps a batch of small values to a few milliseconds of the NameNode's time.
_PUTS_PER_CALL = 256


def returns_errors(on_error: str) -> bool:
    if on_error not in ("raise", "return"):
        raise ValueError(f"on_error is 'raise' or 'return', not {on_error!r}")
    return on_error == "return"


async def get_many(
    driver: Driver,
    paths: list[str],
    keep_errors: bool = False,
    buffers: list[memoryview] | None = None,
) -> list[Any]:
    """Each file's bytes, or None. With `keep_errors`, one that cannot be read has its error.

    With `buffers`, a file that lies on DataNodes is read into its own, and has a view of that.
    """
    results: list[Any] = []
    outages, most = Outages() if keep_errors else None, limits.BATCH
    while len(results) < len(paths):
        # A reply covers only as many of the first paths as fit one message.
        batch, most = tuple(paths[len(results) : len(results) + most]), limits.BATCH
        try:
            values = await ask(driver, batch[0], calls.get_many, batch)
        except IsADirectoryError as error:
            if not keep_errors:
                raise
            if before := batch.index(error.filename):
                most = before
            else:
                results.append(error)
            continue
        if Opened in map(type, values):
            theirs = buffers and buffers[len(results) : len(results) + len(values)]
            results += await _read_blocks(driver, batch[: len(values)], values, outages, theirs)
        else:
            results += values
    return results


async def get_many_into(
    driver: Driver, paths: list[str], buffers: list[memoryview], keep_errors: bool = False
) -> list[int | OSError | None]:
    values = await get_many(driver, paths, keep_errors, buffers)
    return [
        filled_size(path, value, buffer) if isinstance(value, bytes | memoryview) else value
        for path, value, buffer in zip(paths, values, buffers, strict=True)
    ]


async def get_ranges(
    driver: Driver, path: str, slices: list[slice], outages: Outages
) -> list[bytes] | OSError:
    """Slices of one file of a batch, read together, or the reason why they cannot be read."""
    try:
        file = await open_file(driver, path)
    except OSError as error:
        raise_if_from_handler(error)
        if isinstance(error, TimeoutError):
            raise
        return error
    ranges = [range(file.size)[each] for each in slices]

    async def read() -> list[bytes]:
        rooms = [(each.start, driver.new_bytes(len(each))) for each in ranges]
        await read_together(driver, ((file, start, room.getbuffer()) for start, room in rooms))
        return [room.getvalue() for _, room in rooms]

    return await outages.read(file, ranges, read)


async def stat_many(driver: Driver, paths: list[str]) -> list[Stat | None]:
    batches = [(batch,) for batch in _batched(paths, limits.BATCH)]
    try:
        replies = await driver.call_each(calls.stat_many, batches)
    except BlockingIOError as error:
        # A bucket is still being listed.
        raise_if_from_handler(error)
        replies = [await ask(driver, batch[0], calls.stat_many, batch) for (batch,) in batches]
    return [stat for reply in replies for stat in reply]


async def put_many(
    driver: Driver, files: dict[str, memoryview], policy: Policy | None
) -> dict[str, OSError]:
    """Writes all the files that can be written, and returns the errors of the others."""
    small = [path for path, data in files.items() if len(data) <= limits.SMALL_VALUE]
    singly = deque(path for path, data in files.items() if len(data) > limits.SMALL_VALUE)
    errors: dict[str, OSError] = {}
    done, most = 0, _PUTS_PER_CALL
    try:
        while batch := small[done : done + most]:
            values = tuple([(path, files[path].tobytes()) for path in batch])
            try:
                singly += batch[await ask(driver, batch[0], calls.put_many, values, policy) :]
                done, most = done + len(batch), min(2 * most, _PUTS_PER_CALL)
            except OSError as error:
                raise_if_from_handler(error)
                if isinstance(error, TimeoutError) or error.filename not in batch:
                    raise
                # The NameNode has kept the files before that one.
                errors[error.filename] = error
                done += batch.index(error.filename) + 1
                # The next may fail too, and each failure has the rest of its batch sent again.
                most = 1
        while singly:
            try:
                await put(driver, singly[0], files[singly[0]], policy, None)
            except TimeoutError:
                raise
            except OSError as error:
                raise_if_from_handler(error)
                errors[singly[0]] = error
            singly.popleft()
    except TimeoutError as error:
        raise_if_from_handler(error)
        # Each of the others would wait just as long.
        for path in *small[done:], *singly:
            errors[path] = path_error(errno.ETIMEDOUT, path, error.strerror)
    return errors


def first_of(errors: dict[str, OSError]) -> OSError:
    """The error to raise for a batch of puts."""
    first, *others = errors.values()
    failed = f"{len(others)} other files failed too, and the rest" if others else "The other files"
    first.add_note(f'{failed} were written. With on_error="return", put_many returns each error.')
    return first


async def _read_blocks(
    driver: Driver,
    paths: tuple[str, ...],
    values: tuple[bytes | Opened | None, ...],
    outages: Outages | None,
    buffers: list[memoryview] | None,
) -> list[Any]:
    """Turns a reply to `get_many` into bytes, by reading the files that lie on DataNodes."""
    results: list[Any] = list(values)
    files = {
        index: FileVersion(driver, paths[index], value)
        for index, value in enumerate(values)
        if isinstance(value, Opened)
    }
    if outages is None or not outages.has_any:
        try:
            for index, value in (await _read_all(driver, files, buffers)).items():
                results[index] = value
            return results
        except OSError as error:
            raise_if_from_handler(error)
            if outages is not None:
                failed = [file for file in files.values() if file.unreachable]
                outages.note(failed[0] if failed else files[min(files)], error)
            elif error.errno != errno.ESTALE:
                error.add_note('With on_error="return", the other files are read too.')
                raise
    # A file has failed, or has been replaced or removed meanwhile. Read each alone.
    for index, file in files.items():
        read = functools.partial(_read_latest, file, buffers[index] if buffers else None)
        results[index] = await (outages.read(file, [range(file.size)], read) if outages else read())
    return results


async def _read_all(
    driver: Driver, files: dict[int, FileVersion], buffers: list[memoryview] | None
) -> dict[int, bytes] | dict[int, memoryview]:
    if buffers:
        views = {n: room_for(file.path, file.size, buffers[n]) for n, file in files.items()}
        await read_together(driver, ((files[n], 0, views[n]) for n in files))
        return views
    rooms = {n: driver.new_bytes(file.size) for n, file in files.items()}
    await read_together(driver, ((files[n], 0, rooms[n].getbuffer()) for n in files))
    return {n: room.getvalue() for n, room in rooms.items()}


async def _read_latest(file: FileVersion, buffer: memoryview | None) -> bytes | memoryview | None:
    """Its bytes or, if it has been replaced or removed, what is at its path now."""
    driver, path = file.driver, file.path
    try:
        return await read_version(file, buffer)
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    try:
        return await read_whole(driver, path, await ask(driver, path, calls.get, path), buffer)
    except FileNotFoundError:
        return None


def _batched(items: Sequence[T], size: int) -> Iterator[tuple[T, ...]]:
    return (tuple(items[start : start + size]) for start in range(0, len(items), size))
