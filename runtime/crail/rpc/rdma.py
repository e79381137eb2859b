"""Sessions over RDMA send and receive, served by the event loop.

A completion queue costs a descriptor and a wake-up, so connections share them in groups. The
settings call such a group a cluster, as Apache Crail does.
"""

import asyncio
import contextlib
import errno
import itertools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from crail.net.rdma import library
from crail.net.rdma.connection import ConnectionId, EventChannel, EventType, QueuePair
from crail.net.rdma.discovery import Host
from crail.net.rdma.messages import NUMBER_SHIFT, Hello, Messenger, Queues, read_hello
from crail.net.rdma.settings import RPC_BUFFER, RpcSettings
from crail.net.rdma.verbs import Completions, Device
from crail.rpc.admission import ConnectionLimits, ConnectionTable
from crail.rpc.dispatcher import Caller
from crail.rpc.session import Session
from crail.wire import limits
from crail.wire.addresses import Address
from crail.wire.errors import ProtocolError, describe

log = logging.getLogger(__name__)

_LINGER_SECONDS = 1.0
_PROBE_SECONDS = 30.0
_EVENTS_AT_ONCE = 16
_LONGEST_REASON = 140
# The most that all connections' buffers may lock. A peer gets them before it proves the token.
_BUFFER_BYTES = 256 << 20
_FEWEST_CONNECTIONS = 16


class RdmaLink:
    """A `ServerLink`. It takes no request while a reply waits, so its memory is bounded."""

    def __init__(
        self,
        group: "_QueueGroup",
        request: "ConnectRequest",
        number: int,
        on_end: Callable[[int], object],
    ) -> None:
        connection_id, self.caller = request.connection_id, request.caller
        self.number = number
        self.subject = connection_id.subject
        self._group, self._connection_id, self._on_end = group, connection_id, on_end
        self._session: Session | None = None
        self._lingering: asyncio.TimerHandle | None = None
        self._resuming = self._has_spoken = False
        device, queues = group.device, group.queues
        self.pair = QueuePair(device, group.completions, queues.capacity)
        try:
            self._messenger = Messenger(device, self.pair, queues, number)
        except BaseException:
            self.pair.close()
            raise
        group.links[number] = self

    def accept(self, hello: Hello, open_session: Callable[["RdmaLink"], Session]) -> None:
        self._messenger.meet(hello)
        self.pair.prepare(self._connection_id)
        self._messenger.listen()
        self.pair.accept(self._connection_id, self._group.queues.hello)
        self._session = open_session(self)
        self._messenger.limit = self._session.limit

    def complete(self, completion: Any) -> None:
        self._has_spoken = True
        try:
            self._messenger.complete(completion)
        except ProtocolError as error:
            if self._session and not self._lingering:
                self._session.refuse(error)
        except OSError:
            self.abort()
        else:
            self.resume()

    def send(self, message: bytes) -> None:
        self._messenger.outbox.append(message)
        if not self._resuming:
            self._attempt(self._messenger.flush)

    def start_tls(self) -> None:
        raise NotImplementedError("RDMA is not encrypted")

    def resume(self) -> None:
        self._resuming = True
        self._attempt(self._deliver)
        self._resuming = False

    def probe(self) -> None:
        # Before the peer has sent anything, its queue pair may not be ready to answer a probe.
        if self._has_spoken:
            self._attempt(self._messenger.probe)

    def close(self) -> None:
        """Ends the connection after a moment, in which the peer can read the last message."""
        if not (self._lingering or self.pair.closed):
            self._lingering = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.abort)

    def abort(self) -> None:
        """Once this returns, no byte moves on this connection."""
        if self.pair.closed:
            return
        self.pair.close()
        self._messenger.close()
        self._connection_id.close()
        if self._lingering:
            self._lingering.cancel()
        del self._group.links[self.number]
        self._on_end(self.subject)
        if session := self._session:
            self._session = None
            session.ended()

    def _deliver(self) -> None:
        messenger = self._messenger
        if messenger.outbox:
            messenger.flush()
        while messenger.inbox and not messenger.outbox:
            session = self._session
            if session is None or session.busy:
                break
            session.receive(messenger.inbox.popleft())
            if self.pair.closed:
                return
            messenger.limit = session.limit
            messenger.flush()
        messenger.flush()

    def _attempt(self, step: Callable[[], None]) -> None:
        if not self.pair.closed:
            try:
                step()
            except OSError:
                self.abort()


