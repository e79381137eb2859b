"""A container's directory: `head`, and the files under `nodes` and `data`."""

import contextlib
import errno
import re
import secrets
from collections.abc import Iterable, Iterator

from crail.client.blocking.client import Client
from crail.client.internal import session_of
from crail.hdf5.container import head as heads
from crail.hdf5.container.cache import BoundedCache
from crail.hdf5.container.head import Head, Version
from crail.hdf5.container.tree import Tree, TreeNode, weight_of
from crail.net.backoff import Backoff
from crail.wire import containers, limits, namenode
from crail.wire.calls import Call
from crail.wire.errors import path_error
from crail.wire.framing import decode, encode
from crail.wire.paths import PathLike, normalize

# Release 0.1.0 kept a file under `leases` for each open session, so stored containers have some.
NODES, DATA, LEASES = containers.NODES, containers.DATA, "leases"
# Only files whose names match these were written by this package. No other is ever removed.
OWN_NAMES = {
    NODES: re.compile(r"[0-9a-f]{32}"),
    DATA: re.compile(r"([0-9a-f]{24})-([0-9]+)"),
    LEASES: re.compile(r"[0-9a-f]{24}"),
}
CONTENTION_SECONDS = 30.0

_CACHED_BYTES = 16 << 20
_UNWRITTEN_BYTES = 512 << 10
_BY_NAME, _BY_NUMBER = b"n", b"v"


