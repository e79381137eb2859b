"""Serves the arena over TCP and unix sockets, with a thread for each connection.

No thread holds the GIL while the kernel moves bytes, or while OpenSSL encrypts them.
"""

import asyncio
import contextlib
import errno
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from time import monotonic

from prometheus_client.core import CounterMetricFamily, Metric

from crail.datanode.arena import Arena
from crail.datanode.fence import WriteFence
from crail.datanode.links import PlainLink, TlsLink
from crail.net import sockets
from crail.rpc import metrics
from crail.rpc.admission import ConnectionLimits, ConnectionTable
from crail.rpc.security import ServerSecurity
from crail.wire import limits
from crail.wire.blocks import Span
from crail.wire.errors import ProtocolError, describe
from crail.wire.framing import LENGTH, encode_error, too_long
from crail.wire.handshake import Greeting, ServerHandshake
from crail.wire.transfers import ANSWER, HEADER, SPAN, Op

log = logging.getLogger(__name__)

_ACCEPT_RETRY_SECONDS = 0.1
# A client unmaps the arena when the connection that mapped it ends, so that counts as use for long.
_MAPPING_SECONDS = 3600.0
_READ, _WRITTEN = 0, 1
# Whether each kind of read brings stamps.
_READS = {Op.READ: False, Op.READ_PAGES: True}
# Writes that follow each other closely share a sync, up to this many bytes.
_MOST_UNSYNCED = 8 << 20


class StreamServer:
    def __init__(
        self, arena: Arena, fence: WriteFence, security: ServerSecurity, greeting: Greeting
    ) -> None:
        self._arena = arena
        self._fence = fence
        self._security = security
        self._greeting = greeting
        self._streams = ConnectionTable[_Stream](ConnectionLimits.for_sockets())
        # Bytes read and written. Mapped reads and RDMA bypass this process, and are not counted.
        self._moved = {"tcp": [0, 0], "shm": [0, 0]}
        metrics.watch(self._metrics)
        security.watch(self._streams.all)

    async def accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("could not accept a connection: %s", describe(error))
                if error.errno == errno.EMFILE:
                    self._streams.evict_idlest()
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            handshake = ServerHandshake(
                self._security, self._greeting, sockets.route_of(connection)
            )
            moved = self._moved["shm" if connection.family == socket.AF_UNIX else "tcp"]
            stream = _Stream(connection, self._arena, self._fence, handshake, moved)
            try:
                self._start(stream)
            except RuntimeError as error:
                # No thread could be started. Free one, for when this client tries again.
                self._streams.remove(stream)
                self._streams.evict_idlest()
                stream.refuse(OSError(errno.EBUSY, str(error)))
                connection.close()
            else:
                loop.call_later(limits.HANDSHAKE_SECONDS, stream.cut_unless_admitted)

    def _metrics(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "crail_block_bytes", "Block bytes through sockets.", labels=["transport", "direction"]
        )
        for transport, moved in self._moved.items():
            family.add_metric([transport, "read"], moved[_READ])
            family.add_metric([transport, "write"], moved[_WRITTEN])
        yield family

    def _start(self, stream: "_Stream") -> None:
        def serve() -> None:
            try:
                stream.serve(self._security, on_admission=self._streams.admit)
            finally:
                self._streams.remove(stream)

        self._streams.add(stream)
        threading.Thread(target=serve, name="stream", daemon=True).start()


