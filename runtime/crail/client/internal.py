"""What the rest of Crail needs of a client beyond its documented methods.

These are functions and not methods, so that they do not become part of the public API.
"""

import functools
from collections.abc import Iterable, Sequence

from crail.client.blocking.client import Client, blocking
from crail.client.blocking.closing import PublishedOnClose
from crail.client.blocking.reader import Reader
from crail.client.blocking.session import ClientSession
from crail.client.blocking.splits import LoaderSplit, Split
from crail.client.blocking.writer import Writer
from crail.client.core import batches, filling, writing
from crail.client.core.arguments import checked_label, whole_number
from crail.client.core.buffers import Buffer, readable_bytes, writable_bytes
from crail.client.core.driver import Driver
from crail.client.core.failures import timed_out
from crail.client.core.filling import Fetched
from crail.client.core.holds import HeldVersion
from crail.client.core.listings import Walk
from crail.client.core.operations import Operations
from crail.client.core.outages import Outages
from crail.client.core.reading import read_bytes, read_range, read_together
from crail.client.core.requests import Publisher, ask
from crail.client.core.revisions import Revision
from crail.client.core.splits.epochs import ALL, EpochConsumer, Mark, Progress, begin_epoch
from crail.client.core.splits.sets import all_statuses
from crail.client.core.splits.taken import describe_error
from crail.client.core.version import FileVersion, open_file
from crail.client.settings import Settings, resolve
from crail.endpoints.blocking import run
from crail.wire.records import Condition, Stat
from crail.wire.splits import SplitsStatus

__all__ = [
    "ALL",
    "Buffer",
    "ClientSession",
    "Driver",
    "EpochConsumer",
    "Fetched",
    "HeldVersion",
    "LoaderSplit",
    "Mark",
    "Operations",
    "Outages",
    "Progress",
    "PublishedOnClose",
    "Publisher",
    "Reader",
    "Revision",
    "Split",
    "Writer",
    "all_splits",
    "begin_epoch",
    "blocking",
    "checked_label",
    "default_client",
    "describe_error",
    "drop_mapped_pages",
    "fill",
    "forget_blocks",
    "get_range",
    "get_ranges",
    "hold_version",
    "inline_bytes",
    "known_blocks",
    "open_version",
    "operations_of",
    "publisher",
    "put_parts",
    "read_range",
    "read_ranges",
    "read_versions",
    "readable_bytes",
    "revise",
    "run",
    "session_of",
    "timed_out",
    "walk_to_depth",
    "whole_number",
    "writable_bytes",
]


def session_of(client: Client) -> ClientSession:
    """The client's settings and connections, for calls that it has no method for."""
    return client._session


def default_client(url: str | None = None) -> Client:
    """The client of that cluster, or of the one that the environment names now. It is shared."""
    return _client_for(url, resolve(url, None, None, None, 30))


@functools.lru_cache(maxsize=4)
def _client_for(url: str | None, _: Settings) -> Client:
    client = Client(url)
    client._session.namenode.connect()
    return client


def put_parts(client: Client, path: str, parts: Iterable[memoryview], replaces: int) -> int:
    """A `put` of parts, which must not change until it returns. It returns the file's size."""
    return run(writing.put_parts(client._session, path, parts, Condition(replaces=replaces)))


def read_versions(client: Client, ranges: Iterable[tuple[FileVersion, int, memoryview]]) -> None:
    """Fills each view from its offset in its file, where it must lie whole."""
    run(read_together(client._session, ranges))


def all_splits(client: Client) -> dict[str, SplitsStatus]:
    """The status of every set of splits, in name order."""
    return run(all_statuses(client._session))


def open_version(client: Client, path: str) -> FileVersion:
    """The file that is now at a normalized path. A subclass of `Reader` is made from this."""
    return run(open_file(client._session, path))


def hold_version(client: Client, path: str) -> HeldVersion:
    """As `open_version`, but it stays readable until its `release`, whatever becomes of `path`."""
    return run(client._session.holds.open(client._session, path))


def publisher(client: Client, held: list[HeldVersion] | None) -> Publisher:
    """For `Revision.commit`. With a list, the commit holds its new version and adds it there."""
    return ask if held is None else functools.partial(client._session.holds.publish, held)


def revise(client: Client, path: str, old: FileVersion | None) -> Revision:
    """Begins changes to a version, or a new file. It makes no call."""
    session = client._session
    return Revision(session, run(session.block_size()), path, old)


def known_blocks(version: FileVersion) -> int:
    """For how many of its blocks it remembers where they are."""
    return len(version._cache[0])


def inline_bytes(version: FileVersion) -> int:
    """What small appends have left in the blocks that it remembers."""
    return sum([len(each.block.inline or b"") for each in version._cache[1].values()])


def forget_blocks(version: FileVersion) -> None:
    version._cache = [], {}


def drop_mapped_pages(client: Client) -> None:
    """For a reader that has a cache of its own, and so will not read the same pages again."""
    for endpoint in client._session.group.mapped.copy().values():
        endpoint.drop_pages()


def read_ranges(reader: Reader, ranges: Iterable[tuple[int, memoryview]]) -> None:
    """Fills each view of bytes from its offset in the file, with many reads in flight."""
    reader._read_ranges(ranges)


def operations_of(client: Client) -> Operations:
    """Its methods as coroutines for `run`, so that code can serve it and `crail.aio` alike."""
    return client._operations


async def get_range(client: Operations, path: str, wanted: slice) -> bytes:
    file = await open_file(client._driver, path)
    span = range(file.size)[wanted]
    return await read_bytes(file, span.start, len(span))


async def get_ranges(
    client: Operations, path: str, slices: list[slice], outages: Outages
) -> list[bytes] | OSError:
    """Slices of one file of a batch, or why they cannot be read."""
    return await batches.get_ranges(client._driver, path, slices, outages)


async def walk_to_depth(client: Operations, path: str, depth: int | None) -> list[tuple[str, Stat]]:
    """`Client.walk` of a normalized path. A `depth` of 1 gives only the directory's own entries."""
    walk, found = Walk(client._driver, path, depth), []
    while page := await walk.next_page():
        found += page
    return found


def fill(client: Client, path: str, session: int, fetched: Sequence[Fetched]) -> None:
    """Stores what a backing server has fetched for the directory at `path`."""
    run(filling.fill(client._session, path, session, fetched))
