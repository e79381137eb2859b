"""The requests of one multiplexed connection: which go next, and which have waited too long."""

import asyncio
import copy
import itertools
import secrets
from collections import Counter, defaultdict, deque
from time import monotonic
from typing import Any

from crail.wire import limits
from crail.wire.calls import Call, CallId
from crail.wire.framing import TAG_BYTES, TAGGED, TAGGED_START, encode

# One write takes requests until it has this many, or this many bytes.
_REQUESTS_AT_ONCE, _BYTES_AT_ONCE = 256, 256 << 10
# Calls of one kind may all be waiting at the server, say for a bucket. They leave room for others.
_MOST_OF_A_KIND = limits.TAGGED_CALLS // 4
_TAGS = 1 << 32
# A request's time-out starts no later than this after it was sent. So the server still remembers
# an update for as long as it may be repeated.
_LATEST_START = (limits.REMEMBER_SECONDS - limits.RETRY_SECONDS) / 2


class Request:
    """A message that awaits its reply. A subclass knows who wants the outcome."""

    __slots__ = ("arguments", "began", "call", "id", "message", "sent_at")

    def __init__(self, call: Call[..., Any], arguments: tuple[Any, ...]) -> None:
        self.call, self.arguments = call, arguments
        # Its time-out runs from `began`.
        self.began = self.sent_at = monotonic()
        self.id: CallId | None = None
        self.message = b""

    @property
    def is_wanted(self) -> bool:
        raise NotImplementedError

    def to_send(self) -> "Request | None":
        """What to send in its place, now that its turn has come."""
        return self if self.is_wanted else None

    def succeed(self, result: Any) -> None:
        raise NotImplementedError

    def refuse(self, error: Exception) -> None:
        """The call has failed, and has had no effect."""
        self.fail(error)

    def fail(self, error: Exception) -> None:
        raise NotImplementedError


class Single(Request):
    """A call, and the future of its outcome. Cancelling that before it is sent withdraws it."""

    __slots__ = ("_future",)

    def __init__(
        self, call: Call[..., Any], arguments: tuple[Any, ...], future: asyncio.Future[Any]
    ) -> None:
        super().__init__(call, arguments)
        self._future = future

    @property
    def is_wanted(self) -> bool:
        return not self._future.done()

    def succeed(self, result: Any) -> None:
        if self.is_wanted:
            self._future.set_result(result)

    def fail(self, error: Exception) -> None:
        if self.is_wanted:
            self._future.set_exception(copy.copy(error))


class Backlog:
    def __init__(self) -> None:
        self.queue: deque[Request] = deque()
        # By tag, the oldest first.
        self.unanswered: dict[int, Request] = {}
        # When the latest reply came, and its tag.
        self.answered_at, self.answered_tag = 0.0, 0
        self._under_way = Counter[Call[..., Any]]()
        # Those whose turn came while too many of their kind were under way.
        self._passed_over = defaultdict[Call[..., Any], deque[Request]](deque)
        self._last_tag = 0
        # Senders that have no update under way, each with the number of its last.
        self._idle_senders: list[CallId] = []

    @property
    def is_empty(self) -> bool:
        return not (self.queue or self.unanswered or self._passed_over)

    @property
    def can_send(self) -> bool:
        has_room = len(self.unanswered) < limits.TAGGED_CALLS
        return has_room and (bool(self.queue) or any(map(self._may_go, self._passed_over)))

    def next_messages(self) -> list[bytes]:
        """The parts of the next write, whose requests now count as unanswered."""
        parts, size = list[bytes](), 0
        for _ in range(_REQUESTS_AT_ONCE):
            if size >= _BYTES_AT_ONCE or not self.can_send:
                break
            if (queued := self._next_in_line()) and (request := self._encoded(queued)):
                self._last_tag = tag = (self._last_tag + 1) % _TAGS
                self.unanswered[tag] = request
                self._under_way[request.call] += 1
                length = len(request.message) + TAG_BYTES
                parts += TAGGED_START.pack(length, TAGGED, tag), request.message
                size += length
        return parts

    def take(self, tag: int) -> Request | None:
        """Ends the wait for a reply. None if it has ended before."""
        if (request := self.unanswered.pop(tag, None)) is not None:
            self._under_way[request.call] -= 1
            self._retire(request)
        return request

    def take_older_than(self, time: float) -> list[Request]:
        """A wait behind others does not count, for as long as those are being answered.

        That goes for the queue, and for replies that a busy program has yet to get to.
        """
        for tag, request in self.unanswered.items():
            if tag > self.answered_tag:
                start = min(self.answered_at, request.sent_at + _LATEST_START)
                request.began = max(request.began, start)
        tags = [tag for tag, request in self.unanswered.items() if request.began < time]
        late, queue = list(filter(None, map(self.take, tags))), self.queue
        while queue and queue[0].began < time and (queue[0].message or self.answered_at < time):
            late.append(self._retire(queue.popleft()))
        return late

    def take_all(self) -> list[Request]:
        self.start_again()
        return [self._retire(self.queue.popleft()) for _ in range(len(self.queue))]

    def drop_unwanted(self) -> None:
        """As far as the first that is still wanted."""
        while self.queue and not self.queue[0].is_wanted:
            self._retire(self.queue.popleft())

    def start_again(self) -> None:
        """The connection is gone, so all that it has not answered is sent anew."""
        earlier = itertools.chain(self.unanswered.values(), *self._passed_over.values())
        self.queue.extendleft(reversed(list(earlier)))
        for each in self.unanswered, self._passed_over, self._under_way:
            each.clear()

    def _may_go(self, call: Call[..., Any]) -> bool:
        return self._under_way[call] < _MOST_OF_A_KIND

    def _next_in_line(self) -> Request | None:
        for call in filter(self._may_go, self._passed_over):
            request = self._passed_over[call].popleft()
            if not self._passed_over[call]:
                del self._passed_over[call]
            return request
        request = self.queue.popleft()
        if self._may_go(request.call):
            return request
        self._passed_over[request.call].append(request)
        return None

    def _encoded(self, queued: Request) -> Request | None:
        if queued.message:  # It is being sent again.
            if queued.is_wanted:
                return queued
            self._retire(queued)
            return None
        if (request := queued.to_send()) is None:
            return None
        if request.call.once:
            idle = self._idle_senders
            sender, number = idle.pop() if idle else (secrets.randbits(63), 0)
            request.id = sender, number + 1
        try:
            request.message = encode((request.call.name, request.arguments, *(request.id or ())))
            if (size := len(request.message) + TAG_BYTES) > limits.MESSAGE_BYTES:
                raise ValueError(f"a request of {size} bytes is over {limits.MESSAGE_BYTES}")
        except (TypeError, ValueError, OverflowError) as error:
            self._retire(request)
            request.refuse(error)
            return None
        request.began, request.sent_at = max(request.began, self.answered_at), monotonic()
        return request

    def _retire(self, request: Request) -> Request:
        """If it still reaches the server, the sender's next update has it refused."""
        if request.id:
            self._idle_senders.append(request.id)
        return request
