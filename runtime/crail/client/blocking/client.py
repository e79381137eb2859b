"""The store's Python API."""

import contextlib
import errno
import io
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self, overload

from crail.client.blocking import batches, splits
from crail.client.blocking.bag import Bag
from crail.client.blocking.reader import Reader
from crail.client.blocking.session import ClientSession
from crail.client.blocking.source import Source
from crail.client.blocking.splits import Split
from crail.client.blocking.writer import Writer, store
from crail.client.core.buffers import Buffer, readable_bytes
from crail.client.settings import resolve
from crail.endpoints.group import TRANSPORTS
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.paths import PathLike, join, names_of, normalize
from crail.wire.records import Condition, Policy, SplitMode, Stat, Usage

_CONDITIONS = {"wb": None, "xb": Condition(replaces=0), "ab": Condition(append=True)}
_BAG_BUFFER = 256 << 10


class BlockLocation(NamedTuple):
    """Where a block's live copies are. Bytes that the NameNode keeps have no location."""

    offset: int
    size: int
    locations: list[str]


def connect(
    url: str | None = None,
    token: str | None = None,
    transport: str | None = None,
    location: str | None = None,
    timeout: float = 30,
) -> "Client":
    """Connects to a cluster.

    Defaults come from CRAIL_URL (else the running `crail local`), CRAIL_TOKEN, CRAIL_TRANSPORT and
    CRAIL_LOCATION. The transport "auto" takes shm, then rdma, then tcp; a named one is used or
    raises. `timeout` bounds the seconds without progress.
    """
    client = Client(url, token, transport, location, timeout)
    client._session.namenode.connect()
    return client


