import errno
import math
import time

import pytest

from crail.rpc.policy import TransportPolicy


@pytest.mark.parametrize(
    ("code", "others_are_tried", "is_for_good"),
    [
        (errno.ECONNREFUSED, True, False),
        (errno.ETIMEDOUT, False, False),
        (errno.ENOTSUP, False, True),
    ],
)
def test_how_far_auto_trusts_rdma_after_a_failure(code, others_are_tried, is_for_good):
    choice = TransportPolicy("auto")
    again = choice.pass_over_rdma("a server", OSError(code, "failed"))
    assert again > time.monotonic() + 30
    assert (choice.tries_rdma, again == math.inf) == (others_are_tried, is_for_good)
