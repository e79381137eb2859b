"""A client's RDMA connection: messages, and the completions of its one-sided requests.

Each connection has a completion queue of its own, and one thread uses it at a time. So the caller
polls for its own completions, and no other thread need wake to pass them on.
"""

import contextlib
import errno
import select
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from crail.net import sockets
from crail.net.rdma.connection import (
    ConnectionId,
    Event,
    EventChannel,
    EventType,
    QueuePair,
    event_error,
)
from crail.net.rdma.discovery import Host
from crail.net.rdma.messages import Messenger, Queues, read_hello
from crail.net.rdma.settings import RPC_BUFFER
from crail.net.rdma.verbs import Completions, Device, closed_error, completion_error
from crail.net.stream import OnSilence
from crail.wire.addresses import Address
from crail.wire.errors import describe
from crail.wire.framing import Bytes

# Marks the id of a one-sided request. The rest of the id counts them.
ONE_SIDED = 1 << 62

# A card answers sooner than a sleeping thread wakes, so poll first. Polling holds the GIL, so
# keep it short.
_SPIN_SECONDS = 50e-6
_POLL_SIZE = 64
_UNREAD_REPLIES = 64
_USUAL_SEGMENTS = 4
# One to get a challenge, one to answer it, and one more in case the listener forgot the challenge.
_REQUESTS_TO_CONNECT = 3

# Given the listener's reason for a refusal, it returns credentials to try again with, or nothing.
Authenticate = Callable[[str], bytes]


class QueueSizes(NamedTuple):
    """A connection's queues: for messages and, beyond those, for one-sided requests."""

    queues: Queues
    requests: int = 0
    segments: int | None = 1
    completions: int = 0


FOR_CALLS = QueueSizes(Queues(receives=6, sends=4, buffer=RPC_BUFFER))


