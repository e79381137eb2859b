"""Makes and keeps the endpoints of one client: one for each member and incarnation."""

import copy
import errno
import math
import threading
import time
from typing import TYPE_CHECKING

from crail.endpoints import shm, tcp
from crail.endpoints.base import Access, Endpoint, Unavailable
from crail.net import forks, sweeper
from crail.net.backoff import Backoff
from crail.rpc.policy import TransportPolicy
from crail.wire.errors import describe
from crail.wire.records import Peer
from crail.wire.signals import ignoring, raise_if_from_handler

if TYPE_CHECKING:
    from crail.endpoints.rdma.endpoint import RdmaGroup

TRANSPORTS = ("tcp", "shm", "rdma")

_AVOID_SECONDS = 30.0
_CONNECT_ALONE_SECONDS = 1.0
# From a member that answers over TCP, these errors mean that another transport will never work.
_LASTING = (errno.ENOTSUP, errno.ENODEV)


class EndpointGroup:
    """Its transport is one of TRANSPORTS, which is used or raises, or "auto" for the best."""

    def __init__(self, policy: TransportPolicy, access: Access) -> None:
        self.rdma: RdmaGroup | None = None
        self._making_rdma = threading.RLock()
        self._policy = policy
        self.moved = dict.fromkeys(TRANSPORTS, 0)
        # The endpoints that have their member's arena mapped, by its id.
        self.mapped: dict[str, shm.MappedEndpoint] = {}
        self._access = access
        # Each member's endpoint, with the incarnation that it leads to.
        self._endpoints: dict[str, tuple[int, Endpoint]] = {}
        # The thread that is connecting to a member, and since when.
        self._connecting: dict[str, tuple[int, float]] = {}
        self._failed_at: dict[str, float] = {}
        # Members that "auto" serves by TCP for now, and when to try their RDMA again.
        self._retry_rdma_at: dict[str, float] = {}
        self._connect_errors: dict[str, tuple[float, OSError]] = {}
        self._is_closed = False
        sweeper.watch(self)

    def endpoint(self, peer: Peer) -> Endpoint:
        if self._retry_rdma_at and time.monotonic() > self._retry_rdma_at.get(peer.id, math.inf):
            self._drop(peer.id)
        known = self._endpoints.get(peer.id)
        if known is not None and known[0] >= peer.incarnation:
            return known[1]
        return self._await_other_thread(peer) or self._add(peer)

    def known_endpoint(self, peer: Peer) -> Endpoint | None:
        """What `endpoint` would return, unless it would have to connect."""
        if self._retry_rdma_at and time.monotonic() > self._retry_rdma_at.get(peer.id, math.inf):
            return None
        known = self._endpoints.get(peer.id)
        return known[1] if known is not None and known[0] >= peer.incarnation else None

    def failed(self, peer: Peer, endpoint: Endpoint | None) -> None:
        """The next use of this member connects anew, and other copies are preferred for a while."""
        self._failed_at[peer.id] = time.monotonic()
        if endpoint is not None:
            self._drop(peer.id, only=endpoint)

    def failed_lately(self, peer: Peer) -> bool:
        failed_at = self._failed_at.get(peer.id)
        return failed_at is not None and time.monotonic() - failed_at < _AVOID_SECONDS

    def close(self) -> None:
        self._is_closed = True
        for member in list(self._endpoints):
            self._drop(member)
        if self.rdma:
            self.rdma.close()

    def sweep(self) -> bool:
        """A mapping keeps a departed member's memory in use, so it goes even if nobody calls."""
        for member, (_, endpoint) in self._endpoints.copy().items():
            if endpoint.is_gone():
                self._drop(member, only=endpoint)
        # An interrupt or a race may have left the two tables apart.
        self.mapped = {
            member: endpoint
            for member, (_, endpoint) in self._endpoints.copy().items()
            if isinstance(endpoint, shm.MappedEndpoint)
        }
        return not self._is_closed

    def _await_other_thread(self, peer: Peer) -> Endpoint | None:
        """Returns what another thread's attempt brings, or None once it is this one's turn.

        It takes no lock, because the other thread may be stopped in a signal handler that waits
        for this one. So an attempt that takes too long is simply joined by one more.
        """
        asked_at, backoff = time.monotonic(), Backoff(math.inf)
        while True:
            known = self._endpoints.get(peer.id)
            if known is not None and known[0] >= peer.incarnation:
                return known[1]
            # Without this, each waiting thread would sit through a time-out of its own, in turn.
            if (failure := self._connect_errors.get(peer.id)) and failure[0] > asked_at:
                raise copy.copy(failure[1])
            mine = threading.get_ident(), time.monotonic()
            thread, since = self._connecting.setdefault(peer.id, mine)
            if thread == mine[0] or mine[1] - since > _CONNECT_ALONE_SECONDS:
                self._connecting[peer.id] = mine
                return None
            backoff.pause()

    def _add(self, peer: Peer) -> Endpoint:
        try:
            if (known := self._endpoints.get(peer.id)) and known[0] < peer.incarnation:
                self._drop(peer.id)
            endpoint = self._connect(peer)
            _, kept = self._endpoints.setdefault(peer.id, (peer.incarnation, endpoint))
        except OSError as error:
            raise_if_from_handler(error)
            self._connect_errors[peer.id] = time.monotonic(), copy.copy(error)
            raise
        finally:
            self._connecting.pop(peer.id, None)
        if kept is not endpoint:
            endpoint.close()
        elif isinstance(endpoint, shm.MappedEndpoint):
            self.mapped[peer.id] = endpoint
        if self._is_closed:
            self._drop(peer.id)
        return kept

    def _connect(self, peer: Peer) -> Endpoint:
        transport = self._policy.transport
        if transport == "tcp":
            return tcp.connect(peer, self._access)
        if transport == "auto":
            return self._connect_best(peer)
        try:
            return shm.connect(peer, self._access) if transport == "shm" else self._over_rdma(peer)
        except OSError as error:
            if error.errno not in _LASTING:
                raise
            # If TCP fails too, the member is merely down, and that is the error to raise.
            endpoint = self._over_sockets(peer)
            if endpoint.transport == transport:
                return endpoint
            endpoint.close()
            cause = f"{transport} does not reach DataNode {peer.id}: {describe(error)}"
            raise Unavailable(cause) from None

    def _connect_best(self, peer: Peer) -> Endpoint:
        try:
            return shm.connect(peer, self._access)
        except (ConnectionError, TimeoutError):
            raise  # The member is on this host and in trouble. No other transport would do better.
        except OSError:
            if not peer.contact.rdma:
                return self._over_sockets(peer)
        endpoint, retry_rdma_at = self._policy.connect(
            f"DataNode {peer.id}", lambda: self._over_rdma(peer), lambda: self._over_sockets(peer)
        )
        if retry_rdma_at is not None and endpoint.transport == "tcp":
            self._retry_rdma_at[peer.id] = retry_rdma_at
        return endpoint

    def _over_sockets(self, peer: Peer) -> Endpoint:
        """Connects over TCP, after a better transport has failed."""
        endpoint = tcp.connect(peer, self._access)
        if self._policy.transport != "rdma":
            # The member may have been starting a moment ago, with its unix socket not yet there.
            with ignoring(OSError):
                mapped = shm.connect(peer, self._access)
                endpoint.close()
                return mapped
        return endpoint

    def _over_rdma(self, peer: Peer) -> Endpoint:
        with forks.postponed(), self._making_rdma:
            if self.rdma is None:
                from crail.endpoints.rdma.endpoint import RdmaGroup

                self.rdma = RdmaGroup(self._access)
        return self.rdma.connect(peer)

    def _drop(self, member: str, only: Endpoint | None = None) -> None:
        known = self._endpoints.get(member)
        if only is None or (known and known[1] is only):
            self._retry_rdma_at.pop(member, None)
            self.mapped.pop(member, None)
            if known := self._endpoints.pop(member, None):
                known[1].close()
