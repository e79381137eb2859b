"""Reliable connections. rdma_cm finds the route and agrees on the connection.

We make the queue pair ourselves, because the one that pyverbs' rdma_cm wrapper makes can give its
requests neither an id nor an offset.
"""

import enum
import errno
from collections.abc import Sequence
from typing import Any, NamedTuple

from crail.net.rdma import library
from crail.net.rdma.library import Segment, SendRequest, Work, pyverbs
from crail.net.rdma.verbs import (
    REMOTE_READ,
    REMOTE_WRITE,
    Completions,
    Device,
    Resource,
    closed_error,
    failure,
    pinning_to,
    trying_to,
)
from crail.wire.addresses import Address

WRITE, SEND, READ = 0, 2, 4
SIGNALED, INLINE = 2, 8

_RELIABLE, _PORT_SPACE, _PASSIVE = 2, 0x106, 1
_INIT, _READY_TO_RECEIVE, _READY_TO_SEND = 1, 2, 3
_READS_IN_FLIGHT = 16
# Seven tries of 4.096 us * 2**17 each: a dead peer is given up after about four seconds.
# Do not raise the retries to 7: Soft-RoCE would then never give up.
_ACK_TIMEOUT, _RETRIES = 17, 6
_BACKLOG = 1024


class EventType(enum.IntEnum):
    """The values of rdma_cm_event_type that we act on. Any other ends the connection."""

    ADDR_RESOLVED = 0
    ROUTE_RESOLVED = 2
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    REJECTED = 8
    ESTABLISHED = 9
    DEVICE_REMOVAL = 11


class Event(NamedTuple):
    kind: int
    name: str
    subject: int
    data: bytes
    connection_id: "ConnectionId | None"

    @property
    def reason(self) -> str:
        """What the listener said as it rejected the connection, if that is readable text."""
        text = self.data.rstrip(b"\0").decode(errors="replace")
        return text if self.kind == EventType.REJECTED and text.isprintable() else ""


class EventChannel(Resource):
    """The channel on which rdma_cm reports. `descriptor` is readable while an event waits."""

    def __init__(self) -> None:
        try:
            with trying_to("open /dev/infiniband/rdma_cm"):
                self.channel = pyverbs().CMEventChannel()
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.ENOENT, errno.EACCES, errno.EPERM):
                raise
            remedy = "load rdma_ucm, and give this process access to /dev/infiniband"
            raise library.unsupported(f"{error.strerror}; {remedy}") from None
        self.descriptor = library.event_channel_descriptor(self.channel)
        self._opened()

    def next(self) -> Event | None:
        """A request to connect comes with a `connection_id`, which must be closed in the end."""
        if self.closed:
            raise closed_error()
        try:
            event = pyverbs().CMEvent(self.channel)
        except pyverbs().PyverbsError:
            return None
        try:
            kind, connection_id = event.event_type, None
            if kind == EventType.CONNECT_REQUEST:
                # Closing this id would clear its listen_id's protection domain, so pass a dummy.
                connection_id = ConnectionId(
                    pyverbs().CMID(creator=event, listen_id=pyverbs().CMID())
                )
            name = event.event_str().removeprefix("RDMA_CM_EVENT_")
            return Event(
                kind, name, library.event_subject(event), event.private_data, connection_id
            )
        finally:
            event.ack_cm_event()

    def _free(self) -> None:
        self.channel.close()


class ConnectionId(Resource):
    """An rdma_cm id: a listener, or one end of a connection. Closing it tells the peer."""

    def __init__(self, cmid: Any) -> None:
        self.cmid = cmid
        self.subject = library.c_struct(cmid)
        self._opened()

    @classmethod
    def on(cls, events: EventChannel) -> "ConnectionId":
        with trying_to("make an rdma_cm id"):
            return cls(pyverbs().CMID(creator=events.channel, port_space=_PORT_SPACE))

    @property
    def device_name(self) -> str:
        return str(self.cmid.dev_name)

    def listen(self, address: Address) -> None:
        with trying_to(f"listen for RDMA on {address}"):
            self.cmid.bind_addr(
                pyverbs().AddrInfo(
                    src=address.host,
                    src_service=str(address.port),
                    port_space=_PORT_SPACE,
                    flags=_PASSIVE,
                )
            )
            self.cmid.listen(_BACKLOG)

    def resolve_address(self, address: Address, source: str | None, seconds: float) -> None:
        with trying_to(f"find an RDMA device that leads to {address.host}"):
            route = pyverbs().AddrInfo(
                src=source, dst=address.host, dst_service=str(address.port), port_space=_PORT_SPACE
            )
            self.cmid.resolve_addr(route, max(1, int(seconds * 1000)))

    def resolve_route(self, seconds: float) -> None:
        with trying_to("resolve an RDMA route"):
            self.cmid.resolve_route(max(1, int(seconds * 1000)))

    def reject(self, reason: bytes) -> None:
        with trying_to("refuse an RDMA connection"):
            self.cmid.reject(reason)

    def _free(self) -> None:
        self.cmid.close()


class Capacity(NamedTuple):
    sends: int
    receives: int
    segments: int = 1
    inline: int = 0