class RdmaChannel:
    """A `Channel`. `completed` is the count of the last one-sided request known to have ended."""

    events: EventChannel

    def __init__(
        self,
        address: Address,
        timeout: float,
        sizes: QueueSizes = FOR_CALLS,
        authenticate: Authenticate = lambda reason: b"",
    ) -> None:
        self._parts = contextlib.ExitStack()
        self._ending: OSError | None = None
        self._on_silence: OnSilence | None = None
        self.completed = 0
        self.timeout = timeout
        # In active mode, what waits for completions in place of `_poll`.
        self.wait: Callable[[], list[Any]] | None = None
        try:
            self._connect(address, sizes, authenticate)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno != errno.ENOTSUP:
                cause = f"{describe(error)} (at its RDMA address {address}; see `crail doctor`)"
                raise OSError(error.errno, cause) from None
            raise

    def send(self, message: bytes) -> None:
        messenger = self._open_messenger()
        messenger.outbox.append(message)
        messenger.flush()
        while messenger.outbox:
            self.advance()
            messenger.flush()

    def receive(self) -> Bytes:
        messenger = self._open_messenger()
        while not messenger.inbox:
            messenger.flush()
            self.advance()
        return messenger.inbox.popleft()

    def advance(self) -> None:
        """Waits for at least one completion, and takes in all that there are."""
        self._take_in(self.wait() if self.wait else self._poll())

    def advance_now(self) -> bool:
        """As `advance`, in passive mode. If it returns False, wait for one of `descriptors`."""
        queue = self.completions
        if not (completions := queue.poll(_POLL_SIZE)):
            ending = self.ending()
            queue.take_event()
            if not queue.armed:
                queue.arm()
            if not (completions := queue.poll(_POLL_SIZE)) and ending:
                raise ending
        self._take_in(completions)
        return bool(completions)

    @property
    def descriptors(self) -> tuple[int, int]:
        return self.completions.descriptor, self.events.descriptor

    def _take_in(self, completions: list[Any]) -> None:
        for completion in completions:
            if not completion.wr_id & ONE_SIDED:
                self._messenger.complete(completion)
            elif completion.status:
                raise completion_error(completion.status)
            else:
                self.completed = completion.wr_id ^ ONE_SIDED

    def ending(self) -> OSError | None:
        """Why the connection has ended, if rdma_cm says that it has. It does not wait."""
        if self._ending is None and (event := self.events.next()):
            self._ending = event_error(event)
        return self._ending

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def on_silence(self, callback: OnSilence) -> None:
        self._on_silence = callback

    def close(self) -> None:
        self._parts.close()

    __del__ = close

    def _open_messenger(self) -> Messenger:
        """Raises in a forked child, which shares the messenger's buffers with its parent."""
        if self.pair.closed:
            raise closed_error()
        return self._messenger

    def _connect(self, address: Address, sizes: QueueSizes, authenticate: Authenticate) -> None:
        source = Host(status_seconds=self.timeout).source_for(address.host)
        self.events = EventChannel()
        deadline = time.monotonic() + self.timeout
        self._parts.callback(self.events.close)
        self._waits = select.poll()
        self._waits.register(self.events.descriptor, select.POLLIN)
        connection_id = self._find_route(address, source, deadline)
        device = Device.shared(connection_id.device_name)
        try:
            self._make_queues(device, sizes)
        except OSError as error:
            if error.errno == errno.EIO:
                device.forget()
            raise
        self.pair.prepare(connection_id)
        self._messenger.listen()
        self.pair.connect(connection_id, sizes.queues.hello)
        answer = self._next_event(deadline)
        for _ in range(_REQUESTS_TO_CONNECT - 1):
            if not (credentials := authenticate(answer.reason)):
                break
            # An rdma_cm id is good for one request. The unused queues can be kept.
            connection_id.close()
            connection_id = self._find_route(address, source, deadline)
            self.pair.connect(connection_id, sizes.queues.hello + credentials)
            answer = self._next_event(deadline)
        self._messenger.meet(read_hello(_expect(EventType.CONNECT_RESPONSE, answer).data))
        self.pair.establish(connection_id)
        self._waits.register(self.completions.descriptor, select.POLLIN)

    def _find_route(self, address: Address, source: str | None, deadline: float) -> ConnectionId:
        connection_id = ConnectionId.on(self.events)
        self._parts.callback(connection_id.close)
        connection_id.resolve_address(address, source, self.timeout)
        _expect(EventType.ADDR_RESOLVED, self._next_event(deadline))
        connection_id.resolve_route(self.timeout)
        _expect(EventType.ROUTE_RESOLVED, self._next_event(deadline))
        return connection_id

    def _make_queues(self, device: Device, sizes: QueueSizes) -> None:
        own = sizes.queues.capacity
        limits = device.limits
        usual = max(1, min(_USUAL_SEGMENTS, limits.max_sge, limits.max_sge_rd))
        self.segments: int = sizes.segments or usual
        capacity = own._replace(sends=own.sends + sizes.requests, segments=self.segments)
        completions = sizes.queues.completions + sizes.completions
        device.require("CRAIL_RDMA_MAX_WR", capacity.sends, "max_qp_wr")
        device.require("CRAIL_RDMA_MAX_SGE", self.segments, "max_sge")
        if self.segments > 1:
            device.require("CRAIL_RDMA_MAX_SGE", self.segments, "max_sge_rd")
        device.require("CRAIL_RDMA_CQ_SIZE", completions, "max_cqe")
        self.device = device
        self.completions = Completions(device, completions)
        self._parts.callback(self.completions.close)
        self.pair = QueuePair(device, self.completions, capacity)
        try:
            self._messenger = Messenger(device, self.pair, sizes.queues, hold=_UNREAD_REPLIES)
            self._parts.callback(self._messenger.close)
        finally:
            # Callbacks run in reverse, and the device must stop before the buffers are freed.
            self._parts.callback(self.pair.close)

    def _next_event(self, deadline: float) -> Event:
        while (event := self.events.next()) is None:
            if not self._waits.poll(max(0, deadline - time.monotonic()) * 1000):
                cause = f"no RDMA connection within {self.timeout:g} s"
                raise TimeoutError(errno.ETIMEDOUT, cause)
        return event

    def _poll(self) -> list[Any]:
        queue, began = self.completions, time.monotonic()
        while not (completions := queue.poll(_POLL_SIZE)):
            waited = time.monotonic() - began
            if waited < _SPIN_SECONDS:
                continue
            if not queue.armed:
                queue.arm()
                continue
            # The queue is empty, so a message sent just before the disconnect has been taken.
            if self._ending:
                raise self._ending
            ready = sockets.poll_for(self._waits, self.timeout - waited, self._on_silence)
            for descriptor, _ in ready:
                if descriptor == queue.descriptor:
                    queue.take_event()
                else:
                    self.ending()
        return completions


def _expect(kind: EventType, event: Event) -> Event:
    if event.kind != kind:
        raise event_error(event)
    return event
