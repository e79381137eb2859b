"""The head: the one file of a container that changes, and only ever by compare-and-swap.

It holds everything that ObjectServers must agree on. So they keep no state, and any of them can
take over at any moment. Its size depends on who has the container open, not on its history. The
order of these records' fields is part of the stored format.
"""

import errno
import struct
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import pydantic
from pydantic import Field

from crail.hdf5.iod.records import DataExtent
from crail.wire.calls import validator
from crail.wire.containers import MAGIC
from crail.wire.errors import ProtocolError, describe, path_error
from crail.wire.fields import Count
from crail.wire.framing import decode, encode

# Format 2 added virtual datasets. A container of format 1 becomes one when its head next changes.
FORMAT = 2
LOG_ENTRIES = 32
SESSIONS = 16384
PEERS = 4096

_PREAMBLE = struct.Struct(">8sI")

SessionId = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]


class Version(NamedTuple):
    """`root` names its tree. `epoch` is the number of the last version that replaced everything."""

    number: Count
    root: bytes
    epoch: Count
    time: float


class HistoryEntry(NamedTuple):
    """One line of `crail h5 log`."""

    number: Count
    time: float
    changes: Count
    label: str


class TransactionFailure(NamedTuple):
    kind: Literal["conflict", "aborted"]
    cause: str


class SessionRecord(NamedTuple):
    """An open session. It keeps its `version` and its data files from number `uploads` on.

    `sequence` is the number of its latest transaction that has ended, and `failure` is None if that
    one committed. A repeated request finds its outcome here, and so takes effect only once.
    """

    version: Version
    writer: bool
    sequence: Count = 0
    uploads: Count = 0
    failure: TransactionFailure | None = None


class Participant(NamedTuple):
    """A rank in a shared transaction. It has a `batch` once it has finished."""

    rank: Count
    session: str
    sequence: Count
    uploads: Count = 0
    batch: DataExtent | None = None


class TransactionAttempt(NamedTuple):
    """One try at a shared transaction. A failed one is kept, to tell the ranks that come late."""

    name: str
    salt: bytes
    size: Count
    deadline: float
    peers: tuple[Participant, ...] = ()
    failure: TransactionFailure | None = None


class Head(NamedTuple):
    """`id` is that of the session which created the container. `generation` counts the swaps."""

    id: str
    generation: Count
    newest: Version
    snapshots: bytes
    sessions: dict[str, SessionRecord]
    attempts: tuple[TransactionAttempt, ...] = ()
    log: tuple[HistoryEntry, ...] = ()

    def with_sessions(self, changes: Mapping[str, SessionRecord | None]) -> "Head":
        """Returns a head with these sessions added or replaced. None removes one."""
        merged = {**self.sessions, **changes}
        return self._replace(sessions={id: s for id, s in merged.items() if s is not None})

    def with_version(self, version: Version, changes: int, label: str) -> "Head":
        entry = HistoryEntry(version.number, version.time, changes, label)
        return self._replace(newest=version, log=(*self.log, entry)[-LOG_ENTRIES:])

    def open_versions(self) -> list[Version]:
        return [self.newest, *(session.version for session in self.sessions.values())]


_check = validator(Head)
# pydantic takes locks the first time that it meets each kind of value. Have that happen now, since
# a child that was forked meanwhile would find them held for ever.
_NO_VERSION = Version(0, b"", 0, 0.0)
_check(decode(encode(Head("", 0, _NO_VERSION, b"", {"": SessionRecord(_NO_VERSION, False)}))))


def pack(head: Head) -> bytes:
    return _PREAMBLE.pack(MAGIC, FORMAT) + encode(head)


def unpack(data: bytes, path: str) -> Head:
    if len(data) < _PREAMBLE.size or not data.startswith(MAGIC):
        raise not_a_container(path)
    if not 1 <= (found := _PREAMBLE.unpack_from(data)[1]) <= FORMAT:
        cause = f"the container has format {found}, and this crail reads {FORMAT}; upgrade it"
        raise path_error(errno.ENOTSUP, path, cause)
    try:
        head: Head = _check(decode(data[_PREAMBLE.size :]))
    except (ProtocolError, pydantic.ValidationError) as error:
        raise path_error(errno.EIO, path, f"the head is damaged: {describe(error)}") from None
    return head


def not_a_container(path: str) -> OSError:
    cause = "not an HDF5 container; `crail h5 import` makes one from an HDF5 file"
    return path_error(errno.EINVAL, path, cause)