class ContainerDirectory:
    def __init__(
        self, client: Client, path: PathLike, nodes: BoundedCache[bytes, TreeNode] | None = None
    ) -> None:
        self.client = client
        self.path = normalize(path)
        if self.path == "/":
            raise ValueError("the store's root cannot be a container")
        self.head_path = f"{self.path}/{containers.HEAD}"
        self._nodes = nodes or BoundedCache[bytes, TreeNode](_CACHED_BYTES)

    def file(self, folder: str, name: str) -> str:
        return f"{self.path}/{folder}/{name}"

    def names(self, folder: str) -> list[str]:
        try:
            return self.client.listdir(f"{self.path}/{folder}")
        except FileNotFoundError:
            return []

    def remove(self, folder: str, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self.client.remove(self.file(folder, name))

    def remove_if_empty(self) -> None:
        """Removes the empty folders that a late write leaves where a container was removed."""
        for path in *(f"{self.path}/{folder}" for folder in OWN_NAMES), self.path:
            with contextlib.suppress(OSError):
                self.client.remove(path)

    def lapsed(self, sessions: Iterable[str], lease_times: float) -> list[str]:
        """Those of the sessions that have been silent for this multiple of `--lease-time`."""
        return self._ask_about(sessions, namenode.lapsed_sessions, lease_times)

    def require_no_live_writer(self, head: Head, own: str = "") -> list[str]:
        """Returns the other writers, which have all died, or raises because one of them lives."""
        writers = [id for id, session in head.sessions.items() if session.writer and id != own]
        if self._ask_about(writers, namenode.live_sessions):
            cause = "cannot replace a container that is open for writing"
            raise path_error(errno.EAGAIN, self.path, f"{cause}; close it there, or end that job")
        return writers

    def read_head(self) -> tuple[int, Head]:
        """Returns the id of the head's file, and the head. An empty directory is no container."""
        for last_try in False, True:
            try:
                id, data = self._read_current_head()
                return id, heads.unpack(data, self.path)
            except (NotADirectoryError, IsADirectoryError):
                break
            except FileNotFoundError:
                if self._holds_only_leftovers():
                    raise path_error(errno.ENOENT, self.path, "No such container") from None
                # Another process may be creating the container, so look once more.
                if last_try:
                    break
        raise heads.not_a_container(self.path)

    def swap_head(self, head: Head, replaces: int) -> int:
        """Stores the head if its file still has the id `replaces`, and returns the new id."""
        return self.client.put(self.head_path, heads.pack(head), replaces=replaces)

    def tree(self, root: bytes) -> Tree:
        return Tree(self.node, root)

    def node(self, name: bytes) -> TreeNode:
        return self._nodes.get(name) or self.remember(name, self.read_node(name))

    def remember(self, name: bytes, node: TreeNode) -> TreeNode:
        return self._nodes.add(name, node, weight_of(node))

    def remember_packed(self, nodes: Iterable[tuple[bytes, bytes]]) -> None:
        for name, packed in nodes:
            self.remember(name, TreeNode(*decode(packed)))

    def read_node(self, name: bytes) -> TreeNode:
        try:
            return TreeNode(*decode(self.client.get(self.file(NODES, name.hex()))))
        except FileNotFoundError:
            raise self.stale() from None

    def snapshots(self, head: Head) -> Iterator[tuple[str, Version]]:
        return self.snapshots_in(head.snapshots)

    def snapshots_in(self, root: bytes) -> Iterator[tuple[str, Version]]:
        for key, value in self.tree(root).scan(_BY_NAME):
            yield key[1:].decode(), Version(*decode(value))

    def find_snapshot(self, head: Head, wanted: str | int) -> Version | None:
        tree = self.tree(head.snapshots)
        if isinstance(wanted, str):
            value = tree.get(_BY_NAME + wanted.encode())
        else:
            value = next((v for _, v in tree.scan(_BY_NUMBER + wanted.to_bytes(8))), None)
        return None if value is None else Version(*decode(value))

    def stale(self) -> OSError:
        cause = "the version is gone: it was collected, or the container was removed or renamed"
        return path_error(errno.ESTALE, self.path, cause)

    def _ask_about(
        self, sessions: Iterable[str], call: Call[..., tuple[str, ...]], *arguments: object
    ) -> list[str]:
        ask, asked = session_of(self.client).ask, tuple(sessions)
        batches = (asked[at : at + limits.BATCH] for at in range(0, len(asked), limits.BATCH))
        return [session for batch in batches for session in ask(self.path, call, batch, *arguments)]

    def _read_current_head(self) -> tuple[int, bytes]:
        """Retries, because a large head lies in blocks and can be replaced while it is read."""
        backoff = Backoff(CONTENTION_SECONDS)
        while True:
            try:
                with self.client.open(self.head_path, "rb") as file:
                    return file.id, file.read()
            except OSError as error:
                if error.errno != errno.ESTALE or not backoff.pause():
                    raise

    def _holds_only_leftovers(self) -> bool:
        """Whether nothing is here except what late writes to a removed container have left."""
        try:
            return all(
                folder in OWN_NAMES and all(map(OWN_NAMES[folder].fullmatch, self.names(folder)))
                for folder in self.client.listdir(self.path)
            )
        except FileNotFoundError:
            return True
        except NotADirectoryError:
            return False


class NewNodes:
    """The tree nodes for one new generation of the head. They are stored before that head is.

    A node's name begins with its generation. The collector spares nodes that are newer than the
    head it has read, since a swap that is under way may need them.
    """

    def __init__(self, directory: ContainerDirectory, generation: int) -> None:
        self._directory = directory
        self._prefix = generation.to_bytes(6)
        self._unwritten: dict[bytes, bytes] = {}
        self._unwritten_bytes = 0
        # The nodes that may be in the store, and those of them that the newest tree does without.
        self._written: set[bytes] = set()
        self._superseded: list[bytes] = []

    @property
    def names(self) -> list[str]:
        return [name.hex() for name in self._written]

    def save(self, node: TreeNode) -> bytes:
        name = self._prefix + secrets.token_bytes(10)
        self._directory.remember(name, node)
        self._unwritten[name] = packed = encode(node)
        self._unwritten_bytes += len(packed)
        if self._unwritten_bytes > _UNWRITTEN_BYTES:
            self.write()
        return name

    def write(self) -> None:
        unwritten, self._unwritten, self._unwritten_bytes = self._unwritten, {}, 0
        if unwritten:
            self._written.update(unwritten)
            file = self._directory.file
            self._directory.client.put_many({file(NODES, n.hex()): v for n, v in unwritten.items()})

    def write_with_head(self, head: Head, replaces: int) -> int:
        """Stores the nodes, and then swaps the head. For a small commit that takes one call."""
        directory, packed, unwritten = self._directory, heads.pack(head), self._unwritten
        sizes = map(len, (packed, *unwritten.values()))
        if 0 < len(unwritten) <= limits.SHORT_BATCH and max(sizes) <= limits.SMALL_VALUE:
            self._written.update(unwritten)
            files = tuple((directory.file(NODES, n.hex()), v) for n, v in unwritten.items())
            ask, path = session_of(directory.client).ask, directory.head_path
            if id := ask(path, namenode.put_after, path, packed, replaces, files):
                return id
        self.write()
        return directory.client.put(directory.head_path, packed, replaces=replaces)

    def last_saved(self, most_bytes: int) -> tuple[tuple[bytes, bytes], ...]:
        """The names and packed forms of a small commit's nodes. A large one gives none."""
        return tuple(self._unwritten.items()) if self._unwritten_bytes <= most_bytes else ()

    def supersede(self, name: bytes) -> None:
        """Notes that the newest tree does without a node. Only those saved here are removed."""
        if name in self._written:
            self._superseded.append(name)

    def remove_superseded(self) -> None:
        while self._superseded:
            self._written.discard(name := self._superseded.pop())
            self._directory.remove(NODES, [name.hex()])

    def remove_all(self) -> None:
        """For nodes that no head will ever name."""
        self._superseded = list(self._written)
        self.remove_superseded()


def generation_of(node: str) -> int:
    return int(node[:12], 16)


def snapshot_keys(name: str, number: int) -> tuple[bytes, bytes]:
    """Returns a snapshot's two keys: one to find it by name, and one by its version's number."""
    return _BY_NAME + name.encode(), _BY_NUMBER + number.to_bytes(8) + name.encode()
