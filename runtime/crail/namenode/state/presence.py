"""Which client processes live, and so when a lease lapses. None of this is journalled.

A client reports all that it holds every few seconds, on a connection of its own. It cannot do so
while it is stopped, or while a compiled call holds its GIL. But its kernel still answers for that
connection, and for up to PAUSE_SECONDS such an answer counts as a renewal of all that it last held.

A restart ends those connections, and a paused client cannot make a new one. So until it reports
again it looks just like a dead one, and what it holds is *in doubt*.
"""

import errno
import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from crail.namenode.state.clock import Clock
from crail.wire import limits

K = TypeVar("K", bound=Hashable)

_LOOK_SECONDS = 0.5
# A kernel is probed each second, so a shorter silence says nothing, however short the lease is.
_SHORTEST_SILENCE = 3.0
# A client that runs replaces a lost connection within this time.
_RECONNECT_SECONDS = 0.5
# Whoever asks if a session lives waits this long at most: for a host that has gone silent, and for
# a client to claim it after a failover, which it may notice only by a time-out.
_LONGEST_DOUBT = 15.0
_FORGET_SECONDS = 120.0
_MOST_CLIENTS = 2 * limits.WATCHED_CONNECTIONS
_SWEPT_AT_ONCE = 200


class Connection(Protocol):
    def silence(self) -> float:
        """The seconds since the peer's kernel was heard, or infinity once it is closed."""


@dataclass(slots=True)
class _Client:
    connection: Connection
    heard_at: float
    looked_at: float = -math.inf
    is_connected: bool = True
    reported_at: float = -math.inf
    # A lease that was last renewed before this has been left out of two reports, so the client has
    # let it go. One report is not enough, because it may have crossed the lease's grant.
    earlier_report_at: float = -math.inf
    # When each of its HDF5 sessions was last renewed.
    sessions: dict[str, float] = field(default_factory=dict)


