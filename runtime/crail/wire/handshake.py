"""Each side proves that it holds the token, which itself never travels.

client: magic, protocol version, nonce, whether it wants TLS
server: nonce, whether TLS begins now
client: a proof for each token that it has
server: proof, greeting

TLS is used if either end sees the other as remote, unless the server has it off. The proofs cover
all that was said before them, and the certificate that each side saw. So a relay that shows a
certificate of its own, or changes what either side said about TLS, is found out by both.
"""

import enum
import errno
import hmac
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from crail.wire.errors import ProtocolError
from crail.wire.framing import Bytes, decode, decode_reply, decode_untrusted, encode, encode_result
from crail.wire.tokens import MOST_TOKENS, one_line

MAGIC = "crail"
PROTOCOL = 2
WRONG_TOKEN = "wrong token; check CRAIL_TOKEN, or CRAIL_TOKEN_FILE if that is set"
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
    tls: bool = True  # Whether it encrypts what leaves its host. The handshake fills this in.


class Route(enum.Enum):
    """How a server sees a connection arrive."""

    NETWORK = enum.auto()
    LOOPBACK = enum.auto()  # It may yet be from another host, through a sidecar.
    NOT_TCP = enum.auto()


class Policy(Protocol):
    """What a server's handshakes go by. It can change from one to the next."""

    def tokens(self) -> Sequence[str]: ...

    @property
    def tls(self) -> bool: ...

    @property
    def certificate(self) -> bytes: ...


def proof(token: str, side: bytes, message: bytes) -> bytes:
    key = one_line(token).encode(errors="surrogateescape")
    # `hmac.digest` would let other threads run while OpenSSL holds its locks, and a child that
    # one of them forked then would hang in its own handshake.
    return hmac.new(key, side + message, "sha256").digest()


def introduce(
    tokens: Sequence[str],
    exchange: Callable[[bytes], Bytes],
    start_tls: Callable[[], bytes],
    wants_tls: bool,
) -> Greeting:
    """The client's side.

    `exchange` sends one message and returns the answer. `start_tls` encrypts the exchanges that
    follow, and returns the server's certificate.
    """
    nonce = secrets.token_bytes(_NONCE_BYTES)
    match _unproved_reply(exchange(encode((MAGIC, PROTOCOL, nonce, wants_tls)))):
        case (bytes(challenge), bool(has_tls)):
            transcript = encode((nonce, wants_tls, challenge, start_tls() if has_tls else None))
        case _:
            raise ProtocolError("malformed challenge")
    proofs = [proof(token, b"client", transcript) for token in tokens]
    match _unproved_reply(exchange(encode(proofs))):
        case (bytes(given), bytes(greeting)):
            expected = (proof(token, b"server", transcript + greeting) for token in tokens)
            if not any(hmac.compare_digest(given, each) for each in expected):
                raise PermissionError(errno.EACCES, "the server does not hold the token")
            return _greeting_in(greeting)
    raise ProtocolError("malformed greeting")


def _unproved_reply(reply: Bytes) -> object:
    """Anybody may have sent it, so its error must not pass for the outcome of a caller's call."""
    try:
        return decode_reply(reply)
    except (ValueError, TypeError, KeyError, NotImplementedError):
        raise ProtocolError("malformed refusal") from None


def _greeting_in(encoded: bytes) -> Greeting:
    match decode(encoded):
        case (str(), str(), str(), int(), str(), int(), tuple(), str(), bool()) as fields:
            return Greeting._make(fields)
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
    """The server's side. It answers messages until `admitted`, and raises to refuse.

    If `has_tls` is true after the first answer, all that follows that answer must be encrypted.
    """

    def __init__(self, policy: Policy, greeting: Greeting, route: Route) -> None:
        self.admitted = self.has_tls = False
        self._policy = policy
        self._greeting = greeting
        self._route = route
        self._is_remote = False
        self._transcript = b""
        self._token = ""

    def answer(self, message: Bytes) -> bytes:
        given = decode_untrusted(message)
        return self._check(given) if self._transcript else self._challenge(given)

    def is_outdated(self, tokens: Sequence[str], tls: bool) -> bool:
        """Whether it rests on a token that is not among these, or lacks the TLS that is now due."""
        lacks_tls = tls and self._is_remote and not self.has_tls
        return lacks_tls or (self.admitted and self._token not in tokens)

    def _challenge(self, hello: object) -> bytes:
        match hello:
            case (magic, int(version), *_) if magic == MAGIC and version != PROTOCOL:
                raise ProtocolError(
                    f"the client speaks protocol {version} and the server {PROTOCOL}; "
                    "upgrade the older of the two"
                )
            case (magic, int(), bytes(nonce), bool(wants_tls)) if magic == MAGIC:
                if wants_tls and self._route is Route.NOT_TCP:
                    # Otherwise a relay could use this listener to tell a client that TLS is off.
                    raise ProtocolError("TLS is served on TCP alone")
                self._is_remote = wants_tls or self._route is Route.NETWORK
                self.has_tls = self._is_remote and self._policy.tls
                challenge = secrets.token_bytes(_NONCE_BYTES)
                certificate = self._policy.certificate if self.has_tls else None
                self._transcript = encode((nonce, wants_tls, challenge, certificate))
                return encode_result((challenge, self.has_tls))
        raise ProtocolError("expected Crail's handshake")

    def _check(self, proofs: object) -> bytes:
        offered = proofs[:MOST_TOKENS] if isinstance(proofs, tuple) else ()
        expected = {t: proof(t, b"client", self._transcript) for t in self._policy.tokens()}
        # The client's order decides, since it puts the token that will last longest first.
        for given in offered:
            for token, right in expected.items():
                if isinstance(given, bytes) and hmac.compare_digest(given, right):
                    self._token, self.admitted = token, True
                    greeting = encode(self._greeting._replace(tls=self._policy.tls))
                    mine = proof(token, b"server", self._transcript + greeting)
                    return encode_result((mine, greeting))
        raise PermissionError(errno.EACCES, WRONG_TOKEN)
