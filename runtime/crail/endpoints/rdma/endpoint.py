"""Connects to DataNodes over RDMA, and keeps what a group's connections share."""

import errno
import functools
import threading
import weakref

from crail.endpoints.base import Access, LeaseRefused, Unavailable, new_ticket
from crail.endpoints.pool import PooledEndpoint, PutBack
from crail.endpoints.rdma.active import CompletionThread
from crail.endpoints.rdma.checksums import Checksummer
from crail.endpoints.rdma.lane import RdmaLane
from crail.endpoints.rdma.memory import RegisteredMemory
from crail.net.rdma.messages import Queues
from crail.net.rdma.settings import GroupSettings
from crail.net.rdma.verbs import Device
from crail.rpc.channel import shake_hands
from crail.rpc.rdma_channel import QueueSizes, RdmaChannel
from crail.wire import grants
from crail.wire.addresses import parse_address
from crail.wire.errors import ProtocolError
from crail.wire.handshake import WRONG_TOKEN, expect
from crail.wire.records import Peer
from crail.wire.signals import ignoring
from crail.wire.tokens import tokens_of

_QUEUES = Queues(receives=2, sends=2, buffer=grants.BUFFER_BYTES)
# Idle connections beyond one for each DataNode. Each holds locked memory and two descriptors.
_SPARE_LANES = 48


class RdmaGroup:
    def __init__(self, access: Access) -> None:
        settings = GroupSettings.from_environment()
        self._access, self._settings = access, settings
        self._sizes = QueueSizes(_QUEUES, settings.max_wr, settings.max_sge, settings.cq_size)
        is_active = settings.mode == "active" and not access.is_awaited
        self._completion_thread = CompletionThread() if is_active else None
        self._checksummer = Checksummer()
        self._endpoints: weakref.WeakSet[PooledEndpoint[RdmaLane]] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._memories: dict[Device, RegisteredMemory] = {}
        self.close = weakref.finalize(self, _close_all, self._memories)
        self.close.atexit = False

    def connect(self, peer: Peer) -> PooledEndpoint[RdmaLane]:
        if not peer.contact.rdma:
            raise Unavailable("it was started without --rdma (spec.rdma on Kubernetes)")
        endpoint = PooledEndpoint[RdmaLane]("rdma", functools.partial(self._dial, peer))
        endpoint.lane().release()
        with self._lock:
            self._endpoints.add(endpoint)
        return endpoint

    def shrink(self) -> None:
        for endpoint in self._all_endpoints():
            endpoint.trim(1)

    def _all_endpoints(self) -> list[PooledEndpoint[RdmaLane]]:
        with self._lock:
            return list(self._endpoints)

    def _open_channel(self, peer: Peer, lease: int, ticket: int) -> RdmaChannel:
        def open_with(token: str) -> RdmaChannel:
            seconds = min(self._settings.connect_timeout, self._access.timeout)
            answer = functools.partial(answer_refusal, token, lease, ticket)
            return RdmaChannel(parse_address(peer.contact.rdma), seconds, self._sizes, answer)

        # A request to connect has room for one proof, so the tokens are tried in turn.
        *others, last = tokens_of(self._access.token)
        for token in others:
            with ignoring(PermissionError):
                return open_with(token)
        return open_with(last)

    def _dial(self, peer: Peer, put_back: PutBack[RdmaLane], lease: int) -> RdmaLane:
        access, settings = self._access, self._settings
        if sum(max(0, each.idle - 1) for each in self._all_endpoints()) > _SPARE_LANES:
            self.shrink()
        ticket = new_ticket() if lease else 0
        channel = self._open_channel(peer, lease, ticket)
        try:
            channel.set_timeout(access.timeout)
            expect(shake_hands(channel, access.token), "DataNode", access.cluster, peer.id)
            device = channel.device
            if device not in self._memories:
                self._memories.setdefault(device, RegisteredMemory(device))
                device.caches.add(self)
            memory = self._memories[device]
            return RdmaLane(
                channel,
                memory,
                self._checksummer,
                settings,
                self._completion_thread,
                put_back,
                lease,
                ticket,
            )
        except BaseException:
            channel.close()
            raise


def answer_refusal(token: str, lease: int, ticket: int, reason: str) -> bytes:
    """The credentials for a DataNode's challenge. Its other refusals raise, or give nothing."""
    if reason == WRONG_TOKEN:
        raise PermissionError(errno.EACCES, reason)
    if reason == grants.LEASE_LAPSED:
        raise LeaseRefused
    if not reason.startswith(grants.CHALLENGE):
        return b""
    try:
        challenge = bytes.fromhex(reason.removeprefix(grants.CHALLENGE))
    except ValueError:
        raise ProtocolError("malformed challenge") from None
    return grants.Claim(challenge, lease, ticket).credentials(token)


def _close_all(memories: dict[Device, RegisteredMemory]) -> None:
    for memory in list(memories.values()):
        memory.close()
