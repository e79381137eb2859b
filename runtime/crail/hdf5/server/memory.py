"""What an ObjectServer keeps in memory, for all of its containers together.

Caches are shared, and have fixed sizes. Most work needs a megabyte or two beside them, and any
thread may do it at any time. Work that turns out to need more waits for its *turn*, which only one
thread has at a time. So the server's peak is that of one large commit, however many arrive.
"""

import contextlib
import errno
import threading
from collections.abc import Iterator

from crail.client.blocking.client import Client
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.container.directory import NODES, ContainerDirectory
from crail.hdf5.container.marks import References
from crail.hdf5.container.tree import TreeNode, weight_of
from crail.hdf5.iod.records import ATTRIBUTE_BYTES
from crail.wire import limits
from crail.wire.framing import decode
from crail.wire.paths import PathLike

# Work that holds more than this at once needs the turn.
LIGHT_BYTES = 1 << 20
# The peers of a transaction are compared operation by operation.
BYTES_PER_SHARED_OPERATION = 800

_MIB = 1 << 20
# The interpreter, the caches and the threads that do light work.
_BASE_BYTES = 160 * _MIB
# A record is held in several forms on its way, and so is the one that it replaces.
_COPIES_OF_A_RECORD = 8


class ServerMemory:
    """`size` is the most that the server may use."""

    def __init__(self, size: int) -> None:
        self.size = size
        room = max(size - _BASE_BYTES, 16 * _MIB)
        self.largest_operation = min(room // _COPIES_OF_A_RECORD, ATTRIBUTE_BYTES + 4 * _MIB)
        # The most that the peers of one transaction may make, not counting their repeats.
        self.shared_operations = room // BYTES_PER_SHARED_OPERATION
        # A commit's changes are put into the tree whenever they take this much.
        self.changes_bytes = min(room // 8, 256 * _MIB)
        # Nodes never change and their names are random, so containers can share these.
        self.nodes = BoundedCache[bytes, TreeNode](32 * _MIB)
        self.references = BoundedCache[bytes, References](16 * _MIB)
        # The large node that was last used in this turn.
        self.large_node: tuple[bytes, TreeNode] | None = None
        self._turn = threading.Lock()
        self._holder = 0

    @contextlib.contextmanager
    def work(self) -> Iterator[None]:
        """The span of a turn, if one is taken in it. It must not wait for a container's lock."""
        had_turn = self._holder == threading.get_ident()
        try:
            yield
        finally:
            if not had_turn and self._holder == threading.get_ident():
                self.large_node, self._holder = None, 0
                self._turn.release()

    def reserve(self, size: int) -> None:
        """Call it within `work`, before holding this many bytes."""
        if size > LIGHT_BYTES and self._holder != threading.get_ident():
            if not self._turn.acquire(timeout=limits.RETRY_SECONDS):
                cause = "the ObjectServer is busy with other large commits; add replicas"
                raise OSError(errno.EBUSY, cause)
            self._holder = threading.get_ident()


class ServedDirectory(ContainerDirectory):
    """A container's directory, whose nodes are read within the server's memory."""

    def __init__(self, client: Client, path: PathLike, memory: ServerMemory) -> None:
        super().__init__(client, path, memory.nodes)
        self.memory = memory

    def node(self, name: bytes) -> TreeNode:
        if (large := self.memory.large_node) and large[0] == name:
            self.memory.reserve(weight_of(large[1]))
            return large[1]
        return super().node(name)

    def remember(self, name: bytes, node: TreeNode) -> TreeNode:
        if (weight := weight_of(node)) <= LIGHT_BYTES:
            return self.memory.nodes.add(name, node, weight)
        self.memory.reserve(weight)
        self.memory.large_node = name, node
        return node

    def read_node(self, name: bytes) -> TreeNode:
        try:
            with self.client.open(self.file(NODES, name.hex())) as file:
                self.memory.reserve(file.size)
                return TreeNode(*decode(file.read()))
        except FileNotFoundError:
            raise self.stale() from None
