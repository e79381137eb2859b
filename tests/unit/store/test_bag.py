import errno
import io

import pytest

from crail.client.blocking.bag import Bag
from tests.data import raises_errno


class FailingOnce(io.BytesIO):
    has_failed = False

    def readinto(self, buffer):
        if not self.has_failed:
            self.has_failed = True
            raise TimeoutError
        return super().readinto(buffer)


@pytest.mark.parametrize("size", [-1, 100])
def test_a_read_after_a_failed_one_does_not_skip_what_that_had_gathered(size):
    bag = io.BufferedReader(Bag("/bag", iter([io.BytesIO(b"first"), FailingOnce(b"second")])))
    with pytest.raises(TimeoutError):
        bag.read(size)
    with raises_errno(errno.EIO, "open the bag again"):
        bag.read(size)
