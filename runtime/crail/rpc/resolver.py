"""Tells an RpcClient where its server is."""

from typing import Protocol

from crail.wire.addresses import Address


class Resolver(Protocol):
    """It is asked before every new connection, from any thread."""

    def address(self) -> Address:
        """Where to connect next."""

    def failed(self, address: Address, error: OSError) -> None:
        """Hears that `address` could not be reached, or did not greet as it should.

        The client pauses and asks again. To end the call at once instead, raise an exception that
        is no OSError.
        """


class FixedAddress:
    """A server that always comes back under the same name."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def address(self) -> Address:
        return self._address

    def failed(self, address: Address, error: OSError) -> None:
        """There is nowhere else to go, so the client keeps trying here."""
