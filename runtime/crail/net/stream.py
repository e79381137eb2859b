"""What the client's protocols need of a connection.

Calls and block transfers are written against `Stream`, and not against a socket, so that an
encrypted connection can carry them too. Nothing here needs `sendmsg` or `sendfile`, which TLS
lacks: a plain socket uses them as its own way to be fast.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from crail.wire.framing import Bytes

# Called now and then during a long wait, with the seconds that are left. It may raise to end it.
OnSilence = Callable[[float], None]


class Stream(Protocol):
    """Bytes in both directions, for one thread at a time.

    A wait of over `seconds` raises TimeoutError, and the end of the stream ConnectionResetError.
    """

    seconds: float
    on_silence: OnSilence | None

    def write(self, data: bytes) -> None:
        """Sends all of a short message."""

    def write_parts(self, parts: Sequence[Bytes], size: int) -> None:
        """Sends all of `parts`, which hold `size` bytes together."""

    def read_some(self, into: memoryview) -> int:
        """Waits for at least one byte, and returns how many it received."""

    def read_parts(self, parts: Sequence[memoryview], size: int) -> None:
        """Fills `parts`, which hold `size` bytes together."""

    def has_ended(self) -> bool:
        """Whether the peer has hung up on a stream that awaits no reply. It does not wait."""

    def close(self) -> None:
        """In a forked child, this leaves the parent's connection alone."""
