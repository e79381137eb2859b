"""Makes dirty files independent of their old objects.

A file is whole when it is changed or renamed, but its blocks from the bucket begin with one copy.
Until repair has made the others, a block that is lost must be fetched again.
"""

import errno
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from crail.namenode.state import caching, residency, tracking
from crail.namenode.state.backed import Backing
from crail.namenode.state.backing import outcomes
from crail.namenode.state.backing.fetches import Fetch, Fetches, capacity
from crail.namenode.state.backing.ordering import Need, heir_of, next_for
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire.blocks import Block, unpack_block
from crail.wire.errors import path_error

_FILES_AT_ONCE = 32
_BLOCKS_AT_ONCE = _KEYS_AT_ONCE = 100
_MOVING_SECONDS = 1.0
# Files are fetched unasked only up to one part in this many of the store.
_SHARE = 4


class Completions:
    def __init__(self, state: State, backing: Backing, fetches: Fetches) -> None:
        self._state = state
        self._backing = backing
        self._fetches = fetches
        self._keys = state.pending.of(backing.id)
        # By the key that it is for: a file's inode, and the work on it. Only the first few go on.
        self._queue: OrderedDict[str, tuple[int, Iterator[bool]]] = OrderedDict()
        self._unchecked: Iterator[int] = iter(())

    def add(self, key: str, file: File) -> None:
        if key not in self._queue or self._queue[key][0] != file.inode:
            self._queue[key] = file.inode, self._complete(file.inode)

    def add_if_room(self, key: str, file: File) -> None:
        """For a file that cannot go up for now. What it gets cannot be evicted until then."""
        origin = self._state.backings.origin(file.inode)
        lacks = origin and origin.absent and origin.backing == self._backing.id
        if lacks and self._keys.size <= capacity(self._state) // _SHARE:
            self.add(key, file)

    def step(self) -> list[tuple[str, OSError | None]]:
        """Returns the keys that were waiting for a file and no longer do, with any failure."""
        self._strike_off_whole()
        ended: list[tuple[str, OSError | None]] = []
        for key in list(itertools.islice(self._queue, _FILES_AT_ONCE)):
            ended += self._step(key)
        return ended

    def require_none_needed(self) -> None:
        """Without a bucket, a file that still has bytes there could never be read whole."""
        for id in itertools.islice(self._keys.inherited, _KEYS_AT_ONCE):
            if file := self._incomplete(id):
                path = tracking.path_of(self._state, file)
                cause = f"{path} is partly in the bucket alone, and would not be kept whole"
                remedy = "start a backing server and run `crail persist`, or remove the file"
                raise path_error(errno.EBUSY, self._backing.path, f"{cause}; {remedy}")
        if len(self._keys.inherited) > _KEYS_AT_ONCE:
            raise path_error(errno.EINPROGRESS, self._backing.path, "its files are being checked")

    def _step(self, key: str) -> list[tuple[str, OSError | None]]:
        state, (inode, steps), pending = self._state, self._queue[key], self._keys.get(key)
        need, file, _ = next_for(state, self._backing, pending) if pending else (None, None, "")
        is_current, failure = file is not None and file.inode == inode, None
        if file and is_current:
            try:
                if (is_moving := next(steps, None)) is not None:
                    if is_moving:
                        self._keys.moved_at = state.clock.uptime
                    return []
                if need is Need.WHOLE_HEIR:
                    outcomes.disown(state, file)
            except OSError as error:
                if error.errno == errno.ESTALE:
                    outcomes.release(state, file)  # The object is of no more use to it.
                else:
                    cause = f"{tracking.path_of(state, file)} could not be fetched"
                    failure = OSError(error.errno, f"{cause}: {error.strerror}")
        del self._queue[key]
        return [(key, failure)] if need is Need.WHOLE_HEIR or not is_current else []

    def _complete(self, inode: int) -> Iterator[bool]:
        """Ends once the file has all its bytes and copies. It yields whether it is moving on."""
        state, fetches = self._state, self._fetches
        offset = reported = count = 0
        under_way: list[Fetch] = []
        while (file := state.names.file(inode)) and file.blocks and offset < file.size:
            block = unpack_block(file.blocks[file.block_index(offset)])
            if block.is_absent:
                for error in filter(None, (fetch.error for fetch in under_way)):
                    raise OSError(*error)
                under_way = fetches.request(file, max(offset, block.start), file.size)
                yield offset > reported or fetches.stalled_for(None) < _MOVING_SECONDS
                reported = offset
            elif block.is_stored and (copies := self._reachable(block)) < self._required(file):
                origin = state.backings.origin(file.inode)
                if not copies and origin and origin.id == file.id:
                    # It has only been renamed, so a lost block can be fetched again.
                    index = file.block_index(offset)
                    caching.drop_blocks(state, file, index, index + 1)
                yield offset > reported  # Repair makes the copies.
                reported = offset
            else:
                offset = block.start + block.size
                if (count := count + 1) % _BLOCKS_AT_ONCE == 0:
                    yield True

    def _reachable(self, block: Block) -> int:
        members = self._state.pool.members
        return sum(members[copy.member].online for copy in block.copies)

    def _required(self, file: File) -> int:
        return max(1, self._state.pool.placement.required(file.copy_rule))

    def _strike_off_whole(self) -> None:
        inherited = self._keys.inherited
        if not (ids := list(itertools.islice(self._unchecked, _KEYS_AT_ONCE))):
            self._unchecked = iter(inherited)
        for id in ids:
            if inherited.get(id) and not self._incomplete(id):
                del inherited[id]

    def _incomplete(self, id: int) -> File | None:
        heir = heir_of(self._state, self._keys.by_id[id])
        origin = heir and self._state.backings.origin(heir.inode)
        if heir and origin and origin.absent and not residency.is_clean(self._state, heir):
            return heir
        return None
