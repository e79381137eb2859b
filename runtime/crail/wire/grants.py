"""How an RDMA client gets at a DataNode's arena. All else between them is one-sided.

What a connection can reach is fixed when the DataNode accepts it, so the token is proved before
that, in the few bytes that rdma_cm lets a request and a refusal carry:

client: asks to connect
server: refuses, with a challenge that is good once
client: asks again, with the challenge, the lease that it wants to write under, and a proof
server: accepts. The usual handshake follows, in which the server proves itself.
"""

# mypy: disable-error-code=empty-body
import hmac
import struct
from typing import Annotated, NamedTuple

from pydantic import Field

from crail.wire.calls import call
from crail.wire.handshake import proof

# These calls and the handshake are short, and so are their connections' buffers.
BUFFER_BYTES = 512
CHALLENGE_BYTES = 8

# A DataNode's reasons for a refusal. The first is followed by the challenge, in hexadecimal.
CHALLENGE = "prove the token for "
LEASE_LAPSED = "the lease has lapsed"

_CLAIM = struct.Struct(f"<{CHALLENGE_BYTES}sQQ")
_PROOF_BYTES = 16

# To a fence, 0 stands for any lease or ticket.
Number = Annotated[int, Field(gt=0, lt=1 << 63)]


class Claim(NamedTuple):
    """What a client asks for. Without a lease and a ticket, it only reads."""

    challenge: bytes
    lease: int
    ticket: int

    @classmethod
    def of(cls, credentials: bytes) -> "Claim":
        return cls(*_CLAIM.unpack_from(credentials.ljust(_CLAIM.size, b"\0")))

    def credentials(self, token: str) -> bytes:
        packed = _CLAIM.pack(*self)
        return packed + proof(token, b"arena", packed)[:_PROOF_BYTES]

    def is_proved_by(self, credentials: bytes, token: str) -> bool:
        expected = self.credentials(token)
        return hmac.compare_digest(credentials[: len(expected)], expected)


class Grant(NamedTuple):
    """Where the arena's first byte lies in the DataNode's memory, and the key to it."""

    address: int
    key: int
    capacity: int


@call
def grant() -> Grant:
    """The key works on this connection, and for writes only if it was made with a lease."""


@call
def change_lease(lease: Number, ticket: Number) -> bool:
    """Moves a connection that writes to another lease. False if that one has lapsed."""
