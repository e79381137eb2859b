"""Files with more blocks than one call takes, which are published in pages."""

import errno

import pytest

from tests.data import KIB, noise, raises_errno
from tests.waiting import until

BLOCK = 64 * KIB
DATA = noise(600 * BLOCK + 5)


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(1, "160Mi", block_size="64Ki")


def test_they_are_written_appended_and_rewritten_whole(cluster):
    fs, expected = cluster.connect(), bytearray(DATA + b"first" + DATA)
    fs.put("/f", DATA)
    with fs.open("/f", "ab") as late:
        late.write(DATA)
        with fs.open("/f", "ab") as early:
            early.write(b"first")
    assert fs.get("/f") == expected
    with fs.open("/f", "r+b") as file:
        for offset in [*range(0, 300 * BLOCK, BLOCK), *range(400 * BLOCK, 1100 * BLOCK, 3 * BLOCK)]:
            file.seek(offset)
            file.write(b"!")
            expected[offset] = ord("!")
        file.truncate(1150 * BLOCK)
    cluster.namenode.restart()
    assert fs.get("/f") == expected[: 1150 * BLOCK]
    assert cluster.used() == fs.usage().stored
    fs.remove("/f")
    until(lambda: cluster.used() == 0)


def test_a_refusal_at_the_end_gives_every_block_back(cluster):
    fs = cluster.connect()
    with raises_errno(errno.EEXIST), fs.open("/f", "xb") as file:
        file.write(DATA[: 600 * BLOCK])
        file.write(DATA[: 600 * BLOCK])
        fs.put("/f", b"first")
    until(lambda: cluster.used() == 0, timeout=10)
    assert fs.get("/f") == b"first"
