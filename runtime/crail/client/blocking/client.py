"""The store's Python API."""

import functools
import io
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, overload

from crail.client.blocking.bag import Bag
from crail.client.blocking.reader import Reader
from crail.client.blocking.session import ClientSession
from crail.client.blocking.splits import Split, iterate_splits
from crail.client.blocking.text import TextFile
from crail.client.blocking.writer import Writer
from crail.client.core import arguments, batches, listings, writing
from crail.client.core.arguments import Attrs, normalize_all, write_policy
from crail.client.core.buffers import Buffer, readable_bytes
from crail.client.core.operations import Operations
from crail.client.core.reading import read_whole
from crail.client.core.version import FileVersion
from crail.client.settings import resolve
from crail.endpoints.blocking import run
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.paths import PathLike, normalize
from crail.wire.records import Stat

P = ParamSpec("P")
R = TypeVar("R")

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


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], R]:
    """Makes a method that runs this coroutine function on its instance's `_operations`."""

    @functools.wraps(method)
    def wait_for_it(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return run(method(self._operations, *args, **kwargs))

    return wait_for_it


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
        self._operations = Operations(self._session)
        self.url = self._session.settings.address.url
        # What came from the environment is read anew where it is unpickled.
        self._arguments = self.url, token, transport, location, timeout

    get_into = blocking(Operations.get_into)
    get_many_into = blocking(Operations.get_many_into)
    put_many = blocking(Operations.put_many)
    stat_many = blocking(Operations.stat_many)
    mkdir = blocking(Operations.mkdir)
    configure = blocking(Operations.configure)
    set_attrs = blocking(Operations.set_attrs)
    listdir = blocking(Operations.listdir)
    usage = blocking(Operations.usage)
    load = blocking(Operations.load)
    persist = blocking(Operations.persist)
    free = blocking(Operations.free)
    rename = blocking(Operations.rename)
    remove = blocking(Operations.remove)
    locations = blocking(Operations.locations)
    create_splits = blocking(Operations.create_splits)
    splits_status = blocking(Operations.splits_status)
    remove_splits = blocking(Operations.remove_splits)

    # The next ones are written out, because entering a coroutine would slow the smallest calls.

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
        policy = write_policy(tier, replication, ttl)
        path, value = normalize(path), data if type(data) is bytes else readable_bytes(data)
        is_plain = replaces is None and attrs is None
        condition = None if is_plain else arguments.put_condition(path, replaces, attrs)
        # This repeats the start of the core's `put`, which makes a small one about 10% faster.
        if len(value) <= limits.SMALL_VALUE:
            id = self._session.ask(path, calls.put, path, bytes(value), policy, condition)
            if id:
                return id
        return run(writing.put_blocks(self._session, path, memoryview(value), policy, condition))

    def stat(self, path: PathLike) -> Stat:
        path = normalize(path)
        return self._session.ask(path, calls.stat, path)

    def exists(self, path: PathLike) -> bool:
        path = normalize(path)
        return self._session.ask(path, calls.stat_many, (path,))[0] is not None

    def attrs(self, path: PathLike) -> dict[str, bytes]:
        path = normalize(path)
        return self._session.ask(path, calls.attrs, path)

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
        text, policy = (encoding, errors, newline), (tier, replication, ttl)
        opened, parsed = run(self._operations._open(path, mode, text, policy, attrs))
        file: Reader | Writer
        if isinstance(opened, FileVersion):
            file = Reader(self._session, opened)
        else:
            file = Writer(self._session, opened, parsed)
        return TextFile(file, encoding, errors, newline) if parsed.is_text else file

    def open_bag(self, directory: PathLike) -> io.BufferedReader:
        """A directory's files in name order, as one stream, but for names that begin with _ or ."""
        path = normalize(directory)
        return io.BufferedReader(Bag(path, self._bag_files(path)), _BAG_BUFFER)

    def scandir(self, path: PathLike = "/") -> Iterator[tuple[str, Stat]]:
        """A directory's entries in name order, a page at a time."""
        listing = listings.Listing(self._session, normalize(path))
        while page := run(listing.next_page()):
            yield from page

    def walk(self, path: PathLike = "/") -> Iterator[tuple[str, Stat]]:
        """Everything below a directory, each directory before its entries."""
        walk = listings.Walk(self._session, normalize(path))
        while page := run(walk.next_page()):
            yield from page

    def splits(self, name: str, worker: str | None = None, wait: bool = True) -> Iterator[Split]:
        """This worker's splits. One that is not done when its worker dies or raises goes out again.

        The loop ends when all splits that this worker does not hold are done or, without `wait`,
        when none is free. It ends with an OSError if any split has failed in all its `attempts`.
        `worker` defaults to one for each process.
        """
        return iterate_splits(self._operations._consumer(name, worker), wait)

    def counters(self) -> dict[str, int]:
        """The block bytes that this client has moved in this process, by transport."""
        return self._session.counters()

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
