"""Finds the files that are damaged or short of copies."""

import errno
from collections.abc import Iterator
from typing import Literal, NamedTuple

from crail.client.client import Client
from crail.client.source import Source
from crail.endpoints.fetch import Located, Miss, fetch
from crail.wire import namenode as calls
from crail.wire.paths import normalize
from crail.wire.records import Stat


class Finding(NamedTuple):
    """`missing` counts the blocks with no good copy in reach, `short` those with too few."""

    path: str
    missing: int
    short: int

    @property
    def state(self) -> Literal["damaged", "short of copies", "healthy"]:
        return "damaged" if self.missing else "short of copies" if self.short else "healthy"


def check(client: Client, path: str = "/", verify: bool = False) -> Iterator[Finding]:
    """A finding for each file. `verify` reads every copy, and has the bad ones replaced."""
    path = normalize(path)
    top = client.stat(path)
    for file, stat in client._walk(path) if top.is_dir else [(path, top)]:
        if stat.is_dir:
            continue
        try:
            yield _check_file(client._source(file), stat, verify)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EISDIR, errno.ESTALE):
                raise


def _check_file(source: Source, stat: Stat, verify: bool) -> Finding:
    missing = short = 0
    for located in source.blocks():
        good = _good_copies(source, located, verify)
        if verify and good < stat.replication:
            # Repair or a drain may have moved the block since it was looked up.
            fresh = source.look_up(located.block.start)
            if set(fresh.block.copies) - set(located.block.copies):
                good = _good_copies(source, fresh, verify)
        missing += good == 0
        short += 0 < good < stat.replication
    return Finding(source.path, missing, short)


def _good_copies(source: Source, located: Located, verify: bool) -> int:
    block, link = located.block, source.link
    routes = [route for route in located.routes if route[1].online]
    if not verify:
        return len(routes)

    def on_miss(miss: Miss) -> None:
        if miss.error is None:
            link.ask(source.path, calls.suspect, source.inode, block.start, miss.copy.generation)

    data = memoryview(bytearray(block.size))
    return sum(fetch(link.group, Located(block, [route]), 0, data, on_miss) for route in routes)
