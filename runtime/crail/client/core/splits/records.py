"""Finds where records begin in a file, without reading it from its start."""

from collections.abc import Awaitable, Callable

from crail.client.core.reading import read_bytes
from crail.client.core.version import FileVersion

# Takes a size and an offset. It returns fewer bytes only at the end of the file.
Pread = Callable[[int, int], Awaitable[bytes]]

_FIRST_WINDOW = 4 << 10
_LARGEST_WINDOW = 1 << 20


async def pread(file: FileVersion, size: int, offset: int) -> bytes:
    """A `Pread`, once it is given its file."""
    return await read_bytes(file, offset, max(0, min(size, file.size - offset)))


async def next_record(pread: Pread, size: int, delimiter: bytes, offset: int) -> int:
    """Where the first record at or after `offset` begins, as `bytes.split` would have it."""
    if not 0 < offset < size:
        return min(offset, size)
    position = await _safe_start(pread, delimiter, max(0, offset - len(delimiter)))
    window = _FIRST_WINDOW
    while position + len(delimiter) <= size:
        data = await pread(window + len(delimiter), position)
        scanned = 0
        while (found := data.find(delimiter, scanned)) >= 0:
            scanned = found + len(delimiter)
            if position + scanned >= offset:
                return position + scanned
        position += max(scanned, len(data) - len(delimiter) + 1)
        window = min(2 * window, _LARGEST_WINDOW)
    return size


async def _safe_start(pread: Pread, delimiter: bytes, offset: int) -> int:
    """An offset up to `offset` that lies inside no occurrence of the delimiter.

    A delimiter such as a blank line can overlap itself, and `bytes.split` then counts only some of
    its occurrences. A scan that starts outside all of them counts the same ones.
    """
    reach = len(delimiter) - 1
    if not any(delimiter.startswith(delimiter[start:]) for start in range(1, len(delimiter))):
        return offset
    while True:
        base = max(0, offset - _FIRST_WINDOW - reach)
        data = await pread(offset + reach - base, base)
        while base == 0 or offset - base >= reach:
            found = data.find(delimiter, max(0, offset - base - reach), offset - base + reach)
            if found < 0:
                return offset
            offset = base + found
