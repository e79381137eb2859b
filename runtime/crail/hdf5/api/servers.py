"""Reaching a cluster's ObjectServers, and telling them which sessions are still alive.

Any replica can serve any container, because all state is in the store. So a call does not wait for
a replica that is down: it goes on to the next. For the same reason a session's lease is kept by
the NameNode, where every replica can ask about it.
"""

import contextlib
import os
import time
import weakref
from collections import deque
from typing import ParamSpec, TypeVar

import xxhash

from crail.client.blocking.client import Client
from crail.client.internal import ClientSession, session_of, timed_out
from crail.hdf5.container.calls import ROLE
from crail.hdf5.container.leases import SessionLeases
from crail.net.backoff import Backoff
from crail.rpc.client import RpcClient
from crail.rpc.resolver import Dial, FixedAddress
from crail.rpc.retry import Unreachable
from crail.wire import cluster as cluster_calls
from crail.wire.addresses import Address, parse_address
from crail.wire.calls import Call
from crail.wire.errors import describe

P = ParamSpec("P")
R = TypeVar("R")

_LIST_SECONDS = 5.0
_AVOID_SECONDS = 15.0
_CONNECT_SECONDS = 3.0
_REMEMBERED_SESSIONS = 256


class _Gone(Exception):
    """A replica cannot be reached. It is no OSError, so that RpcClient does not wait for it."""


class _FailFast(FixedAddress):
    """Ends a call as soon as its replica cannot be reached, so that another can be tried."""

    def connect(self, dial: Dial[R], seconds: float) -> R:
        try:
            return super().connect(dial, seconds)
        except OSError as error:
            raise _Gone(f"the {ROLE} at {self}: {describe(error)}") from None


class _Replica:
    def __init__(self, address: Address, session: ClientSession) -> None:
        self.address = address
        self.avoided_until = 0.0
        settings = session.settings
        # Each attempt may take a quarter of this. A replica that still accepts connections is only
        # busy, so it gets this long even from a client with a short time-out.
        timeout = max(settings.timeout, 8.0)
        self._rpc = RpcClient(
            _FailFast(address),
            settings.token,
            ROLE,
            timeout,
            session.namenode.cluster,
            session.transport_policy,
            connect_seconds=_CONNECT_SECONDS,
        )

    def call(self, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._rpc.call(call, *args, **kwargs)

    def close(self) -> None:
        self._rpc.close()


class Servers:
    """The ObjectServers of a cluster, as one client in one process knows them."""

    def __init__(self, client_session: ClientSession) -> None:
        self._client_session = weakref.proxy(client_session)
        self._replicas: dict[str, _Replica] = {}
        self._listed_at = -_LIST_SECONDS
        self._leases = SessionLeases()
        # The sessions that were released last. A server may not have been told of their end.
        self.released: deque[str] = deque(maxlen=_REMEMBERED_SESSIONS)

    def call(self, path: str, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """All clients of a container prefer the same replica, so replicas seldom race."""
        backoff = None
        cause = f"no {ROLE} is running; start one with `crail objectserver`, or apply one"
        while True:
            if backoff or time.monotonic() - self._listed_at > _LIST_SECONDS:
                self._refresh_replicas(path)
            for replica in self._ranked(path):
                try:
                    return replica.call(call, *args, **kwargs)
                except (_Gone, Unreachable) as error:
                    replica.avoided_until = time.monotonic() + _AVOID_SECONDS
                    cause = describe(error)
            backoff = backoff or Backoff(self._client_session.timeout)
            if not backoff.pause():
                raise timed_out(path, self._client_session.timeout, cause)

    def tell(self, path: str, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        """For a call that may be lost: it tries each known replica once."""
        for replica in self._ranked(path):
            with contextlib.suppress(_Gone, OSError, ValueError):
                return replica.call(call, *args, **kwargs)
        return None

    def hold(self, session: str) -> None:
        """Takes a lease for a session, and renews it until `release`."""
        self._leases.hold(self._client_session, session)

    def release(self, session: str) -> None:
        self._leases.held.discard(session)
        self.released.append(session)

    def __del__(self) -> None:
        for replica in self._replicas.values():
            replica.close()

    def _refresh_replicas(self, path: str) -> None:
        client_session = self._client_session
        addresses = client_session.ask(path, cluster_calls.object_servers)
        self._listed_at = time.monotonic()
        known = self._replicas
        # A NameNode that has just restarted lists none, although they are there.
        listed = {
            at: known.get(at) or _Replica(parse_address(at), client_session) for at in addresses
        }
        self._replicas = listed or known

    def _ranked(self, path: str) -> list[_Replica]:
        now = time.monotonic()

        def rank(replica: _Replica) -> tuple[bool, int]:
            draw = xxhash.xxh3_64_intdigest(f"{replica.address}{path}".encode())
            return replica.avoided_until > now, draw

        return sorted(self._replicas.values(), key=rank)


_servers: "weakref.WeakKeyDictionary[ClientSession, Servers]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_servers.clear)


def servers_of(client: Client) -> Servers:
    session = session_of(client)
    return _servers.get(session) or _servers.setdefault(session, Servers(session))
