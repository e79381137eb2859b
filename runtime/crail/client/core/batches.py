"""Many whole files, in as few round trips as the limits on a message allow."""

import errno
from collections.abc import Iterator, Sequence
from typing import TypeVar

from crail.client.core.driver import Driver
from crail.client.core.reading import read_together, read_whole
from crail.client.core.requests import ask
from crail.client.core.version import FileVersion
from crail.client.core.writing import put
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.records import Opened, Policy, Stat

T = TypeVar("T")

# Keeps a batch of small values to a few milliseconds of the NameNode's time.
_PUTS_PER_CALL = 256


async def get_many(driver: Driver, paths: list[str]) -> list[bytes | None]:
    results: list[bytes | None] = []
    while len(results) < len(paths):
        # A reply covers only as many of the first paths as fit one message.
        batch = tuple(paths[len(results) : len(results) + limits.BATCH])
        values = await ask(driver, batch[0], calls.get_many, batch)
        if Opened in map(type, values):
            results += await _read_blocks(driver, batch[: len(values)], values)
        else:
            results += values  # type: ignore[arg-type]
    return results


async def stat_many(driver: Driver, paths: list[str]) -> list[Stat | None]:
    batches = ((batch,) for batch in _batched(paths, limits.BATCH))
    return [stat for reply in await driver.call_each(calls.stat_many, batches) for stat in reply]


async def put_many(driver: Driver, files: dict[str, memoryview], policy: Policy | None) -> None:
    small = [path for path, data in files.items() if len(data) <= limits.SMALL_VALUE]
    rest = [path for path, data in files.items() if len(data) > limits.SMALL_VALUE]
    for batch in _batched(small, _PUTS_PER_CALL):
        values = tuple([(path, files[path].tobytes()) for path in batch])
        kept = await ask(driver, batch[0], calls.put_many, values, policy)
        rest += batch[kept:]
    for path in rest:
        await put(driver, path, files[path], policy, None)


async def _read_blocks(
    driver: Driver, paths: tuple[str, ...], values: tuple[bytes | Opened | None, ...]
) -> list[bytes | None]:
    """Turns a reply to `get_many` into bytes, by reading the files that lie on DataNodes."""
    large = {
        index: (FileVersion(driver, paths[index], value), driver.new_bytes(value.size))
        for index, value in enumerate(values)
        if isinstance(value, Opened)
    }
    try:
        await read_together(driver, ((file, 0, room.getbuffer()) for file, room in large.values()))
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        # A file has been replaced or removed meanwhile. Read each alone, looking it up anew.
        return [await _read_if_there(driver, *both) for both in zip(paths, values, strict=True)]
    return [
        large[index][1].getvalue() if isinstance(value, Opened) else value
        for index, value in enumerate(values)
    ]


async def _read_if_there(driver: Driver, path: str, value: bytes | Opened | None) -> bytes | None:
    try:
        return None if value is None else await read_whole(driver, path, value)
    except FileNotFoundError:
        return None


def _batched(items: Sequence[T], size: int) -> Iterator[tuple[T, ...]]:
    return (tuple(items[start : start + size]) for start in range(0, len(items), size))