class Client:
    """A connection to a cluster, from `connect`. It is safe across threads and forks, and pickles.

    Writes and `mkdir` take `tier`, `replication` and `ttl` (seconds from a file's close). What is
    left out comes from the directory above.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        transport: str | None = None,
        location: str | None = None,
        timeout: float = 30,
    ) -> None:
        self._session = ClientSession(resolve(url, token, transport, location, timeout))
        self.url = self._session.settings.address.url
        # What came from the environment is read anew where it is unpickled.
        self._arguments = self.url, token, transport, location, timeout

    def get(self, path: PathLike) -> bytes:
        path = normalize(path)
        value = self._session.ask(path, calls.get, path)
        return value if type(value) is bytes else batches.read_whole(self._session, path, value)

    def get_many(self, paths: Iterable[PathLike]) -> list[bytes | None]:
        """Each file's bytes, or None where it is missing."""
        return batches.get_many(self._session, _normalize_all(paths))

    def put(
        self,
        path: PathLike,
        data: Buffer,
        *,
        replaces: int | None = None,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
    ) -> int:
        """Writes a file, whole or not at all, and returns its id.

        With `replaces` it writes only if that is still the file's id, and else raises ESTALE.
        An id of 0 stands for no file, and then the error is FileExistsError.
        """
        condition = None if replaces is None else Condition(replaces=_whole("replaces", replaces))
        policy = _policy(tier, replication, ttl)
        return store(self._session, normalize(path), readable_bytes(data), policy, condition)

    def put_many(
        self,
        files: Mapping[Any, Buffer],
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
    ) -> None:
        """Writes many files, each whole or not at all."""
        if not isinstance(files, Mapping):
            raise TypeError(
                f"put_many takes a mapping of paths to data, not {type(files).__name__}"
            )
        views = {normalize(path): readable_bytes(data) for path, data in files.items()}
        batches.put_many(self._session, views, _policy(tier, replication, ttl))

    def stat(self, path: PathLike) -> Stat:
        path = normalize(path)
        return self._session.ask(path, calls.stat, path)

    def exists(self, path: PathLike) -> bool:
        return self.stat_many([path])[0] is not None

    def stat_many(self, paths: Iterable[PathLike]) -> list[Stat | None]:
        return batches.stat_many(self._session, _normalize_all(paths))

    @overload
    def open(self, path: PathLike, mode: Literal["rb"] = "rb") -> Reader: ...

    @overload
    def open(
        self,
        path: PathLike,
        mode: Literal["wb", "xb", "ab"],
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
    ) -> Writer: ...

    def open(
        self,
        path: PathLike,
        mode: str = "rb",
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
    ) -> Reader | Writer:
        """A binary file. What is written appears at `close`, which also decides "xb" and "ab"."""
        path, policy = normalize(path), _policy(tier, replication, ttl)
        if mode in _CONDITIONS:
            if not names_of(path):
                raise path_error(errno.EISDIR, path)
            return Writer(self._session, path, mode, policy, _CONDITIONS[mode])
        if mode != "rb":
            raise ValueError(f"the mode is 'rb', 'wb', 'xb' or 'ab', not {mode!r}")
        if policy is not None:
            raise ValueError("tier, replication and ttl are for writing")
        return Reader(self._source(path))

    def open_bag(self, directory: PathLike) -> io.BufferedReader:
        """The files in a directory, in name order, as one stream."""
        path = normalize(directory)
        paths = (join(path, name) for name, stat in self.scandir(path) if not stat.is_dir)
        return io.BufferedReader(
            Bag(path, batches.open_each(self._session, path, paths)), _BAG_BUFFER
        )

    def mkdir(
        self,
        path: PathLike,
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
    ) -> None:
        """Makes a directory, which may exist. The values are the defaults of its new children."""
        path = normalize(path)
        self._session.ask(path, calls.mkdir, path, _policy(tier, replication, ttl))

    def listdir(self, path: PathLike = "/") -> list[str]:
        """A directory's names, sorted."""
        path, names = normalize(path), list[str]()
        while True:
            page = self._session.ask(path, calls.list_names, path, names[-1] if names else "")
            names += page
            if len(page) < limits.BATCH:
                return names

    def scandir(self, path: PathLike = "/") -> Iterator[tuple[str, Stat]]:
        """A directory's entries in name order, a page at a time."""
        path, after = normalize(path), ""
        while True:
            page = self._session.ask(path, calls.list_entries, path, after)
            yield from page
            if len(page) < limits.BATCH:
                return
            after = page[-1][0]

    def walk(self, path: PathLike = "/") -> Iterator[tuple[str, Stat]]:
        """Everything below a directory, each directory before its entries."""
        path = normalize(path)
        for name, stat in self.scandir(path):
            yield (child := join(path, name)), stat
            if stat.is_dir:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    yield from self.walk(child)

    def usage(self, path: PathLike = "/") -> Usage:
        """Adds up a file, or all the files beneath a directory."""
        path = normalize(path)
        return self._session.ask(path, calls.usage, path)

    def rename(self, old: PathLike, new: PathLike) -> None:
        """Moves a file or directory at once, in place of a file or an empty directory."""
        old = normalize(old)
        self._session.ask(old, calls.rename, old, normalize(new))

    def remove(self, path: PathLike, recursive: bool = False) -> None:
        path = normalize(path)
        self._session.ask(path, calls.remove, path, bool(recursive))

    def locations(self, path: PathLike) -> list[BlockLocation]:
        source = self._source(normalize(path))
        found = [BlockLocation(0, len(source.head), [])] if source.head else []
        for block, routes in source.blocks():
            places = [peer.location for _, peer in routes if peer.online]
            found.append(BlockLocation(block.start, block.size, places))
        return found

    def create_splits(
        self,
        name: str,
        paths: PathLike | Iterable[PathLike],
        size: int | str | None = None,
        mode: SplitMode = "local",
        delimiter: bytes | None = None,
        lease: float = 30,
    ) -> None:
        """Cuts files, and those below directories, into splits of `size`, or one for each file.

        With a `delimiter`, every record is in exactly one split. In the mode "broadcast" every
        worker gets every split; in "queue" each split goes to one worker; "local" is a queue that
        prefers the worker's location. Creating again with the same arguments does nothing.
        """
        given = _normalize_all([paths] if isinstance(paths, str | os.PathLike) else paths)
        plan = splits.plan(given, size, mode, delimiter, lease)
        files: list[str] = []
        for path, stat in zip(given, self.stat_many(given), strict=True):
            below = self.walk(path) if stat and stat.is_dir else [(path, None)]
            files += (file for file, found in below if not (found and found.is_dir))
        if len(files) > limits.SPLITS:
            raise ValueError(f"{len(files)} files are over the limit of {limits.SPLITS} splits")
        name = splits.checked_name("the name of splits", name)
        self._session.ask(name, calls.create_splits, name, plan, tuple(files))

    def splits(self, name: str, worker: str | None = None, wait: bool = True) -> Iterator[Split]:
        """This worker's splits. One that is not done when its worker dies or raises goes out again.

        The loop ends when all splits that this worker does not hold are done or, without `wait`,
        when none is free. `worker` defaults to one for each process.
        """
        return splits.Shift(self._session, name, worker).splits(wait)

    def remove_splits(self, name: str) -> None:
        self._session.ask(
            name, calls.remove_splits, splits.checked_name("the name of splits", name)
        )

    def counters(self) -> dict[str, int]:
        """The block bytes that this client has moved in this process, by transport."""
        return dict.fromkeys(TRANSPORTS, 0) | self._session.moved

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"<crail.Client {self.url}>"

    def _source(self, path: str) -> Source:
        return Source(self._session, path, self._session.ask(path, calls.open_file, path))


def _normalize_all(paths: Iterable[PathLike]) -> list[str]:
    if isinstance(paths, str | bytes):
        raise TypeError("pass a list of paths, not one path")
    return list(map(normalize, paths))


def _policy(tier: int | None, replication: int | None, ttl: float | None) -> Policy | None:
    if tier is None and replication is None and ttl is None:
        return None
    if tier is not None:
        tier = _whole("tier", tier, 0, limits.TIER)
    if replication is not None:
        replication = _whole("replication", replication, 1, limits.REPLICATION)
    if ttl is not None and not (isinstance(ttl, numbers.Real) and 0 < ttl <= limits.TTL_SECONDS):
        raise ValueError(f"ttl is a positive number of seconds, up to 100 years, not {ttl!r}")
    return Policy(tier, replication, None if ttl is None else float(ttl))


def _whole(name: str, value: int, lowest: int = 0, highest: int = (1 << 63) - 1) -> int:
    if not isinstance(value, numbers.Integral) or not lowest <= value <= highest:
        raise ValueError(f"{name} is a whole number from {lowest} to {highest}, not {value!r}")
    return int(value)
