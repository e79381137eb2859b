"""Questions about names and files. Nothing here changes the state."""

import errno
from collections.abc import Iterator, Sequence

from crail.namenode.state import caching, expiry, holds, losses, tracking
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File, Node
from crail.namenode.state.table import ShardedTable
from crail.wire import limits
from crail.wire.arena import PAGE, pages_for
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error
from crail.wire.records import BlockPage, Opened, Stat, Usage

FIRST_BLOCKS = 16
_REPLY_BYTES = 4 << 20
_PEER_BYTES = 200
_COUNTED_AT_ONCE = 2000


def existing(state: State, path: str) -> Node:
    node = state.names.find(path)
    if node is None:
        state.backings.require_listed(path)
        raise path_error(errno.ENOENT, path)
    return node


def existing_file(state: State, path: str) -> File:
    node = existing(state, path)
    if isinstance(node, Directory):
        raise path_error(errno.EISDIR, path)
    return node


def value(state: State, path: str) -> bytes | Opened:
    """A small file's bytes, or where a larger one's are."""
    file = existing_file(state, path)
    if file.blocks:
        return to_read(state, file)
    if state.caches.is_active:
        caching.note_use(state, file)
    return file.head


def values(state: State, paths: Sequence[str]) -> Sequence[bytes | Opened | None]:
    nodes, is_cached = state.names.find_each(paths), state.caches.is_active
    # Usually all are small values, and then the loop below would add nothing but its time.
    heads = [node.head for node in nodes if type(node) is File and not node.blocks]
    if len(heads) == len(paths) and not is_cached and sum(map(len, heads)) <= _REPLY_BYTES:
        return heads
    found: list[bytes | Opened | None] = []
    size = 0
    refusal: OSError | None = None
    for node in nodes:
        if type(node) is not File:
            if node is not None:
                raise path_error(errno.EISDIR, paths[len(found)])
            if state.backings.prefixes:
                state.backings.require_listed(paths[len(found)])
            found.append(None)
            continue
        size += len(head := node.head)
        if not node.blocks:
            found.append(head)
            if is_cached:
                caching.note_use(state, node)
        else:
            try:
                found.append(file := to_read(state, node))
            except BlockingIOError as error:
                # It goes on, so that the caller waits only once for all the lost blocks.
                refusal = error
                found.append(None)
                continue
            size += sum(map(len, file.page.blocks)) + _PEER_BYTES * len(file.page.peers)
        if size > _REPLY_BYTES:
            break
    if refusal:
        raise refusal
    return found


def to_read(state: State, file: File) -> Opened:
    """A file that a client gets or opens."""
    if state.backings.prefixes:
        state.backings.count_read(file.inode)
    if state.caches.is_active:
        caching.note_use(state, file)
    return opened(state, file)


def opened(state: State, file: File, first: int = 0, count: int = FIRST_BLOCKS) -> Opened:
    packed, backings = tuple(file.blocks[first : first + count]), state.backings
    if state.caches.is_active or backings.prefixes:
        losses.require_within_reach(state, file, packed)
    is_backed = bool(backings.prefixes and backings.origins.get(file.inode))
    page = BlockPage(packed, state.pool.peers_of(packed), is_backed)
    return Opened(file.id, file.inode, file.size, file.head, page)


def reopened(state: State, path: str, inode: int, offset: int, blocks: int) -> Opened:
    file = state.names.file(inode)
    if file is None:
        raise path_error(errno.ESTALE, path, "the file has been replaced or removed meanwhile")
    return opened(state, file, file.block_index(offset), blocks)


def blocks_from(state: State, path: str, inode: int, offset: int) -> BlockPage:
    if kept := holds.blocks_from(state, inode, offset, limits.PAGE_OF_BLOCKS):
        return page_of(state, kept)
    if state.caches.is_active and (file := state.names.file(inode)):
        caching.note_use(state, file)
    return reopened(state, path, inode, offset, limits.PAGE_OF_BLOCKS).page


def page_of(state: State, packed: tuple[bytes, ...]) -> BlockPage:
    return BlockPage(packed, state.pool.peers_of(packed))


def stat(state: State, node: Node, expiries: dict[int, float | None] | None = None) -> Stat:
    wanted, expires = state.pool.placement.wanted, expiry.expires(state, node, expiries)
    if isinstance(node, File):
        return Stat(node.id, node.size, False, node.mtime, wanted(node.copy_rule), expires)
    rule = node.policy.tier, node.policy.replication or state.settings.replication
    return Stat(node.inode, 0, True, node.mtime, wanted(rule), expires)


def names(state: State, path: str, after: str) -> list[str]:
    return _existing_directory(state, path).entries.page(after)


def entries(state: State, path: str, after: str) -> list[tuple[str, Stat]]:
    directory = _existing_directory(state, path)
    listed, expiries = directory.entries, {directory.inode: expiry.expires(state, directory)}
    nodes = filter(None, map(listed.get, listed.page(after)))
    return [(node.name, stat(state, node, expiries)) for node in nodes]


def _existing_directory(state: State, path: str) -> Directory:
    node = existing(state, path)
    if isinstance(node, File):
        raise path_error(errno.ENOTDIR, path)
    state.backings.require_listed(path)
    return node


def usage(state: State, path: str) -> Iterator[Usage | None]:
    """Yields None after each few milliseconds of work, and the answer at the end."""
    size = pages = files = absent = dirty = work = 0
    if not isinstance(state.names.find(path), File):
        state.backings.require_listed(path)
    # For each directory from the top down, the rest of its entries.
    waiting: list[Iterator[Node]] = [iter([existing(state, path)])]
    seen = ShardedTable[bool]()
    while waiting:
        if (node := next(waiting[-1], None)) is None:
            waiting.pop()
            continue
        # The tree may have changed during a pause, so a node may be met again.
        if seen.get(node.inode):
            continue
        seen[node.inode] = True
        if isinstance(node, File):
            size, files, blocks = size + node.size, files + 1, node.blocks
            if state.backings.prefixes and tracking.is_dirty(state, node):
                dirty += node.size
        else:
            waiting.append(node.entries.nodes())
            blocks = ()
        for packed in blocks or (b"",):
            if packed:
                block = unpack_block(packed)
                pages += pages_for(block.size) * len(block.copies)
                absent += block.size * block.is_absent
            if (work := work + 1) % _COUNTED_AT_ONCE == 0:
                yield None
    free = sum(member.pages - member.used_pages for member in state.pool.placement.members)
    yield Usage(size, pages * PAGE, files, free * PAGE, size - absent, dirty)