class QueuePair(Resource):
    """One thread posts at a time. Once `close` returns, the device moves no more bytes for it.

    The peer can reach whatever is registered for remote access in `device`'s protection domain.
    Some drivers ignore a queue pair's own access flags, so nothing here depends on them: they are
    always on, and every card then behaves as the one under test does.
    """

    def __init__(self, device: Device, completions: Completions, capacity: Capacity) -> None:
        classes = pyverbs()
        self._errors = classes.PyverbsError
        self._device = device
        with pinning_to(f"make a queue pair on {device.name}"):
            shape = classes.QPCap(
                max_send_wr=capacity.sends,
                max_recv_wr=capacity.receives,
                max_send_sge=capacity.segments,
                max_inline_data=capacity.inline,
            )
            queue = completions.queue
            self._pair = classes.QP(
                device.domain,
                classes.QPInitAttr(_RELIABLE, scq=queue, rcq=queue, cap=shape, sq_sig_all=0),
            )
        self._receives: dict[int, Any] = {}
        self._requests: list[SendRequest] = []
        self._segments = capacity.segments
        self._opened()

    def prepare(self, connection_id: ConnectionId) -> None:
        """After this, receives may be posted."""
        self._move(connection_id, _INIT)

    def connect(self, connection_id: ConnectionId, data: bytes) -> None:
        with trying_to("connect over RDMA"):
            connection_id.cmid.connect(self._parameters(data))

    def establish(self, connection_id: ConnectionId) -> None:
        """The caller's last step, once the listener has accepted."""
        self._move(connection_id, _INIT, _READY_TO_RECEIVE, _READY_TO_SEND)
        with trying_to("establish an RDMA connection"):
            connection_id.cmid.establish()

    def accept(self, connection_id: ConnectionId, data: bytes) -> None:
        self._move(connection_id, _READY_TO_RECEIVE, _READY_TO_SEND)
        with trying_to("accept an RDMA connection"):
            connection_id.cmid.accept(self._parameters(data))

    def receive(self, work_id: int, segment: Segment) -> None:
        """Posts a receive buffer. An id always stands for the same one."""
        if self.closed:
            raise closed_error()
        work = self._receives.get(work_id)
        if work is None:
            with pyverbs().SGE(*segment) as entry:
                work = self._receives[work_id] = pyverbs().RecvWR(work_id, 1, [entry])
        try:
            self._pair.post_recv(work)
        except self._errors as error:
            raise failure("post a receive", error) from None

    def post(
        self,
        work_id: int,
        operation: int,
        flags: int,
        segments: Sequence[Segment],
        remote_key: int = 0,
        remote_address: int = 0,
    ) -> None:
        self.post_all([(work_id, operation, flags, segments, remote_key, remote_address)])

    def post_all(self, batch: Sequence[Work]) -> None:
        """Posts a chain of requests in one call, which notifies the device just once."""
        if self.closed:
            raise closed_error()
        requests, following = self._requests, 0
        while len(requests) < len(batch):
            requests.append(SendRequest(self._segments))
        for index in reversed(range(len(batch))):
            requests[index].fill(batch[index], following)
            following = requests[index].address
        try:
            self._pair.post_send(requests[0].wrapper)
        except self._errors as error:
            raise failure("post a request", error) from None

    def probe(self, work_id: int) -> None:
        """Reads nothing from the peer. Its device answers, or the request fails."""
        self.post(work_id, READ, SIGNALED, ())

    def _move(self, connection_id: ConnectionId, *states: int) -> None:
        limits = self._device.limits
        with trying_to("set up a queue pair"):
            for state in states:
                attributes, mask = connection_id.cmid.init_qp_attr(state)
                attributes.qp_access_flags = REMOTE_READ | REMOTE_WRITE
                attributes.timeout = _ACK_TIMEOUT
                attributes.max_rd_atomic = min(attributes.max_rd_atomic, limits.max_qp_init_rd_atom)
                attributes.max_dest_rd_atomic = min(
                    attributes.max_dest_rd_atomic, limits.max_qp_rd_atom
                )
                self._pair.modify(attributes, mask)

    def _parameters(self, data: bytes) -> Any:
        limits = self._device.limits
        parameters = pyverbs().ConnParam(
            resources=min(_READS_IN_FLIGHT, limits.max_qp_rd_atom),
            depth=min(_READS_IN_FLIGHT, limits.max_qp_init_rd_atom),
            retry=_RETRIES,
            # Flow control ensures that the peer has a receive buffer, so a lack of one is a bug.
            rnr_retry=0,
            qp_num=self._pair.qp_num,
            data_len=len(data),
        )
        parameters.set_private_data(data)
        return parameters

    def _free(self) -> None:
        self._pair.close()
        for work in *self._receives.values(), *self._requests:
            work.close()


def event_error(event: Event) -> OSError:
    """Why a connection was not made, or has ended."""
    if event.kind == EventType.REJECTED:
        cause = f"RDMA connection refused: {event.reason}".removesuffix(": ")
        return ConnectionRefusedError(errno.ECONNREFUSED, cause)
    if event.name == "DISCONNECTED":
        return ConnectionResetError(errno.ECONNRESET, "the peer closed the RDMA connection")
    return OSError(errno.EHOSTUNREACH, f"no RDMA path to the peer (rdma_cm reports {event.name})")
