"""The interfaces that each data transport implements."""

import errno
import secrets
from typing import NamedTuple, Protocol

from crail.wire.blocks import Copy
from crail.wire.stamps import BlockData
from crail.wire.tokens import Token
from crail.wire.transfers import TICKET_FAMILY


class Access(NamedTuple):
    """What it takes to connect to a cluster's DataNodes. `timeout` bounds each wait."""

    token: Token
    cluster: str
    timeout: float
    is_awaited: bool = False
    """Whether an event loop waits for the transfers, so that no thread may."""


class Unavailable(OSError):
    """This transport does not lead to this DataNode, and trying again will not change that."""

    def __init__(self, cause: str) -> None:
        super().__init__(errno.ENOTSUP, cause)

    def __reduce__(self) -> tuple[type["Unavailable"], tuple[str | None]]:
        return Unavailable, (self.strerror,)


class LeaseRefused(Exception):
    """The DataNode takes no more writes under this lease."""


def new_ticket(family: int = 0) -> int:
    """A ticket that begins a family, or else another in the family of the one that is given."""
    if family:
        return family + 1 + secrets.randbelow(TICKET_FAMILY - 1)
    return (secrets.randbits(40) + 1) * TICKET_FAMILY


class Lane(Protocol):
    """One caller's transfers to one DataNode, which finish in the order in which they began.

    A failure raises OSError, after which the lane is good only for `release`.
    """

    ticket: int
    """Names the connection of a lane that writes, so that the NameNode can have it cut."""

    was_idle: bool
    """Whether its connection lay idle before, in which case the DataNode may have closed it."""

    def begin_read(
        self, copy: Copy, offset: int, size: int, into: memoryview | None, checksum: int | None
    ) -> None:
        """`into` is the buffer that `finish_read` will get, or None if that is not known yet."""

    def finish_read(self, into: memoryview) -> bool:
        """False if the bytes fail their check: the checksum, or else their pages' stamps."""

    def begin_write(self, copy: Copy, data: BlockData) -> None:
        """Writes a whole copy, with its stamps."""

    def finish_write(self) -> None: ...

    def flush(self) -> None:
        """Sends all that has begun. Until this or a finish, a lane may hold it back in a batch."""

    def release(self) -> None:
        """Gives the lane up, once. Unfinished transfers then touch none of the caller's buffers."""


class Endpoint(Protocol):
    """One incarnation of one DataNode, over one transport. Safe across threads."""

    transport: str

    def read(self, copy: Copy, offset: int, into: memoryview, checksum: int | None = None) -> bool:
        """One read on its own. False if the bytes fail their check."""

    def lane(self, lease: int = 0) -> Lane:
        """A lane for reads or, with a lease, for writes to that lease's blocks too."""

    def is_gone(self) -> bool:
        """Whether it has no connection left: the DataNode hung up, or it was not used for long."""

    def close(self) -> None:
        """Lanes in use may fail. In a forked child, this leaves the parent's connections alone."""