class _QueueGroup:
    """Connections that share a completion queue."""

    def __init__(self, device: Device, queues: Queues, settings: RpcSettings) -> None:
        self.device, self.queues = device, queues
        self.links: dict[int, RdmaLink] = {}
        self.completions = Completions(device, settings.cluster_size * queues.completions)
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._next_poll: asyncio.Handle | None = None
        if not settings.polling:
            self._loop.add_reader(self.completions.descriptor, self._woken)
        self._poll_once()

    def drain(self) -> None:
        """Takes the completions that closed connections left, to make room for a new one's."""
        for _ in range(0, self.completions.queue.cqe, self._settings.poll_size):
            if self._poll() < self._settings.poll_size:
                return

    def close(self) -> None:
        if self.completions.closed:
            return
        if self._next_poll:
            self._next_poll.cancel()
        self._loop.remove_reader(self.completions.descriptor)
        for link in list(self.links.values()):
            link.abort()
        self.completions.close()

    def _woken(self) -> None:
        self.completions.take_event()
        if self._next_poll is None:
            self._poll_once()

    def _poll_once(self) -> None:
        """One poll, after which the loop's other work has its turn."""
        self._next_poll = None
        polling = self._settings.polling
        try:
            if not (polling or self.completions.armed):
                self.completions.arm()
            is_full = self._poll() == self._settings.poll_size
        except OSError as error:
            log.error("dropped %d RDMA connections: %s", len(self.links), describe(error))
            self.close()
            return
        if polling or is_full:
            self._next_poll = self._loop.call_soon(self._poll_once)

    def _poll(self) -> int:
        completions = self.completions.poll(self._settings.poll_size)
        for completion in completions:
            if link := self.links.get(completion.wr_id >> NUMBER_SHIFT):
                link.complete(completion)
        return len(completions)


class ConnectRequest(NamedTuple):
    """It waits until the listener is told to `accept` or `refuse` it."""

    connection_id: ConnectionId
    caller: Caller
    hello: Hello


