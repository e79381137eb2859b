"""The store's API for asyncio."""

from collections.abc import AsyncIterator
from typing import Any, Literal, Self, overload

from crail.client.aio.bag import Bag
from crail.client.aio.reader import Reader
from crail.client.aio.session import AsyncSession
from crail.client.aio.splits import Split, iterate_splits
from crail.client.aio.text import TextFile, checked_encoding
from crail.client.aio.writer import Writer
from crail.client.core import listings
from crail.client.core.arguments import Attrs
from crail.client.core.operations import Operations
from crail.client.core.version import FileVersion
from crail.client.settings import resolve
from crail.wire.paths import PathLike, normalize
from crail.wire.records import Stat


async def connect(
    url: str | None = None,
    token: str | None = None,
    transport: str | None = None,
    location: str | None = None,
    timeout: float = 30,
) -> "Client":
    """Connects to a cluster. The arguments and their defaults are those of `crail.connect`."""
    client = Client(url, token, transport, location, timeout)
    await client._session.connect()
    return client


class Client(Operations):
    """The methods of `crail.Client`, awaited. Any number of tasks and loops may share one."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        transport: str | None = None,
        location: str | None = None,
        timeout: float = 30,
    ) -> None:
        settings = resolve(url, token, transport, location, timeout)
        self._session = AsyncSession(settings)
        super().__init__(self._session)
        self.url = settings.address.url
        # What came from the environment is read anew where it is unpickled.
        self._arguments = self.url, token, transport, location, timeout

    @overload
    async def open(self, path: PathLike, mode: Literal["rb"] = "rb") -> Reader: ...

    @overload
    async def open(
        self, path: PathLike, mode: Literal["wb", "xb", "ab", "r+b", "w+b", "x+b"], **options: Any
    ) -> Writer: ...

    @overload
    async def open(
        self, path: PathLike, mode: Literal["r", "w", "x", "a", "r+", "w+", "x+"], **options: Any
    ) -> TextFile: ...

    async def open(  # type: ignore[misc]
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
        """A file of bytes or of text, for `async with await`. What is written appears whole."""
        text = encoding, errors, newline
        known_encoding = checked_encoding(*text)
        opened, parsed = await self._open(path, mode, text, (tier, replication, ttl), attrs)
        file = Reader(opened) if isinstance(opened, FileVersion) else Writer(opened, parsed)
        return TextFile(file, known_encoding, errors, newline) if parsed.is_text else file

    async def open_bag(self, directory: PathLike) -> Bag:
        """A directory's files in name order, as one stream, but for names that begin with _ or ."""
        bag = Bag(self._session, normalize(directory))
        await bag.begin()
        return bag

    async def scandir(self, path: PathLike = "/") -> AsyncIterator[tuple[str, Stat]]:
        """A directory's entries in name order, a page at a time."""
        listing = listings.Listing(self._session, normalize(path))
        while page := await listing.next_page():
            for entry in page:
                yield entry

    async def walk(self, path: PathLike = "/") -> AsyncIterator[tuple[str, Stat]]:
        """Everything below a directory, each directory before its entries."""
        walk = listings.Walk(self._session, normalize(path))
        while page := await walk.next_page():
            for entry in page:
                yield entry

    def splits(
        self, name: str, worker: str | None = None, wait: bool = True
    ) -> AsyncIterator[Split]:
        """This worker's splits, for `async for`. Tasks that each loop get different ones."""
        return iterate_splits(self._consumer(name, worker), wait)

    def counters(self) -> dict[str, int]:
        """The block bytes that this client has moved in this process, by transport."""
        return self._session.blocking.counters()

    async def close(self) -> None:
        self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"<crail.aio.Client {self.url}>"
