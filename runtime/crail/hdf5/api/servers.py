"""Reaching a cluster's ObjectServers, and telling them which sessions are still alive."""

import contextlib
import errno
import functools
import os
import threading
import time
import weakref
from typing import ParamSpec, TypeVar

import xxhash

from crail.client.blocking.client import Client
from crail.client.blocking.session import ClientSession
from crail.client.internal import session_of
from crail.client.settings import Settings, resolve
from crail.hdf5.container import directory as directories
from crail.hdf5.container.calls import ROLE
from crail.hdf5.container.directory import LEASES, ContainerDirectory
from crail.net.backoff import Backoff
from crail.rpc.client import RpcClient
from crail.rpc.resolver import FixedAddress
from crail.rpc.retry import Unreachable
from crail.wire import namenode
from crail.wire.addresses import Address, parse_address
from crail.wire.calls import Call
from crail.wire.errors import describe

P = ParamSpec("P")
R = TypeVar("R")

_LIST_SECONDS = 5.0
_AVOID_SECONDS = 15.0
_CONNECT_SECONDS = 3.0
_RENEWALS_PER_LEASE = 5


class _Gone(Exception):
    """A replica cannot be reached. It is no OSError, so that RpcClient does not wait for it."""


class _FailFast(FixedAddress):
    """Ends a call as soon as its replica cannot be reached, so that another can be tried."""

    def failed(self, address: Address, error: OSError) -> None:
        raise _Gone(f"the {ROLE} at {address}: {describe(error)}") from None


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
    """One for each client and process."""

    def __init__(self, link: ClientSession) -> None:
        self._link = weakref.proxy(link)
        self._replicas: dict[str, _Replica] = {}
        self._listed_at = -_LIST_SECONDS
        self._lock = threading.Lock()
        self._leases: dict[str, ContainerDirectory] = {}
        self._renewing = False

    def call(self, path: str, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """All clients of a container prefer the same replica, so replicas seldom race."""
        backoff = None
        cause = f"no {ROLE} is running; start one with `crail objectserver`, or apply one"
        while True:
            if backoff or time.monotonic() - self._listed_at > _LIST_SECONDS:
                self._list(path)
            for replica in self._ranked(path):
                try:
                    return replica.call(call, *args, **kwargs)
                except (_Gone, Unreachable) as error:
                    replica.avoided_until = time.monotonic() + _AVOID_SECONDS
                    cause = describe(error)
            backoff = backoff or Backoff(self._link.settings.timeout)
            if not backoff.pause():
                raise self._link.gave_up(path, cause)

    def tell(self, path: str, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        """For a call that may be lost: it tries each known replica once."""
        for replica in self._ranked(path):
            with contextlib.suppress(_Gone, OSError, ValueError):
                return replica.call(call, *args, **kwargs)
        return None

    def hold(self, session: str, directory: ContainerDirectory) -> None:
        """Renews a session's lease from now on. One that ends soon never needs any."""
        self._leases[session] = directory
        with self._lock:
            if not self._renewing:
                self._renewing = True
                threading.Thread(target=self._renew_all, name="crail-h5", daemon=True).start()

    def release(self, session: str) -> None:
        self._leases.pop(session, None)

    def __del__(self) -> None:
        for replica in self._replicas.values():
            replica.close()

    def _list(self, path: str) -> None:
        link = self._link
        addresses = link.ask(path, namenode.object_servers)
        self._listed_at = time.monotonic()
        known = self._replicas
        # A NameNode that has just restarted lists none, although they are there.
        listed = {at: known.get(at) or _Replica(parse_address(at), link) for at in addresses}
        self._replicas = listed or known

    def _ranked(self, path: str) -> list[_Replica]:
        now = time.monotonic()

        def rank(replica: _Replica) -> tuple[bool, int]:
            draw = xxhash.xxh3_64_intdigest(f"{replica.address}{path}".encode())
            return replica.avoided_until > now, draw

        return sorted(self._replicas.values(), key=rank)

    def _renew_all(self) -> None:
        while True:
            time.sleep(directories.LEASE_SECONDS / _RENEWALS_PER_LEASE)
            with self._lock:
                if not self._leases:
                    self._renewing = False
                    return
            for session, directory in list(self._leases.items()):
                # A session that has lapsed finds out at its next call.
                with contextlib.suppress(OSError, ValueError):
                    renew(directory, session)


def renew(directory: ContainerDirectory, session: str) -> None:
    # Writing into a container that has gone would make its directory anew.
    if directory.client.stat_many([directory.head_path])[0] is None:
        raise OSError(errno.ESTALE, "the container was removed or renamed", directory.path)
    directory.client.put(directory.file(LEASES, session), b"", ttl=directories.LEASE_SECONDS)


_servers: "weakref.WeakKeyDictionary[ClientSession, Servers]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_servers.clear)


def servers_of(client: Client) -> Servers:
    link = session_of(client)
    return _servers.get(link) or _servers.setdefault(link, Servers(link))


def default_client() -> Client:
    """The client of the cluster that the environment names now, shared by this process's files."""
    return _client_for(resolve(None, None, None, None, 30))


@functools.lru_cache(maxsize=4)
def _client_for(_: Settings) -> Client:
    client = Client()
    session_of(client).namenode.connect()
    return client
