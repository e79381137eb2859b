"""Tells an RpcClient where its server is."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from crail.rpc.channel import Channel
from crail.wire.addresses import Address
from crail.wire.handshake import Greeting

T = TypeVar("T")

# Connects to an address and shakes hands, waiting up to the given seconds for each answer.
Dial = Callable[[Address, float], T]


class Resolver(Protocol):
    """Every new connection is made through it, from any thread. Its `str` names the place."""

    def connect(self, dial: Dial[T], seconds: float) -> T:
        """Dials until the server is found, and each address once at most.

        After an OSError the client pauses and asks again. Any other exception ends the call.
        """

    def greeted(self, address: Address, channel: Channel, greeting: Greeting) -> None:
        """`dial` calls this with each new channel. It raises OSError to turn the server down."""


class FixedAddress:
    """A server that always comes back under the same name."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def connect(self, dial: Dial[T], seconds: float) -> T:
        return dial(self._address, seconds)

    def greeted(self, address: Address, channel: Channel, greeting: Greeting) -> None:
        """There is nowhere else to go, so whoever answers will do."""

    def __str__(self) -> str:
        return str(self._address)