class Presence:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._clients: dict[int, _Client] = {}
        self._to_sweep: deque[int] = deque()
        self._session_owners: dict[str, int] = {}
        self._session_groups: dict[str, set[str]] = {}
        self._doubts_sessions = True

    def report(
        self, client: int, connection: Connection, sessions: Iterable[str], is_last: bool
    ) -> None:
        """Takes one part of a client's report, after the leases in it have been renewed."""
        now = self._clock.uptime
        if (known := self._clients.get(client)) is None:
            known = self._clients[client] = _Client(connection, now)
            self._to_sweep.append(client)
        known.connection, known.heard_at, known.is_connected = connection, now, True
        for session in sessions:
            known.sessions[session], self._session_owners[session] = now, client
            if ":" in session:
                self._session_groups.setdefault(session.partition(":")[0], set()).add(session)
        if is_last:
            known.earlier_report_at, known.reported_at = known.reported_at, now
            self._forget_sessions(known, before=known.earlier_report_at)

    def has_lapsed(self, client: int | None, renewed_at: float, seconds: float) -> bool:
        """Whether a lease of this length has lapsed. `client` is None if its holder is unknown."""
        now = self._clock.uptime
        if now - renewed_at <= seconds:
            return False
        known = None if client is None else self._clients.get(client)
        if known is None or renewed_at < known.earlier_report_at:
            return True
        self._look(known)
        if known.is_connected:
            seconds = max(seconds, _SHORTEST_SILENCE)
        return now - min(known.heard_at, renewed_at + limits.PAUSE_SECONDS) > seconds

    def is_present(self, client: int | None) -> bool:
        """Whether its connection is open, and its kernel answers."""
        if (known := None if client is None else self._clients.get(client)) is None:
            return False
        self._look(known, at_once=True)
        return known.is_connected and self._clock.uptime - known.heard_at <= _SHORTEST_SILENCE

    def session_has_lapsed(self, session: str, seconds: float) -> bool:
        if (client := self._session_owners.get(session)) is not None:
            return self.has_lapsed(client, self._clients[client].sessions[session], seconds)
        if self._clock.epoch <= 1:
            return True
        return self._clock.uptime > seconds and not self._sessions_are_in_doubt

    def live_sessions(self, sessions: Iterable[str], lease_seconds: float) -> list[str]:
        """Unlike a lease, this does not wait for a process whose connection has closed."""
        seconds = min(lease_seconds, _LONGEST_DOUBT)
        verdicts = {session: self._is_live(session, seconds) for session in sessions}
        if None in verdicts.values() and not any(verdicts.values()):
            raise OSError(errno.EAGAIN, "it is not yet known whether a silent client lives")
        return [session for session, is_live in verdicts.items() if is_live]

    def session_group(self, group: str, lease_seconds: float) -> list[str]:
        if self._has_started_within(_SHORTEST_SILENCE):
            raise OSError(errno.EAGAIN, "clients are still reporting after a restart")
        members = self._session_groups.get(group, ())
        return [name for name in members if self._is_live(name, lease_seconds) is not False]

    def end_doubt_of_sessions(self) -> None:
        """Lets the sessions lapse that nobody has claimed since the restart, to free their room."""
        self._doubts_sessions = False

    def forget_departed(self) -> None:
        for _ in range(min(len(self._to_sweep), _SWEPT_AT_ONCE)):
            known = self._clients[client := self._to_sweep.popleft()]
            if self._may_forget(known):
                self._forget_sessions(known, before=math.inf)
                del self._clients[client]
            else:
                self._to_sweep.append(client)

    @property
    def _sessions_are_in_doubt(self) -> bool:
        return self._doubts_sessions and self._clock.uptime <= limits.PAUSE_SECONDS

    def _has_started_within(self, seconds: float) -> bool:
        return self._clock.epoch > 1 and self._clock.uptime < seconds

    def _is_live(self, session: str, seconds: float) -> bool | None:
        """None if the next moments will tell."""
        if (client := self._session_owners.get(session)) is None:
            return None if self._has_started_within(max(seconds, _SHORTEST_SILENCE)) else False
        known, now = self._clients[client], self._clock.uptime
        self._look(known, at_once=True)
        if not known.is_connected:
            return None if now - known.looked_at < _RECONNECT_SECONDS else False
        if self.has_lapsed(client, known.sessions[session], seconds):
            return False
        return True if now - known.heard_at <= _SHORTEST_SILENCE else None

    def _may_forget(self, known: _Client) -> bool:
        is_crowded = len(self._clients) > _MOST_CLIENTS
        if not is_crowded and self._clock.uptime - known.heard_at < _FORGET_SECONDS:
            return False
        self._look(known)
        # A dead client's sessions would be in doubt again if they were forgotten.
        is_needed = known.sessions and self._sessions_are_in_doubt and not is_crowded
        return not (known.is_connected or is_needed)

    def _look(self, known: _Client, at_once: bool = False) -> None:
        now = self._clock.uptime
        if known.is_connected and (at_once or now - known.looked_at >= _LOOK_SECONDS):
            silence = known.connection.silence()
            known.looked_at, known.is_connected = now, silence < math.inf
            known.heard_at = max(known.heard_at, now - silence)

    def _forget_sessions(self, known: _Client, before: float) -> None:
        for session in [name for name, at in known.sessions.items() if at < before]:
            del known.sessions[session]
            self._session_owners.pop(session, None)
            if members := self._session_groups.get(group := session.partition(":")[0]):
                members.discard(session)
                if not members:
                    del self._session_groups[group]


class LeaseTable(Generic[K]):
    """Many leases of one length. Finding those that have lapsed takes a step for each client."""

    def __init__(self) -> None:
        self._clients: dict[K, int | None] = {}
        # For each client: when its leases were last renewed, the longest ago first.
        self._renewals: dict[int | None, OrderedDict[K, float]] = {}

    @property
    def clients(self) -> Iterable[int | None]:
        return self._renewals.keys()

    def renew(self, key: K, client: int | None, now: float) -> None:
        self.discard(key)
        self._clients[key] = client
        self._renewals.setdefault(client, OrderedDict())[key] = now

    def discard(self, key: K) -> None:
        if key in self._clients:
            renewals = self._renewals[client := self._clients.pop(key)]
            del renewals[key]
            if not renewals:
                del self._renewals[client]

    def lapsed(self, presence: Presence, seconds: float) -> Iterator[tuple[K, int | None]]:
        """Yields leases that have lapsed, with their clients. Take them all before changing any."""
        for client, renewals in self._renewals.items():
            for key, renewed_at in renewals.items():
                if not presence.has_lapsed(client, renewed_at, seconds):
                    break
                yield key, client
