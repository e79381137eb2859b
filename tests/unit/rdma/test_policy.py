import errno
import math
import time

import pytest

from crail.rpc.policy import TransportPolicy


def failing(code):
    def connect():
        raise OSError(code, "failed")

    return connect


@pytest.mark.parametrize(
    ("code", "others_are_tried", "is_for_good"),
    [
        (errno.ECONNREFUSED, True, False),
        (errno.ETIMEDOUT, False, False),
        (errno.ENOTSUP, False, True),
    ],
)
def test_how_far_auto_trusts_rdma_after_a_failure(code, others_are_tried, is_for_good):
    policy = TransportPolicy("auto")
    connection, again = policy.connect("a server", failing(code), lambda: "tcp")
    assert connection == "tcp"
    assert again > time.monotonic() + 30
    assert (policy.tries_rdma, again == math.inf) == (others_are_tried, is_for_good)


def test_a_server_that_is_down_is_not_held_against_rdma(caplog):
    policy = TransportPolicy("auto")
    with pytest.raises(ConnectionRefusedError):
        policy.connect("a server", failing(errno.ETIMEDOUT), failing(errno.ECONNREFUSED))
    assert policy.connect("a server", lambda: "rdma", lambda: "tcp") == ("rdma", None)
    assert not caplog.records


def test_a_named_transport_never_falls_back():
    with pytest.raises(TimeoutError):
        TransportPolicy("rdma").connect("a server", failing(errno.ETIMEDOUT), lambda: "tcp")
    assert TransportPolicy("tcp").connect("a server", lambda: "rdma", lambda: "tcp")[0] == "tcp"
