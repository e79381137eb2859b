"""The store's Python API."""

import io
from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any, Literal, Self, overload

from crail.client.blocking.bag import Bag
from crail.client.blocking.reader import Reader
from crail.client.blocking.session import ClientSession
from crail.client.blocking.splits import Split, iterate_splits
from crail.client.blocking.text import TextFile
from crail.client.blocking.writer import Writer
from crail.client.core import arguments, batches, listings, policies, writing
from crail.client.core.arguments import Attrs, normalize_all, write_policy
from crail.client.core.buffers import Buffer, readable_bytes, writable_bytes
from crail.client.core.locations import BlockLocation, block_locations
from crail.client.core.reading import get_into, read_whole
from crail.client.core.splits import sets
from crail.client.core.splits.consumer import SplitConsumer
from crail.client.core.version import open_file
from crail.client.core.writable import open_writable
from crail.client.settings import resolve
from crail.endpoints.blocking import run
from crail.endpoints.group import TRANSPORTS
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.paths import PathLike, normalize
from crail.wire.records import Condition, Policy, PolicyField, SplitMode, SplitsStatus, Stat, Usage

_BAG_BUFFER = 256 << 10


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

    Writes and `mkdir` take `tier`, `replication` and `ttl`, which `configure` explains. A tier or
    replication that is left out is that of the file that is replaced, or of the directory above.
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
        self._known_sets = sets.KnownSets()
        self.url = self._session.settings.address.url
        # What came from the environment is read anew where it is unpickled.
        self._arguments = self.url, token, transport, location, timeout

    def get(self, path: PathLike) -> bytes:
        path = normalize(path)
        value = self._session.ask(path, calls.get, path)
        return value if type(value) is bytes else run(read_whole(self._session, path, value))

    @overload
    def get_many(
        self, paths: Iterable[PathLike], *, on_error: Literal["raise"] = "raise"
    ) -> list[bytes | None]: ...

    @overload
    def get_many(
        self, paths: Iterable[PathLike], *, on_error: Literal["return"]
    ) -> list[bytes | OSError | None]: ...

    def get_many(self, paths: Iterable[PathLike], *, on_error: str = "raise") -> list[Any]:
        """Each file's bytes, or None where it is missing.

        A file that cannot be read raises or, with `on_error="return"`, has its error in its place.
        """
        keep_errors = batches.returns_errors(on_error)
        return run(batches.get_many(self._session, normalize_all(paths), keep_errors))

    def get_into(self, path: PathLike, buffer: Buffer) -> int:
        """Reads a file into the start of a buffer, array or CPU tensor, and returns its size."""
        return run(get_into(self._session, normalize(path), writable_bytes(buffer)))

    def get_many_into(
        self, buffers: Mapping[Any, Buffer], *, on_error: Literal["raise", "return"] = "raise"
    ) -> list[Any]:
        """Reads each file into its buffer. It returns sizes in order, as `get_many` does bytes."""
        paths, views = arguments.buffers_to_fill(buffers)
        keep_errors = batches.returns_errors(on_error)
        return run(batches.get_many_into(self._session, paths, views, keep_errors))

    def put(
        self,
        path: PathLike,
        data: Buffer,
        *,
        replaces: int | None = None,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        attrs: Attrs | None = None,
    ) -> int:
        """Writes a file, whole or not at all, and returns its id.

        With `replaces` it writes only if that is still the file's id, and else raises ESTALE.
        An id of 0 stands for no file, and then the error is FileExistsError.
        """
        condition = None
        if replaces is not None:
            condition = Condition(replaces=arguments.whole_number("replaces", replaces))
        policy = write_policy(tier, replication, ttl)
        path, value = normalize(path), data if type(data) is bytes else readable_bytes(data)
        if attrs is not None:
            condition = arguments.with_attrs(path, condition, attrs)
        # This repeats the start of the core's `put`, which makes a small one about 10% faster.
        if len(value) <= limits.SMALL_VALUE:
            id = self._session.ask(path, calls.put, path, bytes(value), policy, condition)
            if id:
                return id
        return run(writing.put_blocks(self._session, path, memoryview(value), policy, condition))

    def put_many(
        self,
        files: Mapping[Any, Buffer],
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> dict[str, OSError]:
        """Writes many files, each whole or not at all. One that fails does not stop the others.

        It then raises the first error or, with `on_error="return"`, returns them all by path.
        """
        views, keep_errors = arguments.files_to_put(files), batches.returns_errors(on_error)
        errors = run(batches.put_many(self._session, views, write_policy(tier, replication, ttl)))
        if errors and not keep_errors:
            raise batches.first_of(errors)
        return errors

    def stat(self, path: PathLike) -> Stat:
        path = normalize(path)
        return self._session.ask(path, calls.stat, path)

    def exists(self, path: PathLike) -> bool:
        return self.stat_many([path])[0] is not None

    def stat_many(self, paths: Iterable[PathLike]) -> list[Stat | None]:
        return run(batches.stat_many(self._session, normalize_all(paths)))

    @overload
    def open(self, path: PathLike, mode: Literal["rb"] = "rb") -> Reader: ...

    @overload
    def open(
        self,
        path: PathLike,
        mode: Literal["wb", "xb", "ab", "r+b", "w+b", "x+b"],
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        attrs: Attrs | None = None,
    ) -> Writer: ...

    @overload
    def open(
        self,
        path: PathLike,
        mode: Literal["r", "w", "x", "a", "r+", "w+", "x+"],
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        attrs: Attrs | None = None,
    ) -> TextFile: ...

    def open(
        self,
        path: PathLike,
        mode: str = "rb",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        attrs: Attrs | None = None,
    ) -> Reader | Writer | TextFile:
        """A file of bytes, or of text, which is UTF-8 unless `encoding` says otherwise.

        What is written appears whole at `close`, which also decides the modes "x", "a" and "r+".
        """
        path, policy = normalize(path), write_policy(tier, replication, ttl)
        parsed = arguments.open_mode(path, mode, policy, attrs, (encoding, errors, newline))
        session = self._session
        file: Reader | Writer
        if parsed.writes:
            changes = () if attrs is None else arguments.attr_changes(path, attrs)
            opened = run(open_writable(session, path, parsed, policy, changes))
            file = Writer(session, opened, parsed)
        else:
            file = Reader(session, run(open_file(session, path)))
        return TextFile(file, encoding, errors, newline) if parsed.is_text else file

    def open_bag(self, directory: PathLike) -> io.BufferedReader:
        """A directory's files in name order, as one stream, but for names that begin with _ or ."""
        path = normalize(directory)
        return io.BufferedReader(Bag(path, self._bag_files(path)), _BAG_BUFFER)

    def mkdir(
        self,
        path: PathLike,
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
    ) -> None:
        """Makes a directory, which may exist. `configure` explains the values."""
        path = normalize(path)
        self._session.ask(path, calls.mkdir, path, write_policy(tier, replication, ttl))

    def configure(
        self,
        path: PathLike,
        *,
        tier: int | EllipsisType | None = ...,
        replication: int | EllipsisType | None = ...,
        ttl: float | EllipsisType | None = ...,
        recursive: bool = False,
    ) -> None:
        """Changes what is named, in place. None clears it. Copies follow in the background.

        A directory's `tier` and `replication` are those of its new children or, with `recursive`,
        of all beneath it. A `ttl` is in seconds, from now and then from each change. A directory's
        applies to each of its entries as a whole.
        """
        named: dict[PolicyField, Any] = {"tier": tier, "replication": replication, "ttl": ttl}
        given = write_policy(*(None if value is ... else value for value in named.values()))
        cleared = tuple(field for field, value in named.items() if value is None)
        path = normalize(path)
        run(policies.configure(self._session, path, given or Policy(), cleared, recursive))

    def attrs(self, path: PathLike) -> dict[str, bytes]:
        path = normalize(path)
        return self._session.ask(path, calls.attrs, path)

    def set_attrs(self, path: PathLike, attrs: Attrs) -> None:
        """Sets these attributes at once, and keeps the others. A value of None removes one."""
        path = normalize(path)
        self._session.ask(path, calls.set_attrs, path, arguments.attr_changes(path, attrs))

    def listdir(self, path: PathLike = "/") -> list[str]:
        """A directory's names, sorted."""
        return run(listings.list_names(self._session, normalize(path)))

    def scandir(self, path: PathLike = "/") -> Iterator[tuple[str, Stat]]:
        """A directory's entries in name order, a page at a time."""
        listing = listings.Listing(self._session, normalize(path))
        while page := run(listing.next_page()):
            yield from page

    def walk(self, path: PathLike = "/") -> Iterator[tuple[str, Stat]]:
        """Everything below a directory, each directory before its entries."""
        yield from self._walk(normalize(path))

    def usage(self, path: PathLike = "/") -> Usage:
        """Adds up a file, or all the files beneath a directory."""
        path = normalize(path)
        return self._session.ask(path, calls.usage, path)

    def rename(self, old: PathLike, new: PathLike, replace: bool = False) -> None:
        """Moves a file in place of any file, or a directory in place of any empty one, at once.

        With `replace` it takes the place of whatever is at `new`, even a whole tree.
        """
        old = normalize(old)
        self._session.ask(old, calls.rename, old, normalize(new), bool(replace))

    def remove(self, path: PathLike, recursive: bool = False) -> None:
        path = normalize(path)
        self._session.ask(path, calls.remove, path, bool(recursive))

    def locations(self, path: PathLike) -> list[BlockLocation]:
        return run(block_locations(self._session, normalize(path)))

    def create_splits(
        self,
        name: str,
        paths: PathLike | Iterable[PathLike],
        size: int | str | None = None,
        mode: SplitMode = "local",
        delimiter: bytes | None = None,
        lease: float = 30,
        attempts: int = 4,
        seed: int | None = None,
    ) -> None:
        """Cuts files, and those below directories, into splits of `size`, or one for each file.

        With a `delimiter`, every record is in exactly one split. In the mode "broadcast" every
        worker gets every split; in "queue" each split goes to one worker; "local" is a queue that
        prefers the worker's location. A `seed` shuffles the order. Below a directory, names that
        begin with _ or . are passed over.

        Creating again does nothing, and raises FileExistsError if arguments or input differ.
        """
        name = arguments.checked_label("the name of splits", name)
        given = arguments.normalize_one_or_all(paths)
        plan = arguments.split_plan(given, size, mode, delimiter, lease, attempts, seed)
        run(sets.create(self._session, self._known_sets, name, given, plan))

    def splits(self, name: str, worker: str | None = None, wait: bool = True) -> Iterator[Split]:
        """This worker's splits. One that is not done when its worker dies or raises goes out again.

        The loop ends when all splits that this worker does not hold are done or, without `wait`,
        when none is free. It ends with an OSError if any split has failed in all its `attempts`.
        `worker` defaults to one for each process.
        """
        return iterate_splits(SplitConsumer(self._session, self._known_sets, name, worker), wait)

    def splits_status(self, name: str) -> SplitsStatus:
        name = arguments.checked_label("the name of splits", name)
        return self._session.ask(name, calls.splits_status, name)

    def remove_splits(self, name: str) -> None:
        """Does nothing if the set is gone already, so every worker may do it."""
        name = arguments.checked_label("the name of splits", name)
        run(sets.remove(self._session, self._known_sets, name))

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

    def _bag_files(self, path: str) -> Iterator[io.BufferedIOBase]:
        files = listings.BagFiles(self._session, path)
        while (file := run(files.next_file())) is not None:
            yield io.BytesIO(file) if isinstance(file, bytes) else Reader(self._session, file)

    def _walk(self, path: str, depth: int | None = None) -> Iterator[tuple[str, Stat]]:
        walk = listings.Walk(self._session, path, depth)
        while page := run(walk.next_page()):
            yield from page
