"""Turns the ranges that a reader wants into fetches, and tells it which of them are here."""

import errno
from collections.abc import Mapping

from crail.namenode.state import caching, lookups
from crail.namenode.state.backing.fetches import Fetch, Priority
from crail.namenode.state.backing.work import Work
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire import limits
from crail.wire.backing import FileRange
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error
from crail.wire.records import BlockPage

# The blocks that one call looks at, when it asks for fetches and when it answers.
_BLOCKS_AT_ONCE = 2048


def request(
    state: State,
    works: Mapping[int, Work],
    wanted: tuple[FileRange, ...],
    ahead: int,
    location: str | None,
) -> tuple[Work, Fetch | None] | None:
    """Queues a window of the ranges. Returns what to wait for, unless the first byte is here.

    There is no fetch to wait for while the queue is full.
    """
    inode, offset, size = wanted[0]
    file = state.names.file(inode)
    work, awaited = _work_for(state, works, file) if file else None, None
    if file is None or work is None:
        return None
    caching.note_use(state, file)
    fetches = work.fetches
    if ahead:
        # A window that moved on by a block at a time would make many small requests.
        ahead += -(offset + size + ahead) % min(fetches.piece, 1 << ahead.bit_length() - 1)
    found = fetches.request(file, offset, size + ahead, Priority.AHEAD, location)
    if _is_absent(file, offset):
        first = next((each for each in found if each.start <= offset < each.end), None)
        awaited = work, fetches.hurry(first) if first else None
    room = min(fetches.window, _BLOCKS_AT_ONCE * state.settings.block_size) - size - ahead
    for inode, offset, size in wanted[1:]:
        if room <= 0:
            break
        if (other := state.names.file(inode)) and (its := _work_for(state, works, other)):
            its.fetches.request(other, offset, min(size, room), Priority.AHEAD, location)
        room -= size
    return awaited


def page_without_bucket(state: State, path: str, inode: int, offset: int) -> BlockPage:
    """For a file of which nothing can be fetched any more. What is here of it can still be read."""
    page = lookups.blocks_from(state, path, inode, offset)
    if page.blocks and unpack_block(page.blocks[0]).is_absent:
        if state.names.file(inode) is None:
            cause = "the file has been replaced or removed, and this part of it was not fetched"
            raise path_error(errno.ESTALE, path, cause)
        cause = "this part of it was only in a bucket, from which it has been detached"
        raise path_error(errno.EIO, path, cause)
    return page


def pages_of(state: State, wanted: tuple[FileRange, ...]) -> tuple[BlockPage, ...]:
    """The blocks of each range, up to the first range whose start is not here."""
    pages: list[BlockPage] = []
    room = _BLOCKS_AT_ONCE
    for inode, offset, _ in wanted:
        file = state.names.file(inode)
        if file is None or room <= 0 or _is_absent(file, offset):
            break
        count = lookups.FIRST_BLOCKS if pages else limits.PAGE_OF_BLOCKS
        pages.append(page := lookups.opened(state, file, file.block_index(offset), count).page)
        room -= len(page.blocks)
    return tuple(pages)


def _is_absent(file: File, offset: int) -> bool:
    return bool(file.blocks) and unpack_block(file.blocks[file.block_index(offset)]).is_absent


def _work_for(state: State, works: Mapping[int, Work], file: File) -> Work | None:
    origin = state.backings.origin(file.inode)
    work = works.get(origin.backing) if origin else None
    return None if work is None or work.backing.is_detaching else work
