"""Finds the files that are damaged or short of copies."""

import errno
from collections.abc import Iterator
from typing import Literal, NamedTuple

from crail.client.blocking.client import Client
from crail.client.blocking.source import Source
from crail.client.core.trouble import describe_failure
from crail.endpoints.base import Unavailable
from crail.endpoints.fetch import Located, Miss, fetch
from crail.net.backoff import Backoff
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.paths import normalize
from crail.wire.records import Stat


class Health(NamedTuple):
    """`missing` counts a file's blocks with no good copy, `short` those with too few."""

    path: str
    missing: int
    short: int

    @property
    def state(self) -> Literal["damaged", "short of copies", "healthy"]:
        return "damaged" if self.missing else "short of copies" if self.short else "healthy"


def check(client: Client, path: str = "/", verify: bool = False) -> Iterator[Health]:
    """The health of each file. `verify` reads every copy, and has the bad ones replaced."""
    path = normalize(path)
    top = client.stat(path)
    for file, stat in client.walk(path) if top.is_dir else [(path, top)]:
        if stat.is_dir:
            continue
        try:
            yield _check_file(client._source(file), stat, verify)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EISDIR, errno.ESTALE):
                raise


def _check_file(source: Source, stat: Stat, verify: bool) -> Health:
    missing = short = 0
    for located in source.blocks():
        if verify:
            good = _verified_copies(source, located, stat.replication)
        else:
            good = sum(peer.online for _, peer in located.routes)
        missing += good == 0
        short += 0 < good < stat.replication
    return Health(source.path, missing, short)


def _verified_copies(source: Source, located: Located, wanted: int) -> int:
    """A copy on a DataNode that is up and out of this client's reach is neither good nor bad."""
    link = source.link
    backoff = Backoff(link.settings.timeout)
    while True:
        good, misses = _read_copies(source, located)
        if good >= wanted:
            return good
        # Meanwhile its DataNode may have gone, or repair or a drain may have moved the block.
        tried, located = set(located.block.copies), source.look_up(located.block.start)
        online = {copy for copy, peer in located.routes if peer.online}
        unread = next((miss for miss in misses if miss.error and miss.copy in online), None)
        if unread is None and online <= tried:
            return good
        if unread and isinstance(unread.error, Unavailable):
            raise path_error(errno.ENOTSUP, source.path, unread.error.strerror)
        if unread and not backoff.pause():
            raise link.gave_up(source.path, describe_failure(unread.peer, unread.error))


def _read_copies(source: Source, located: Located) -> tuple[int, list[Miss]]:
    block, link = located.block, source.link
    data, misses = memoryview(bytearray(block.size)), list[Miss]()
    copies = (Located(block, [route]) for route in located.routes if route[1].online)
    good = sum(fetch(link.group, copy, 0, data, misses.append) for copy in copies)
    for miss in misses:
        if miss.error is None:
            link.ask(source.path, calls.suspect, source.inode, block.start, miss.copy.generation)
    return good, misses
