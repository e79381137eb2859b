"""The ObjectServer's calls. Each can be repeated, at any replica, and takes effect once."""

# mypy: disable-error-code=empty-body
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from crail.hdf5.container.head import PEERS, SessionId, TransactionFailure, Version
from crail.hdf5.iod.records import DataExtent
from crail.wire import limits
from crail.wire.calls import call
from crail.wire.fields import Count

ROLE = "ObjectServer"
# A larger batch goes into a data file, not into the request.
INLINE_BATCH = 1 << 20

# "replace" is "write or create", but is refused while another writer lives.
OpenMode = Literal["read", "write", "write or create", "create", "replace"]
Name = Annotated[str, Field(min_length=1, max_length=limits.LABEL_LENGTH)]


class ReadContext(NamedTuple):
    container: str
    version: Version


class CommitRequest(NamedTuple):
    """A transaction's packed operations, given directly or as a place in a data file.

    `uploads` is how many data files the session has numbered so far. With `replace`, the operations
    apply to an empty container. With no batch, the session only moves to the newest version.
    """

    sequence: Count
    uploads: Count
    batch: Annotated[bytes, Field(max_length=INLINE_BATCH)] | DataExtent | None
    replace: bool = False


class CommitOutcome(NamedTuple):
    """How a transaction ended, and the version that its session reads from now on.

    `nodes` may have the new nodes of that version, by name, which saves the session reading them.
    """

    version: Version
    failure: TransactionFailure | None
    nodes: tuple[tuple[bytes, bytes], ...] = ()


class JoinRequest(NamedTuple):
    """One peer's request to enter a shared transaction."""

    name: Name
    peers: Annotated[int, Field(ge=1, le=PEERS)]
    rank: Count
    timeout: Annotated[float, Field(gt=0, le=limits.TTL_SECONDS)]


@call
def open_container(
    path: str, session: SessionId, mode: OpenMode, version: int | Name | None
) -> ReadContext:
    """Opens a session. Its version is kept until the session moves to another or ends."""


@call
def close_container(path: str, session: SessionId) -> None: ...


@call
def commit(path: str, session: SessionId, request: CommitRequest) -> CommitOutcome | None:
    """Returns None if the transaction is shared and other peers have yet to finish."""


@call
def join(
    path: str, session: SessionId, sequence: Count, request: JoinRequest
) -> bytes | CommitOutcome:
    """Enters a shared transaction. Returns the salt for its object ids, or how it has failed."""


@call
def outcome(path: str, session: SessionId, sequence: Count) -> CommitOutcome | None:
    """Returns how a shared transaction ended, or None while it waits for peers."""


@call
def withdraw(path: str, session: SessionId, sequence: Count, cause: Name) -> CommitOutcome:
    """Aborts a transaction, unless it has ended already."""


@call
def snapshot(path: str, session: SessionId, name: Name) -> None: ...


@call
def remove_snapshot(path: str, session: SessionId, name: Name) -> None: ...


@call
def collect(path: str) -> None:
    """Frees at once whatever no kept version needs."""
