"""Bounds a server's connections without ever turning a newcomer away.

A crowded server closes an old connection instead. That costs its client only a new handshake,
because every call and transfer can be repeated. Connections are counted in three groups, none of
which can take another's room: those that have yet to prove the token, those that have, and those
that the server watches as a sign that a client lives.
"""

import logging
import operator
import resource
import threading
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from crail.wire import limits

log = logging.getLogger(__name__)

# For the journal, the arena, listeners, and the server's own connections to other servers.
_OTHER_DESCRIPTORS = 256
_IDLE = operator.attrgetter("idle_since")


class Connection(Protocol):
    @property
    def idle_since(self) -> float:
        """The connection with the earliest time is closed first."""

    @property
    def is_watched(self) -> bool: ...

    def abort(self) -> None:
        """Closes it at once, with no message."""


C = TypeVar("C", bound=Connection)


class ConnectionLimits(NamedTuple):
    unproved: int
    proved: int
    watched: int

    @classmethod
    def for_sockets(cls, watched: int = 0) -> Self:
        """The usual limits, or as much of them as this process has descriptors for."""
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        usual = cls(limits.UNPROVED_CONNECTIONS, limits.CONNECTIONS, watched)
        return usual.within(max(descriptors - _OTHER_DESCRIPTORS, descriptors // 2))

    def within(self, total: int) -> Self:
        """Scales the limits down to fit. Watched connections get half of the room at most."""
        watched = min(self.watched, max(total // 2, total - self.unproved - self.proved))
        share = min(1.0, (total - watched) / (self.unproved + self.proved))
        return type(self)(max(1, int(self.unproved * share)), int(self.proved * share), watched)


class ConnectionTable(Generic[C]):
    """Safe across threads."""

    def __init__(self, most: ConnectionLimits) -> None:
        self.most = most
        self._lock = threading.Lock()
        # A dict keeps its keys in order, so the oldest is first.
        self._unproved: dict[C, None] = {}
        self._proved: set[C] = set()
        self._watched: set[C] = set()
        self._evictions = 0

    def all(self) -> list[C]:
        with self._lock:
            return [*self._unproved, *self._proved, *self._watched]

    def add(self, connection: C) -> None:
        with self._lock:
            self._unproved[connection] = None
            if len(self._unproved) <= self.most.unproved:
                return
            del self._unproved[oldest := next(iter(self._unproved))]
        self._evict(oldest)

    def admit(self, connection: C) -> None:
        """The connection has proved the token."""
        with self._lock:
            if connection not in self._unproved:
                return  # It has just been evicted.
            del self._unproved[connection]
            idlest = self._make_room()
            self._proved.add(connection)
        if idlest is not None:
            self._evict(idlest)

    def remove(self, connection: C) -> None:
        with self._lock:
            self._unproved.pop(connection, None)
            self._proved.discard(connection)
            self._watched.discard(connection)

    def evict_idlest(self) -> None:
        """For a server that has run out of something else, such as threads."""
        with self._lock:
            idlest = next(iter(self._unproved), None) or min(self._proved, key=_IDLE, default=None)
        if idlest is not None:
            self.remove(idlest)
            self._evict(idlest)

    def _evict(self, connection: C) -> None:
        connection.abort()
        self._evictions += 1
        if self._evictions.bit_count() == 1:  # Ever more rarely, so that the log stays short.
            log.warning("crowded: closed %d old connections so far for new ones", self._evictions)

    def _make_room(self) -> C | None:
        """Frees a place among the proved, and returns the connection to close for that, if any."""
        if len(self._proved) < self.most.proved:
            return None
        idlest = min(self._proved, key=_IDLE)
        self._proved.remove(idlest)
        if idlest.is_watched and len(self._watched) < self.most.watched:
            self._watched.add(idlest)
            return None
        return idlest
