"""Finds the NameNode that leads, and notices when another has taken its place.

Every greeting says whether its member leads, in which epoch, and where the other members are. So
one address is enough to begin with, and a client need not wait for a Service to be moved.

A leader that froze or lost power closes no connection, and looks just like one that is busy. A
short time-out would pile repeated calls on a busy one. So a call that hears nothing keeps waiting,
greets the other members meanwhile, and is given up only when one of them leads in a later epoch.

Threads and signal handlers share a finder with no lock. Each field is replaced whole, and a lost
update only changes the order in which addresses are tried.
"""

import contextlib
import errno
import functools
import time
from collections.abc import Iterator

from crail.net import sockets
from crail.rpc.channel import Channel, SocketChannel, shake_hands
from crail.rpc.resolver import Dial, T
from crail.rpc.retry import is_final
from crail.wire.addresses import Address, ClusterAddress, parse_address
from crail.wire.handshake import Greeting, expect
from crail.wire.signals import ignoring, raise_if_from_handler
from crail.wire.tokens import Token

ROLE = "NameNode"

# How long a member may take to greet before the next is tried. It grows during a long outage, in
# case the members are only slow. A lone NameNode gets no longer: a Service keeps sending an attempt
# to the pod that it first chose, although that may be gone.
_GREETING_SECONDS = 1.0
_SHARE_OF_OUTAGE = 0.25
_PAUSE_BETWEEN_SEARCHES = 0.25
# For up to this long, a member's word that it does not lead holds for all of a client's threads.
# Each greeting is a TLS handshake, and too many would slow the very member that is taking over.
_REFUSAL_SECONDS = 0.125


class NotLeading(ConnectionRefusedError):
    """A member answered, but takes no calls now."""


class LeaderFinder:
    """The `Resolver` of a cluster's NameNodes."""

    def __init__(self, cluster: ClusterAddress, token: Token) -> None:
        self._named = cluster
        self._token = token
        # The addresses that were named and those of the last greeting, the most promising first.
        self._candidates = cluster.addresses
        self._members: tuple[Address, ...] = ()
        self._leader: Greeting | None = None
        self._lost_at: float | None = None
        self._next_search = 0.0
        # For each member that has refused lately: until when that holds, and what it said.
        self._refusals: dict[Address, tuple[float, str]] = {}

    @property
    def epoch(self) -> int:
        """That of the leader which greeted last. It is 0 for a NameNode that runs alone."""
        return self._leader.epoch if self._leader else 0

    def connect(self, dial: Dial[T], seconds: float) -> T:
        began, errors = time.monotonic(), list[OSError]()
        for address, limit in self._in_turn(seconds):
            until, cause = self._refusals.get(address, (0, ""))
            if began < until:
                errors.append(NotLeading(errno.ECONNREFUSED, cause))
                continue
            try:
                return dial(address, limit)
            except OSError as error:
                raise_if_from_handler(error)
                self._try_last(address)
                self._lost_at = self._lost_at or began
                if is_final(error) and address not in self._named.addresses:
                    # A member's old address may have gone to a server of another cluster.
                    errors.append(OSError(errno.EHOSTUNREACH, f"{address} is no longer a member"))
                else:
                    errors.append(error.with_traceback(None))
        try:
            raise max(errors, key=_how_telling)
        finally:
            errors.clear()  # The traceback leads back here, and a cycle would keep the client open.

    def greeted(self, address: Address, channel: Channel, greeting: Greeting) -> None:
        if not greeting.not_leading and 0 < greeting.epoch < self.epoch:
            # A DataNode that took a former leader's orders would destroy data.
            cause = f"{address} is in epoch {greeting.epoch}, and another has led in {self.epoch}"
            remedy = "if the cluster was restored from a backup, restart this program"
            raise NotLeading(errno.ECONNREFUSED, f"{cause}; {remedy}")
        self._learn_members(greeting)
        if greeting.not_leading:
            cause = f"{address} does not lead: {greeting.not_leading}"
            self._note_refusal(address, cause)
            raise NotLeading(errno.ECONNREFUSED, cause)
        self._leader, self._lost_at, self._refusals = greeting, None, {}
        self._try_first(address)
        if greeting.members:
            channel.on_silence(functools.partial(self._leave_if_replaced, address, greeting))

    def __str__(self) -> str:
        return str(self._named)

    def _in_turn(self, seconds: float) -> Iterator[tuple[Address, float]]:
        """Each candidate once, with the time that it may take. Greetings change the order."""
        began, tried = time.monotonic(), set[Address]()
        outage = began - (self._lost_at or began)
        limit, left = max(_GREETING_SECONDS, outage * _SHARE_OF_OUTAGE), seconds
        while left > 0 and (untried := [each for each in self._candidates if each not in tried]):
            tried.add(untried[0])
            yield untried[0], min(limit, left)
            left = seconds - (time.monotonic() - began)

    def _leave_if_replaced(self, address: Address, silent: Greeting, seconds: float) -> None:
        if self.epoch <= silent.epoch and time.monotonic() >= self._next_search:
            # Other threads go on waiting, and see what this one has found.
            self._next_search = time.monotonic() + len(self._candidates) * _GREETING_SECONDS
            self._search(address, silent, seconds)
            self._next_search = time.monotonic() + _PAUSE_BETWEEN_SEARCHES
        if self.epoch > silent.epoch:
            raise ConnectionAbortedError(errno.ECONNABORTED, "another NameNode has taken the lead")

    def _search(self, silent_at: Address, silent: Greeting, seconds: float) -> None:
        self._try_last(silent_at)
        for address, limit in self._in_turn(seconds):
            # An address that is no member's may be a Service's, and lead somewhere else by now.
            if address == silent_at and address in self._members:
                continue
            with ignoring(OSError):
                with contextlib.closing(SocketChannel(sockets.connect(address, limit))) as channel:
                    greeting = shake_hands(channel, self._token)
                expect(greeting, ROLE, silent.cluster)
                if greeting.epoch > silent.epoch and not greeting.not_leading:
                    self._learn_members(greeting)
                    self._leader = greeting
                    self._try_first(address)
                    return
            self._try_last(address)

    def _note_refusal(self, address: Address, cause: str) -> None:
        """It holds only briefly at first, since a handover takes no more than a moment."""
        now = time.monotonic()
        seconds = min(_REFUSAL_SECONDS, now - (self._lost_at or now))
        lasting = {each: said for each, said in self._refusals.items() if said[0] > now}
        self._refusals = lasting | {address: (now + seconds, cause)}

    def _learn_members(self, greeting: Greeting) -> None:
        if greeting.not_leading and not greeting.members:
            return
        self._members = members = tuple(map(parse_address, greeting.members))
        known = (*self._named.addresses, *members)
        # A member that does not lead names its leader first.
        hint = members[:1] if greeting.not_leading else ()
        kept = (address for address in self._candidates if address in known)
        self._candidates = tuple(dict.fromkeys((*hint, *kept, *known)))

    def _try_first(self, address: Address) -> None:
        self._candidates = tuple(sorted(self._candidates, key=lambda each: each != address))

    def _try_last(self, address: Address) -> None:
        self._candidates = tuple(sorted(self._candidates, key=lambda each: each == address))


def _how_telling(error: OSError) -> tuple[bool, ...]:
    """Ranks the errors of one search. A member of the cluster knows best why it has no leader."""
    return isinstance(error, NotLeading), is_final(error), isinstance(error, TimeoutError)