class RdmaListener:
    """Listens at `address`: on TCP's port number if that is free, so that a restart keeps it."""

    def __init__(
        self, host: str, port: int, settings: RpcSettings, buffer: int = RPC_BUFFER
    ) -> None:
        self._settings = settings
        self._queues = Queues(settings.recv_queue, settings.send_queue, buffer, settings.max_inline)
        usual = ConnectionLimits(limits.UNPROVED_CONNECTIONS, limits.CONNECTIONS, watched=0)
        # A newcomer has its buffers before an old connection is closed for it.
        room = _BUFFER_BYTES // self._queues.locked - 1
        self.connections = ConnectionTable[Session](usual.within(room))
        self._groups: list[_QueueGroup] = []
        self._links: dict[int, RdmaLink] = {}
        self._unanswered: set[ConnectionId] = set()
        self._numbers = itertools.count(1)
        self._loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as parts:
            self._events = EventChannel()
            parts.callback(self._events.close)
            self._connection_id = self._bind(Address(host, port))
            parts.callback(self._connection_id.close)
            self.address, _ = library.addresses(self._connection_id.cmid, self._events.channel)
            # Not the shared device: this process's outgoing connections must not reach its memory.
            self.device = Device(self._connection_id.device_name)
            parts.callback(self.device.close)
            self._check_settings()
            self._parts = parts.pop_all()

    @staticmethod
    async def find_host(wanted: str) -> str:
        """The address that `--rdma` stands for."""
        gid = await asyncio.to_thread(Host().listening_gid, wanted)
        log.info("RDMA uses %s", gid)
        return str(gid.address)

    def serve(self, on_request: Callable[[ConnectRequest], object]) -> None:
        self._on_request = on_request
        self._loop.add_reader(self._events.descriptor, self._take_events)
        self._parts.callback(self._loop.remove_reader, self._events.descriptor)
        self._probes = self._loop.call_later(_PROBE_SECONDS, self._probe)
        self._parts.callback(lambda: self._probes.cancel())

    def accept(
        self, request: ConnectRequest, device: Device, open_session: Callable[[RdmaLink], Session]
    ) -> bool:
        """The connection can reach what is registered with `device`. False if it was not made."""
        connection_id, link = request.connection_id, None
        if connection_id.closed:
            return False
        try:
            group = self._group_with_room(device)
            link = RdmaLink(group, request, next(self._numbers), self._links.pop)
            self._links[link.subject] = link
            link.accept(request.hello, open_session)
        except OSError as error:
            self._turn_away(connection_id, error)
            if link:
                link.abort()
            return False
        self._unanswered.remove(connection_id)
        return True

    def refuse(self, connection_id: ConnectionId, reason: str) -> None:
        if not connection_id.closed:
            with contextlib.suppress(OSError):
                connection_id.reject(reason.encode()[:_LONGEST_REASON])
            connection_id.close()
        self._unanswered.discard(connection_id)

    def hang_up(self) -> None:
        while self._unanswered:
            self._unanswered.pop().close()
        while self._groups:
            self._groups.pop().close()

    def close(self) -> None:
        self.hang_up()
        self._parts.close()

    def _bind(self, address: Address) -> ConnectionId:
        connection_id = ConnectionId.on(self._events)
        try:
            connection_id.listen(address)
        except OSError as error:
            connection_id.close()
            if address.port and error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                return self._bind(address._replace(port=0))
            raise
        return connection_id

    def _check_settings(self) -> None:
        device, capacity, settings = self.device, self._queues.capacity, self._settings
        device.require("CRAIL_RPC_RECV_QUEUE", capacity.receives, "max_qp_wr")
        device.require("CRAIL_RPC_SEND_QUEUE", capacity.sends, "max_qp_wr")
        completions = settings.cluster_size * self._queues.completions
        device.require("CRAIL_RPC_CLUSTER_SIZE, with these queues,", completions, "max_cqe")
        if _FEWEST_CONNECTIONS * self._queues.locked > _BUFFER_BYTES:
            raise ValueError(
                f"CRAIL_RPC_RECV_QUEUE and CRAIL_RPC_SEND_QUEUE take {self._queues.locked} bytes "
                f"for each connection, of {_BUFFER_BYTES} for all; lower them"
            )
        # A server that cannot make one connection must not look ready.
        with contextlib.closing(Completions(device, 1)) as trial:
            with contextlib.closing(QueuePair(device, trial, capacity._replace(inline=0))) as pair:
                Messenger(device, pair, self._queues).close()
            # A device does not report its limit on inline data, so try the setting out.
            try:
                QueuePair(device, trial, capacity).close()
            except OSError:
                cause = f"CRAIL_RPC_MAX_INLINE={capacity.inline} is more than {device.name} takes"
                raise ValueError(f"{cause}; lower it") from None

    def _take_events(self) -> None:
        for _ in range(_EVENTS_AT_ONCE):
            event = self._events.next()
            if event is None:
                return
            if event.connection_id:
                self._take_request(event.connection_id, event.data)
            elif event.kind != EventType.ESTABLISHED and (link := self._links.get(event.subject)):
                link.abort()
            elif event.kind == EventType.DEVICE_REMOVAL:
                # An event loop swallows other exceptions. A restart opens the device anew.
                raise SystemExit(f"Error: the RDMA device {self.device.name} was removed or reset")

    def _take_request(self, connection_id: ConnectionId, data: bytes) -> None:
        try:
            hello = read_hello(data)
            if len(self._unanswered) >= limits.CONNECTIONS:
                raise OSError(errno.EBUSY, f"over {limits.CONNECTIONS} connections are being made")
        except OSError as error:
            self._turn_away(connection_id, error)
        else:
            self._unanswered.add(connection_id)
            _, peer = library.addresses(connection_id.cmid, self._events.channel)
            self._on_request(ConnectRequest(connection_id, Caller("rdma", str(peer)), hello))

    def _turn_away(self, connection_id: ConnectionId, error: OSError) -> None:
        log.warning("refused an RDMA connection: %s", describe(error))
        self.refuse(connection_id, describe(error))

    def _group_with_room(self, device: Device) -> _QueueGroup:
        self._groups = [each for each in self._groups if not each.completions.closed]
        for group in self._groups:
            if group.device is device and len(group.links) < self._settings.cluster_size:
                group.drain()
                return group
        self._groups.append(_QueueGroup(device, self._queues, self._settings))
        return self._groups[-1]

    def _probe(self) -> None:
        """Finds clients whose hosts have died, since RDMA has no keep-alive of its own."""
        self._probes = self._loop.call_later(_PROBE_SECONDS, self._probe)
        for link in list(self._links.values()):
            link.probe()
        for group in self._groups:
            if not group.links:
                group.close()
