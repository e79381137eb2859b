"""A file's list of blocks, whose versions share what they have in common."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crail.namenode.state import nodes


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9)), max_size=30), st.data())
def test_every_version_stays_what_a_tuple_would_be(steps, data):
    versions = [((), ())]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nodes, "_CHUNK", 4)
        for turn, (append, number) in enumerate(steps):
            blocks, plain = versions[-1]
            if append or not plain:
                more = tuple(b"%d.%d" % (turn, n) for n in range(number))
                versions.append((nodes.with_appended(blocks, more), plain + more))
            else:
                at, new = number * 7 % len(plain), b"%d" % turn
                plain = (*plain[:at], new, *plain[at + 1 :])
                versions.append((nodes.with_replaced(blocks, at, new), plain))
        for blocks, plain in versions:
            part = data.draw(st.slices(len(plain)))
            assert (len(blocks), tuple(blocks), blocks[part]) == (len(plain), plain, plain[part])
            assert [blocks[at] for at in range(-len(plain), len(plain))] == [*plain, *plain]
            assert blocks == nodes.with_appended((), plain)


def test_an_append_or_a_repair_copies_one_chunk():
    old = nodes.with_appended((), tuple(b"%d" % n for n in range(100_000)))
    for new in nodes.with_appended(old, (b"last",)), nodes.with_replaced(old, 50_000, b"copied"):
        assert sum(a is not b for a, b in zip(old.chunks, new.chunks, strict=True)) == 1
