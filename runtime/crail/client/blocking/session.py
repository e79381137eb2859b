"""Everything that a client holds open, in the process that it is in now."""

import errno
import os
import threading
import weakref
from typing import ParamSpec, TypeVar

from crail.client.blocking.leases import Leases
from crail.client.settings import Settings
from crail.endpoints.base import Access
from crail.endpoints.group import EndpointGroup
from crail.net.backoff import Backoff, attempt_timeout
from crail.rpc.client import RpcClient
from crail.rpc.policy import TransportPolicy
from crail.rpc.retry import Unreachable
from crail.wire.calls import Call
from crail.wire.errors import path_error

P = ParamSpec("P")
R = TypeVar("R")

_READERS_AHEAD = 16

_links: "weakref.WeakSet[ClientSession]" = weakref.WeakSet()


class ClientSession:
    """Open files share it with their client, and keep it alive."""

    moved: dict[str, int]
    _group: EndpointGroup | None
    _lock: threading.Lock

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self.transport_policy = TransportPolicy(settings.transport)
        self._start(cluster="")
        _links.add(self)

    @property
    def group(self) -> EndpointGroup:
        group = self._group
        if group is None:
            if self.closed:
                raise ValueError("the client is closed")
            settings = self.settings
            timeout = attempt_timeout(self.namenode.timeout)
            access = Access(settings.token, self.namenode.greeting.cluster, timeout)
            with self._lock:
                group = self._group = self._group or EndpointGroup(self.transport_policy, access)
                self.moved = group.moved
        return group

    def ask(self, path: str, call: Call[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the NameNode about `path`, and again for as long as it says "not yet"."""
        backoff = None
        while True:
            try:
                return self.namenode.call(call, *args, **kwargs)
            except BlockingIOError as error:
                backoff = backoff or Backoff(self.settings.timeout)
                if not backoff.pause():
                    raise self.gave_up(path, error.strerror or "") from None
            except Unreachable as error:
                raise path_error(errno.ETIMEDOUT, path, error.strerror) from None

    def gave_up(self, path: str, cause: str) -> OSError:
        cause = f"no progress for {self.settings.timeout:g} s: {cause}"
        return path_error(errno.ETIMEDOUT, path, cause)

    def close(self) -> None:
        self.closed = True
        self._hang_up()

    def __del__(self) -> None:
        self._hang_up()

    def _start(self, cluster: str) -> None:
        settings = self.settings
        self.pid = os.getpid()
        self.namenode = RpcClient(
            settings.address,
            settings.token,
            "NameNode",
            settings.timeout,
            cluster,
            self.transport_policy,
        )
        self.leases = Leases()
        self.moved = {}
        # Reading ahead keeps connections between calls, so only so many open files may do it.
        self.readers_ahead = threading.Semaphore(_READERS_AHEAD)
        self._group = None
        self._lock = threading.Lock()

    def _hang_up(self) -> None:
        self.namenode.close()
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def _after_fork(self) -> None:
        self._hang_up()
        if not self.closed:
            self._start(self.namenode.cluster)


def _after_fork() -> None:
    for link in list(_links):
        link._after_fork()


os.register_at_fork(after_in_child=_after_fork)
