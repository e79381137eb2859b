"""One version of a stored file: where its blocks are, and reading them through any failure."""

import bisect
import contextlib
import errno
import time
from collections.abc import Iterator

from crail.client.blocking.session import ClientSession
from crail.client.core.trouble import describe_failure
from crail.endpoints.base import Unavailable
from crail.endpoints.fetch import Located, Miss, fetch, locate, mapped
from crail.net.backoff import Backoff
from crail.wire import namenode as calls
from crail.wire.blocks import unpack_block
from crail.wire.errors import ProtocolError, path_error
from crail.wire.records import BlockPage, Opened

_KNOWN_BLOCKS = 16384


class Source:
    """Safe across threads."""

    def __init__(self, link: ClientSession, path: str, opened: Opened) -> None:
        self.link = link
        self.path = path
        self.id = opened.id
        self.inode = opened.inode
        self.size = opened.size
        self.head = opened.head
        # Replaced whole and never changed, so that readers need no lock.
        self._known: tuple[list[int], dict[int, Located]] = [], {}
        self._learn(opened.page)

    def at(self, offset: int) -> Located:
        """The block that holds `offset`. Looking one up brings those after it too."""
        starts, blocks = self._known
        if index := bisect.bisect_right(starts, offset):
            located = blocks[starts[index - 1]]
            if offset < located.block.start + located.block.size:
                return located
        return self.look_up(offset)

    def look_up(self, offset: int) -> Located:
        learnt = self._learn(self.link.ask(self.path, calls.blocks, self.path, self.inode, offset))
        if not learnt or not 0 <= offset - learnt[0].block.start < learnt[0].block.size:
            raise ProtocolError(f"the NameNode knows no block of {self.path} at byte {offset}")
        return learnt[0]

    def blocks(self) -> Iterator[Located]:
        offset = len(self.head)
        while offset < self.size:
            yield (located := self.at(offset))
            offset += located.block.size

    def read(self, located: Located, offset: int, into: memoryview, since: float = 0) -> None:
        """Fills `into` from the file's `offset`, in one block. The time-out runs from `since`."""
        since = since or time.monotonic()
        misses: list[Miss] = []
        if not fetch(self.link.group, located, offset - located.block.start, into, misses.append):
            self._persist(offset, into, misses, Backoff(self.link.settings.timeout, since))
        elif misses:
            self._report(offset, misses)

    def copy_mapped_block(self, offset: int, into: memoryview) -> int:
        """A shortcut for a block that begins at `offset`, fits, and is mapped and good. Else 0."""
        located = self._known[1].get(offset)
        if located and (endpoint := mapped(group := self.link.group, located)):
            _, size, checksum, _ = located.block
            if size <= len(into) and endpoint.read(located.routes[0][0], 0, into[:size], checksum):
                group.moved["shm"] += size
                return size
        return 0

    def _persist(self, offset: int, into: memoryview, misses: list[Miss], backoff: Backoff) -> None:
        """No copy served. The block may have moved, or its DataNode may be restarting."""
        while True:
            self._report(offset, misses)
            located = self.look_up(offset)
            tried = {miss.copy for miss in misses}
            if all(copy in tried for copy, _ in located.routes):
                self._raise_if_hopeless(located, misses)
            if not backoff.pause():
                raise self.link.gave_up(self.path, _explain(misses))
            misses = []
            start = located.block.start
            if fetch(self.link.group, located, offset - start, into, misses.append):
                self._report(offset, misses)
                return

    def _raise_if_hopeless(self, located: Located, misses: list[Miss]) -> None:
        errors = {miss.copy: miss.error for miss in misses}
        unavailable = None
        for copy, peer in located.routes:
            if isinstance(errors[copy], Unavailable):
                unavailable = errors[copy]
            elif errors[copy] is not None and not peer.lost:
                return
        if unavailable is not None:
            raise path_error(errno.ENOTSUP, self.path, unavailable.strerror)
        cause = f"no good copy is left of the block at byte {located.block.start}"
        details = f" ({_explain(misses)})" if misses else ""
        raise path_error(errno.EIO, self.path, f"{cause}{details}; see `crail fsck`")

    def _report(self, offset: int, misses: list[Miss]) -> None:
        for miss in misses:
            if miss.error is None:
                with contextlib.suppress(OSError):
                    self.link.namenode.call(calls.suspect, self.inode, offset, miss.copy.generation)

    def _learn(self, page: BlockPage) -> list[Located]:
        peers = {peer.number: peer for peer in page.peers}
        location = self.link.settings.location
        learnt = [locate(unpack_block(packed), peers, location) for packed in page.blocks]
        known = self._known[1]
        blocks = dict(known) if len(known) < _KNOWN_BLOCKS else {}
        blocks.update({located.block.start: located for located in learnt})
        self._known = sorted(blocks), blocks
        return learnt


def _explain(misses: list[Miss]) -> str:
    return "; ".join(describe_failure(miss.peer, miss.error) for miss in misses)
