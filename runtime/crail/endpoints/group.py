"""Makes and keeps the endpoints of one client: one for each member and incarnation."""

import contextlib
import copy
import errno
import math
import threading
import time
from typing import TYPE_CHECKING

from crail.endpoints import shm, tcp
from crail.endpoints.base import Access, Endpoint, Unavailable
from crail.rpc.policy import TransportPolicy
from crail.wire.errors import describe
from crail.wire.records import Peer

if TYPE_CHECKING:
    from crail.endpoints.rdma.endpoint import RdmaGroup

TRANSPORTS = ("tcp", "shm", "rdma")

_SHUN_SECONDS = 30.0
# If the member answers over TCP, these say that the transport does not lead there.
_LASTING = (errno.ENOTSUP, errno.ENODEV)


class EndpointGroup:
    """Its transport is one of TRANSPORTS, which is used or raises, or "auto" for the best."""

    def __init__(self, choice: TransportPolicy, access: Access) -> None:
        self.rdma: RdmaGroup | None = None
        self._choice = choice
        self.moved = dict.fromkeys(TRANSPORTS, 0)
        # The endpoints that have their member's arena mapped, by its id.
        self.mapped: dict[str, shm.MappedEndpoint] = {}
        self._access = access
        self._endpoints: dict[str, tuple[int, Endpoint]] = {}
        self._connecting: dict[str, threading.Lock] = {}
        self._failed_at: dict[str, float] = {}
        # Members that "auto" serves by TCP for now, and when to try their RDMA again.
        self._rdma_from: dict[str, float] = {}
        self._refusals: dict[str, tuple[float, OSError]] = {}

    def endpoint(self, peer: Peer) -> Endpoint:
        if self._rdma_from and time.monotonic() > self._rdma_from.get(peer.id, math.inf):
            self._drop(peer.id)
        known = self._endpoints.get(peer.id)
        if known is not None and known[0] >= peer.incarnation:
            return known[1]
        asked_at = time.monotonic()
        with self._connecting.setdefault(peer.id, threading.Lock()):
            known = self._endpoints.get(peer.id)
            if known is not None and known[0] >= peer.incarnation:
                return known[1]
            # Threads that waited for a try that failed share it, rather than queue for their own.
            if (refusal := self._refusals.get(peer.id)) and refusal[0] > asked_at:
                raise copy.copy(refusal[1])
            self._drop(peer.id)
            self._drop_the_gone()
            try:
                endpoint = self._connect(peer)
            except OSError as error:
                self._refusals[peer.id] = time.monotonic(), copy.copy(error)
                raise
            self._endpoints[peer.id] = peer.incarnation, endpoint
            if isinstance(endpoint, shm.MappedEndpoint):
                self.mapped[peer.id] = endpoint
            return endpoint

    def failed(self, peer: Peer, endpoint: Endpoint | None) -> None:
        """The next use of this member connects anew, and other copies are preferred for a while."""
        self._failed_at[peer.id] = time.monotonic()
        known = self._endpoints.get(peer.id)
        if known is not None and known[1] is endpoint:
            self._drop(peer.id)

    def failed_lately(self, peer: Peer) -> bool:
        failed_at = self._failed_at.get(peer.id)
        return failed_at is not None and time.monotonic() - failed_at < _SHUN_SECONDS

    def close(self) -> None:
        for member in list(self._endpoints):
            self._drop(member)
        if self.rdma:
            self.rdma.close()

    def _connect(self, peer: Peer) -> Endpoint:
        transport = self._choice.transport
        if transport == "tcp":
            return tcp.connect(peer, self._access)
        tries_rdma = bool(peer.contact.rdma) and self._choice.tries_rdma
        try:
            return self._connect_best(peer, tries_rdma)
        except OSError as error:
            may_fall_back = transport == "auto" and tries_rdma
            if not (may_fall_back or error.errno in _LASTING):
                raise
            # If TCP fails too, the member is merely down, and that is the error to raise.
            endpoint = tcp.connect(peer, self._access)
            if transport != "rdma":
                # It may have been starting a moment ago, with its unix socket not yet there.
                with contextlib.suppress(OSError):
                    mapped = shm.connect(peer, self._access)
                    endpoint.close()
                    return mapped
            if transport != "auto":
                endpoint.close()
                cause = f"{transport} does not reach DataNode {peer.id}: {describe(error)}"
                raise Unavailable(cause) from None
            if tries_rdma:
                name = f"DataNode {peer.id}"
                self._rdma_from[peer.id] = self._choice.pass_over_rdma(name, error)
            elif peer.contact.rdma:
                self._rdma_from[peer.id] = self._choice.rdma_from
            return endpoint

    def _connect_best(self, peer: Peer, tries_rdma: bool) -> Endpoint:
        transport = self._choice.transport
        if transport != "rdma":
            try:
                return shm.connect(peer, self._access)
            except Unavailable:
                if not tries_rdma:
                    raise
        with self._connecting.setdefault("", threading.Lock()):
            if self.rdma is None:
                from crail.endpoints.rdma.endpoint import RdmaGroup

                self.rdma = RdmaGroup(self._access)
        return self.rdma.connect(peer)

    def _drop(self, member: str) -> None:
        self._rdma_from.pop(member, None)
        self.mapped.pop(member, None)
        if known := self._endpoints.pop(member, None):
            known[1].close()

    def _drop_the_gone(self) -> None:
        """A mapping keeps a departed member's memory in use, so it must not linger."""
        for member, (_, endpoint) in list(self._endpoints.items()):
            if endpoint.is_gone():
                self._drop(member)
