"""Whole messages of any size over send and receive, never more than the peer has buffers for.

A message goes in fragments, one to a buffer. Each takes a credit, which the peer gives back on a
fragment of its own. A peer with nothing to say sends a bare header once it owes half its window,
without using a credit. At most two of those can be unread, so two extra buffers are kept for them.
"""

import struct
from collections import deque
from typing import Any, NamedTuple

from crail.net.rdma.connection import INLINE, SEND, SIGNALED, Capacity, QueuePair
from crail.net.rdma.verbs import Device, Region, completion_error
from crail.wire import limits
from crail.wire.errors import ProtocolError
from crail.wire.framing import Bytes, too_long

# The credits given back, and the length of the message that this is a part of.
_HEADER = struct.Struct("<HI")
# What each side says as it connects: the version, its window and the size of its buffers.
# The caller's credentials, if it has any, come after that.
_HELLO = struct.Struct("<6sHI")
_VERSION = b"crail2"
_SPARE_BUFFERS = 2
_SMALLEST_BUFFER = 256

# From its high bits down, a work request's id holds its connection's number, its kind, and the
# index of its receive buffer or the count of its send.
NUMBER_SHIFT = 20
_SENT, _PROBED, _LOW_BITS = 1 << 18, 1 << 19, (1 << 18) - 1


class Queues(NamedTuple):
    """One side's buffers. Fragments of up to `inline` bytes travel inside their work request."""

    receives: int
    sends: int
    buffer: int
    inline: int = 0

    @property
    def capacity(self) -> Capacity:
        """With room for one probe."""
        return Capacity(self.sends + 1, self.receives + _SPARE_BUFFERS, inline=self.inline)

    @property
    def completions(self) -> int:
        return self.capacity.sends + self.capacity.receives

    @property
    def locked(self) -> int:
        """The bytes of all its buffers."""
        return (self.capacity.receives + self.sends) * self.buffer

    @property
    def hello(self) -> bytes:
        return _HELLO.pack(_VERSION, self.receives, self.buffer)


class Hello(NamedTuple):
    window: int
    buffer: int
    credentials: bytes  # Padded with zeros.


def read_hello(data: bytes) -> Hello:
    version, window, buffer = _HELLO.unpack_from(data.ljust(_HELLO.size, b"\0"))
    if version != _VERSION or not window or buffer < _SMALLEST_BUFFER:
        raise ProtocolError("the peer does not speak this version of Crail's RDMA protocol")
    return Hello(window, buffer, data[_HELLO.size :])


class Messenger:
    """Its owner passes it completions, takes messages from `inbox`, and then calls `flush`.

    While `hold` messages wait in the inbox it gives no credit back, which stops the peer.
    """

    def __init__(
        self, device: Device, pair: QueuePair, queues: Queues, number: int = 0, hold: int = 1
    ) -> None:
        self.inbox: deque[Bytes] = deque()
        self.outbox: deque[bytes] = deque()
        self.limit = limits.MESSAGE_BYTES
        self._pair, self._queues, self._hold = pair, queues, hold
        self._id = number << NUMBER_SHIFT
        buffers = queues.capacity.receives
        self._region = Region.allocate(device, queues.locked)
        self._sends_from = buffers * queues.buffer
        self._partial = bytearray()
        self._credits = self._owed = self._fragment = self._offset = 0
        self._posted = self._signaled = self._completed = 0
        self._probing = False

    def listen(self) -> None:
        for index in range(self._queues.capacity.receives):
            self._post_receive(index)

    def meet(self, peer: Hello) -> None:
        self._credits = peer.window
        self._fragment = min(peer.buffer, self._queues.buffer) - _HEADER.size

    def complete(self, completion: Any) -> None:
        if completion.status:
            raise completion_error(completion.status)
        work_id = completion.wr_id
        if work_id & _SENT:
            self._completed += (work_id - self._completed) & _LOW_BITS
        elif work_id & _PROBED:
            self._probing = False
        else:
            self._received(work_id & _LOW_BITS, completion.byte_len)

    def flush(self) -> None:
        """Sends as much of `outbox` as credits and send buffers allow, and any credit due."""
        outbox, queues = self.outbox, self._queues
        while self._posted - self._completed < queues.sends:
            giving = self._owed if len(self.inbox) < self._hold else 0
            if outbox and self._credits:
                message, start = outbox[0], self._offset
                self._offset += self._fragment
                if self._offset >= len(message):
                    self._offset = 0
                    outbox.popleft()
                self._credits -= 1
                self._send(giving, len(message), message[start : start + self._fragment])
            elif 2 * giving >= queues.receives:
                self._send(giving, 0, b"")
            else:
                return

    def probe(self) -> None:
        """Makes a peer whose host is gone show up as a failed completion."""
        if not self._probing:
            self._probing = True
            self._pair.probe(self._id | _PROBED)

    def close(self) -> None:
        """Close the queue pair first."""
        self._region.close()

    def _send(self, giving: int, length: int, part: bytes) -> None:
        queues, region = self._queues, self._region
        start = self._sends_from + self._posted % queues.sends * queues.buffer
        size = _HEADER.size + len(part)
        region.view[start : start + size] = _HEADER.pack(giving, length) + part
        self._owed -= giving
        self._posted += 1
        flags, key = (INLINE, 0) if size <= queues.inline else (0, region.key)
        # One completion frees every buffer before it, so most sends need none.
        if 2 * (self._posted - self._signaled) >= queues.sends:
            flags |= SIGNALED
            self._signaled = self._posted
        work_id = self._id | _SENT | self._posted & _LOW_BITS
        self._pair.post(work_id, SEND, flags, ((region.address + start, size, key),))

    def _received(self, index: int, size: int) -> None:
        if size < _HEADER.size:
            raise ProtocolError("a fragment has no header")
        view, start = self._region.view, index * self._queues.buffer
        given, length = _HEADER.unpack_from(view, start)
        part = bytes(view[start + _HEADER.size : start + size])
        self._post_receive(index)
        self._credits += given
        if not length:
            return
        self._owed += 1
        if self._owed > self._queues.receives:
            raise ProtocolError("the peer sent more than its credit allows")
        if length > self.limit:
            raise too_long(length, self.limit)
        if len(part) == length and not self._partial:
            self.inbox.append(part)
            return
        self._partial += part
        if len(self._partial) > length:
            raise ProtocolError("a message is longer than its header says")
        if len(self._partial) == length:
            self.inbox.append(self._partial)
            self._partial = bytearray()

    def _post_receive(self, index: int) -> None:
        region, size = self._region, self._queues.buffer
        self._pair.receive(self._id | index, (region.address + index * size, size, region.key))
