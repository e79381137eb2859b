"""Bytes and errors for tests."""

import contextlib
import random

import pytest

KIB, MIB = 1 << 10, 1 << 20


def noise(size, seed=0):
    return random.Random(f"{seed}/{size}").randbytes(size)


@contextlib.contextmanager
def raises_errno(code, match=None):
    with pytest.raises(OSError, match=match) as caught:
        yield caught
    assert caught.value.errno == code, caught.value
