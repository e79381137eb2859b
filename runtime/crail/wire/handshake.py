"""Each side proves that it holds the token, which itself never travels.

client: magic, protocol version, nonce
server: nonce
client: proof
server: proof, greeting
"""

import errno
import hmac
import secrets
from collections.abc import Callable
from typing import NamedTuple

from crail.wire.errors import ProtocolError
from crail.wire.framing import Bytes, decode_reply, decode_untrusted, encode, encode_result

MAGIC = "crail"
PROTOCOL = 2
WRONG_TOKEN = "wrong token; check CRAIL_TOKEN"
_NONCE_BYTES = 16


class Greeting(NamedTuple):
    """What a server tells those who hold the token."""

    role: str
    cluster: str
    member: str = ""
    block_size: int = 0
    rdma: str = ""
    # The rest is empty except for a NameNode that has an arbiter.
    epoch: int = 0  # The epoch in which it leads.
    members: tuple[str, ...] = ()  # Every member's address, with the presumed leader's first.
    not_leading: str = ""  # Why it takes no calls from clients now.


def proof(token: str, side: bytes, nonces: bytes) -> bytes:
    # `hmac.digest` would let other threads run while OpenSSL holds its locks, and a child that
    # one of them forked then would hang in its own handshake.
    return hmac.new(token.encode(errors="surrogateescape"), side + nonces, "sha256").digest()


def introduce(token: str, exchange: Callable[[bytes], Bytes]) -> Greeting:
    """The client's side. `exchange` sends one message and returns the answer."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    challenge = decode_reply(exchange(encode((MAGIC, PROTOCOL, nonce))))
    if not isinstance(challenge, bytes):
        raise ProtocolError("malformed challenge")
    nonces = nonce + challenge
    match decode_reply(exchange(encode(proof(token, b"client", nonces)))):
        case (bytes(given), (str(role), str(cluster), str(member), int(size), str(rdma), *rest)):
            if not hmac.compare_digest(given, proof(token, b"server", nonces)):
                raise PermissionError(errno.EACCES, "the server does not hold the token")
            match rest:
                case (int(epoch), tuple(members), str(reason)):
                    return Greeting(role, cluster, member, size, rdma, epoch, members, reason)
    raise ProtocolError("malformed greeting")


def expect(greeting: Greeting, role: str, cluster: str = "", member: str = "") -> None:
    """Raises unless the server is the one that was meant. An empty id accepts any."""
    if greeting.role != role:
        raise ProtocolError(f"expected a {role}, but a {greeting.role} answered")
    # A new NameNode may not know its cluster until it has heard from the leader.
    if cluster and greeting.cluster not in (cluster, ""):
        cause = f"the {role} belongs to cluster {greeting.cluster}, not to {cluster}"
        raise OSError(errno.ESTALE, f"{cause}; the cluster was replaced, or the address is wrong")
    if member and greeting.member != member:
        raise ConnectionRefusedError(
            errno.ECONNREFUSED, f"member {greeting.member} now has the address of {member}"
        )


class ServerHandshake:
    """The server's side. It answers messages until `admitted`, and raises to refuse."""

    def __init__(self, token: str, greeting: Greeting) -> None:
        self.admitted = False
        self._token = token
        self._greeting = greeting
        self._nonces = b""

    def answer(self, message: Bytes) -> bytes:
        given = decode_untrusted(message)
        return self._check(given) if self._nonces else self._challenge(given)

    def _challenge(self, hello: object) -> bytes:
        match hello:
            case (magic, int(version), *rest) if magic == MAGIC:
                if version != PROTOCOL:
                    raise ProtocolError(
                        f"the client speaks protocol {version} and the server {PROTOCOL}; "
                        "upgrade the older of the two"
                    )
                if rest and isinstance(rest[0], bytes) and len(rest[0]) == _NONCE_BYTES:
                    challenge = secrets.token_bytes(_NONCE_BYTES)
                    self._nonces = rest[0] + challenge
                    return encode_result(challenge)
        raise ProtocolError("expected Crail's handshake")

    def _check(self, given: object) -> bytes:
        expected = proof(self._token, b"client", self._nonces)
        if not isinstance(given, bytes) or not hmac.compare_digest(given, expected):
            raise PermissionError(errno.EACCES, WRONG_TOKEN)
        self.admitted = True
        return encode_result((proof(self._token, b"server", self._nonces), self._greeting))
