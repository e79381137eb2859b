"""Connects to DataNodes over RDMA, and keeps what a group's connections share."""

import weakref
from collections.abc import Callable

from crail.endpoints.base import Access, Unavailable
from crail.endpoints.pool import PooledEndpoint
from crail.endpoints.rdma.lane import RdmaLane
from crail.endpoints.rdma.memory import Memory
from crail.endpoints.rdma.waker import Waker
from crail.net.rdma.messages import Queues
from crail.net.rdma.settings import GroupSettings
from crail.rpc.channel import shake_hands
from crail.rpc.rdma_channel import RdmaChannel, Shape
from crail.wire import grants
from crail.wire.addresses import parse_address
from crail.wire.handshake import expect
from crail.wire.records import Peer

_QUEUES = Queues(receives=2, sends=2, buffer=grants.BUFFER_BYTES)


class RdmaGroup:
    def __init__(self, access: Access) -> None:
        settings = GroupSettings.from_environment()
        self._access, self._settings = access, settings
        self._shape = Shape(_QUEUES, settings.max_wr, settings.max_sge, settings.cq_size)
        self._waker = Waker() if settings.mode == "active" else None
        self.memories: dict[str, Memory] = {}
        self.close = weakref.finalize(self, _close_all, self.memories)
        self.close.atexit = False

    def connect(self, peer: Peer) -> PooledEndpoint[RdmaLane]:
        if not peer.contact.rdma:
            raise Unavailable("it was started without --rdma (spec.rdma on Kubernetes)")
        return PooledEndpoint("rdma", lambda put_back: self._dial(peer, put_back))

    def _dial(self, peer: Peer, put_back: Callable[[RdmaLane], None]) -> RdmaLane:
        access, settings = self._access, self._settings
        address = parse_address(peer.contact.rdma)
        channel = RdmaChannel(address, min(settings.connect_timeout, access.timeout), self._shape)
        try:
            channel.set_timeout(access.timeout)
            expect(shake_hands(channel, access.token), "DataNode", access.cluster, peer.id)
            name = channel.device.name
            memory = self.memories.get(name) or self.memories.setdefault(
                name, Memory(channel.device)
            )
            return RdmaLane(channel, memory, settings, self._waker, put_back)
        except BaseException:
            channel.close()
            raise


def _close_all(memories: dict[str, Memory]) -> None:
    for memory in list(memories.values()):
        memory.close()
