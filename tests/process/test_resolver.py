import contextlib
import socket

import pytest

from crail.rpc.client import RpcClient
from crail.wire import namenode as calls
from crail.wire.addresses import Address


class InTurn:
    def __init__(self, *addresses):
        self.addresses, self.failures = list(addresses), []

    def address(self):
        return self.addresses[0]

    def failed(self, address, error):
        self.failures.append((address, type(error)))
        if len(self.addresses) == 1:
            raise LookupError("no address is left")
        del self.addresses[0]


@pytest.fixture
def deaf():
    """An address of ours at which nobody listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield Address(*bound.getsockname())


def test_a_call_follows_its_resolver_to_the_next_address(calm_cluster, deaf):
    resolver = InTurn(deaf, calm_cluster.namenode.address)
    with contextlib.closing(RpcClient(resolver, calm_cluster.token, "NameNode", 30)) as client:
        assert client.call(calls.stat, "/").is_dir
    assert resolver.failures == [(deaf, ConnectionRefusedError)]


def test_a_resolver_can_end_a_call_at_once(deaf):
    with pytest.raises(LookupError, match="no address is left"):
        RpcClient(InTurn(deaf), "token", "NameNode", 600).call(calls.stat, "/")