class _Stream:
    is_watched = False

    def __init__(
        self,
        connection: socket.socket,
        arena: Arena,
        fence: WriteFence,
        handshake: ServerHandshake,
        moved: list[int],
    ) -> None:
        self.idle_since = monotonic()
        self._moved = moved
        self._socket = connection
        self._arena = arena
        self._fence = fence
        self.handshake = handshake
        self._plain = PlainLink(connection)
        self._link: PlainLink | TlsLink = self._plain
        # The lease and ticket under which it may write.
        self._writes_as: tuple[int, int] | None = None
        # The answers to the writes that await a sync, their bytes, and the count of failed syncs
        # before the first of them.
        self._unconfirmed = bytearray()
        self._unsynced = self._failed_syncs = 0
        self._is_cut = False
        self._writing = threading.Lock()
        # Keeps `cut` from shutting down a descriptor that has been closed and given to another.
        self._closing = threading.Lock()

    def serve(self, security: ServerSecurity, on_admission: Callable[["_Stream"], None]) -> None:
        try:
            self._socket.setblocking(True)
            if self._socket.family != socket.AF_UNIX:
                sockets.tune(self._socket)
            if self._shake_hands(security):
                on_admission(self)
                self._answer_requests()
        except ProtocolError as error:
            log.warning("dropped a connection: %s", describe(error))
        except OSError as error:
            log.debug("a connection ended: %s", describe(error))
        finally:
            self._leave()
            with self._closing:
                self._socket.close()

    def abort(self) -> None:
        self._is_cut = True
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def cut(self) -> None:
        self.abort()
        with self._writing:
            pass  # A write that was under way has now ended.

    def cut_unless_admitted(self) -> None:
        if not self.handshake.admitted:
            self.cut()

    def refuse(self, error: OSError) -> None:
        log.warning("refused a connection: %s", describe(error))
        with contextlib.suppress(OSError):
            self._send_message(encode_error(error))

    def _shake_hands(self, security: ServerSecurity) -> bool:
        try:
            while not self.handshake.admitted:
                (size,) = LENGTH.unpack(self._receive(LENGTH.size))
                if size > limits.HANDSHAKE_BYTES:
                    raise too_long(size, limits.HANDSHAKE_BYTES)
                self._send_message(self.handshake.answer(self._receive(size)))
                if self.handshake.has_tls and self._link is self._plain:
                    self._link = TlsLink(self._plain, security.context)
        except (ProtocolError, PermissionError) as error:
            self.refuse(error)
        return self.handshake.admitted

    def _answer_requests(self) -> None:
        connection, link, arena = self._socket, self._link, self._arena
        header = memoryview(bytearray(HEADER.size))
        while link.read_header(header):
            self.idle_since = monotonic()
            op, more, lease, number, offset, size = HEADER.unpack(header)
            spans = [(offset, size)]
            if more:
                if more >= limits.COPY_RUNS:
                    raise ProtocolError(f"a transfer has more than {limits.COPY_RUNS} parts")
                spans += SPAN.iter_unpack(self._receive(more * SPAN.size))
                size = sum(size for _, size in spans)
            if size > limits.MAX_BLOCK_SIZE:
                raise ProtocolError(f"a transfer of {size} bytes is larger than any block")
            if self._unconfirmed and op != Op.WRITE:
                self._confirm()
            if op in _READS:
                link.write_spans(arena.storage, arena.locate(spans, with_stamps=_READS[op]))
                self._moved[_READ] += size
            elif op in (Op.WRITE, Op.WRITE_UNSYNCED):
                self._write(spans, size, number, needs_sync=op == Op.WRITE)
                self._moved[_WRITTEN] += size
            elif op == Op.BIND:
                self._bind(lease, ticket=number)
            elif op == Op.MAP and connection.family == socket.AF_UNIX:
                answer = ANSWER.pack(0 if arena.storage.is_on_disk else arena.capacity)
                socket.send_fds(connection, [answer], [arena.read_only_descriptor])
                self.idle_since += _MAPPING_SECONDS
            else:
                raise ProtocolError(f"unknown operation {op}")
            link.await_request()

    def _write(self, spans: list[Span], size: int, generation: int, needs_sync: bool) -> None:
        """The client keeps a block until it is confirmed, so a failed sync loses nothing."""
        arena, storage = self._arena, self._arena.storage
        if self._writes_as is None:
            raise ProtocolError("a write came without a lease")
        if not self._unconfirmed:
            self._failed_syncs = storage.failed_syncs
        with self._writing:
            if self._is_cut:
                raise sockets.hung_up()
            checksum = arena.write(spans, generation, self._link.read)
        self._unconfirmed += ANSWER.pack(checksum)
        if needs_sync and storage.is_on_disk and arena.syncs_writes:
            self._unsynced += size
        if not (0 < self._unsynced < _MOST_UNSYNCED and self._link.has_request()):
            self._confirm()

    def _confirm(self) -> None:
        if self._unsynced:
            self._arena.storage.sync(self._failed_syncs)
        self._link.write(bytes(self._unconfirmed))
        self._unconfirmed.clear()
        self._unsynced = 0

    def _bind(self, lease: int, ticket: int) -> None:
        self._leave()
        if lease < 1 << 63 and self._fence.admit(lease, ticket, self.cut):
            self._writes_as = lease, ticket
        self._link.write(ANSWER.pack(self._writes_as is not None))

    def _leave(self) -> None:
        if self._writes_as is not None:
            self._fence.leave(*self._writes_as)
            self._writes_as = None

    def _receive(self, size: int) -> memoryview:
        data = memoryview(bytearray(size))
        if size:
            self._link.read(data)
        return data

    def _send_message(self, message: bytes) -> None:
        self._link.write(LENGTH.pack(len(message)) + message)
