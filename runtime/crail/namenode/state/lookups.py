"""Questions about names and files. Nothing here changes the state."""

import errno
from collections.abc import Iterable, Iterator

from crail.namenode.state.changes import Node
from crail.namenode.state.core import State, block_index
from crail.wire.arena import PAGE, pages_for
from crail.wire.errors import path_error
from crail.wire.framing import decode
from crail.wire.records import BlockPage, Opened, Peer, Stat, Usage

FIRST_BLOCKS = 16
_REPLY_BYTES = 4 << 20
_PEER_BYTES = 200
_COUNTED_AT_ONCE = 2000


def existing(state: State, path: str) -> Node:
    node = state.names.find(path)
    if node is None:
        raise path_error(errno.ENOENT, path)
    return node


def values(state: State, paths: Iterable[str]) -> list[bytes | Opened | None]:
    found: list[bytes | Opened | None] = []
    size, find = 0, state.names.find
    for path in paths:
        node = find(path)
        if node is None:
            found.append(None)
            continue
        size += len(node.head)
        if node.blocks == ():
            found.append(node.head)
        else:
            found.append(file := opened(state, node, path))
            size += sum(map(len, file.page.blocks)) + _PEER_BYTES * len(file.page.peers)
        if size > _REPLY_BYTES:
            break
    return found


def opened(state: State, node: Node, path: str) -> Opened:
    if node.blocks is None:
        raise path_error(errno.EISDIR, path)
    page = page_of(state, node.blocks[:FIRST_BLOCKS])
    return Opened(node.id, node.inode, node.size, node.head, page)


def reopened(state: State, path: str, inode: int, offset: int, blocks: int) -> Opened:
    node = state.names.nodes.get(inode)
    if node is None or node.blocks is None:
        raise path_error(errno.ESTALE, path, "the file has been replaced or removed meanwhile")
    first = block_index(node, offset)
    page = page_of(state, node.blocks[first : first + blocks])
    return Opened(node.id, node.inode, node.size, node.head, page)


def page_of(state: State, packed: tuple[bytes, ...]) -> BlockPage:
    return BlockPage(packed, peers_of(state, packed))


def peers_of(state: State, packed: Iterable[bytes]) -> tuple[Peer, ...]:
    numbers = {copy[0] for block in packed for copy in decode(block)[3]}
    return tuple([state.members[number].peer() for number in numbers])


def stat(state: State, node: Node) -> Stat:
    replication = node.policy.replication or state.settings.replication
    return Stat(node.id, node.size, node.blocks is None, node.mtime, replication)


def names(state: State, path: str, after: str) -> list[str]:
    directory = state.names.directories.get(existing(state, path).inode)
    if directory is None:
        raise path_error(errno.ENOTDIR, path)
    return directory.page(after)


def entries(state: State, path: str, after: str) -> list[tuple[str, Stat]]:
    page = names(state, path, after)
    directory = state.names.directories[existing(state, path).inode]
    return [(name, stat(state, state.names.nodes[directory[name]])) for name in page]


def usage(state: State, path: str) -> Iterator[Usage | None]:
    """Yields None after each few milliseconds of work, and the answer at the end."""
    size = pages = files = work = 0
    waiting, seen = [existing(state, path).inode], set[int]()
    while waiting:
        # The tree may have changed during a pause: a node may be gone, or be met again.
        node = state.names.nodes.get(waiting.pop())
        if node is None or node.inode in seen:
            continue
        seen.add(node.inode)
        if node.blocks is None:
            waiting += state.names.directories[node.inode].values()
        else:
            size, files = size + node.size, files + 1
        for packed in node.blocks or (None,):
            if packed:
                _, block_size, _, copies = decode(packed)
                pages += pages_for(block_size) * len(copies)
            if (work := work + 1) % _COUNTED_AT_ONCE == 0:
                yield None
    free = sum(member.pages - member.used_pages for member in state.pool.members)
    yield Usage(size, pages * PAGE, files, free * PAGE)
