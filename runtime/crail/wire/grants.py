"""What an RDMA client asks of a DataNode, once it has proved the token. All else is one-sided."""

# mypy: disable-error-code=empty-body
from typing import Annotated, NamedTuple

from pydantic import Field

from crail.wire.calls import call

# These calls and the handshake are short, and so are their connections' buffers.
BUFFER_BYTES = 512

# To a fence, 0 stands for any lease or ticket.
Number = Annotated[int, Field(gt=0, lt=1 << 63)]


class Grant(NamedTuple):
    """Where the arena's first byte lies in the DataNode's memory, and the key to it."""

    address: int
    key: int
    capacity: int


@call
def grant_reads() -> Grant:
    """Opens the arena to this connection's reads."""


@call
def grant_writes(lease: Number, ticket: Number) -> bool:
    """Opens it to writes as well, until the ticket is cut. False if the lease has lapsed."""
