"""Finds the files that are damaged or short of copies."""

import errno
from collections.abc import Iterator
from typing import Literal, NamedTuple

from crail.client.blocking.client import Client
from crail.client.core.health import count_good_copies
from crail.client.internal import open_version
from crail.endpoints.blocking import run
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
            yield _check_file(client, file, stat, verify)
        except OSError as error:
            # A file that has been removed or replaced since it was listed is passed over.
            if error.errno not in (errno.ENOENT, errno.EISDIR, errno.ESTALE):
                raise


def _check_file(client: Client, path: str, stat: Stat, verify: bool) -> Health:
    counts = run(count_good_copies(open_version(client, path), stat.replication, verify))
    return Health(path, counts.count(0), sum(0 < good < stat.replication for good in counts))
