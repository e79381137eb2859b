"""A server's side of tagged calls, of which one connection may have many under way.

A request that begins with a tag gets a reply that begins with the same tag, as soon as that is
ready. So a call that waits, for a sync or for a bucket, holds up none of those behind it. The calls
still begin in the order in which they came.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from crail.rpc.dispatcher import Held
from crail.wire import limits


class LateReplies:
    """The tagged calls of one connection that could not be answered at once."""

    def __init__(self, send: Callable[[bytes], None], close: Callable[[], None]) -> None:
        self._send, self._close = send, close
        self._held: set[Held] = set()
        # Each with the size of its request, which it keeps in memory.
        self._answering: dict[asyncio.Future[bytes], int] = {}
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        count = len(self._held) + len(self._answering)
        return count >= limits.TAGGED_CALLS or self._bytes >= limits.MESSAGE_BYTES

    def add(self, tag: bytes, reply: Held | Awaitable[bytes], request_bytes: int) -> None:
        if isinstance(reply, Held):
            self._held.add(reply)
            self._bytes += len(reply.reply)
            reply.wait(functools.partial(self._release, tag, reply))
        else:
            answering = asyncio.ensure_future(reply)
            self._answering[answering] = request_bytes
            self._bytes += request_bytes
            answering.add_done_callback(functools.partial(self._answered, tag))

    def drop(self) -> None:
        """The connection is gone, so the handlers that wait are cancelled."""
        self._held.clear()
        while self._answering:
            self._answering.popitem()[0].cancel()

    def _release(self, tag: bytes, held: Held) -> None:
        if held in self._held:
            self._held.remove(held)
            self._bytes -= len(held.reply)
            self._send(tag + held.release())

    def _answered(self, tag: bytes, answering: asyncio.Future[bytes]) -> None:
        if answering in self._answering:
            self._bytes -= self._answering.pop(answering)
            if answering.cancelled():
                self._close()
            else:
                self._send(tag + answering.result())
