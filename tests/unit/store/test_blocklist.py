"""A file's list of blocks, whose versions share what they have in common."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crail.namenode.state import blocklist
from crail.namenode.state.blocklist import Splice, index_from, with_appended, with_replaced
from crail.wire.blocks import Block


def made(starts, label=0):
    """Blocks of one byte each."""
    return tuple(Block(start, 1, label, ()).pack() for start in starts)


@given(st.lists(st.sampled_from(["append", "shift", "replace", "splice"]), max_size=12), st.data())
def test_every_version_stays_what_a_tuple_would_be(steps, data):
    versions = [((), ())]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocklist, "_CHUNK", 4)
        for label, step in enumerate(steps):
            blocks, plain = versions[-1]
            end, count = len(plain), data.draw(st.integers(1, 20))
            more = made(range(end, end + count), label)
            if step == "shift":
                draft = with_appended((), made(range(count), label))
                versions.append(
                    (with_appended(blocks, blocklist.shifted(draft, end)), plain + more)
                )
            elif step == "append" or not plain:
                versions.append((with_appended(blocks, more), plain + more))
            elif step == "replace":
                (new,) = made([at := count * 7 % end], label)
                versions.append(
                    (with_replaced(blocks, at, new), (*plain[:at], new, *plain[at + 1 :]))
                )
            else:
                cut_at = data.draw(st.integers(1, end))
                starts = sorted(data.draw(st.sets(st.integers(0, cut_at - 1))))
                new = made(starts, label)
                spliced = (
                    Splice()
                    .with_blocks(blocks, new[:count])
                    .with_blocks(blocks, new[count:], cut_at)
                )
                assert list(spliced.dropped) == [plain[at] for at in starts] + [*plain[cut_at:]]
                changed = dict(enumerate(plain[:cut_at])) | dict(zip(starts, new, strict=True))
                versions.append((spliced.listed, tuple(changed.values())))
        for blocks, plain in versions:
            part, count = data.draw(st.slices(len(plain))), len(plain)
            assert (len(blocks), tuple(blocks), blocks[part]) == (count, plain, plain[part])
            assert [blocks[at] for at in range(-count, count)] == [*plain, *plain]
            assert [index_from(blocks, at) for at in range(count + 2)] == [*range(count + 1), count]
            assert tuple(blocklist.one_by_one(blocks)) == plain


def test_a_change_copies_only_the_chunks_that_it_touches_and_the_last():
    old = with_appended((), made(range(50_000)))
    (middle,), more = made([20_000], 1), made([50_000])
    spliced = Splice().with_blocks(old, (middle,), 50_000).listed
    for new in with_appended(old, more), with_replaced(old, 20_000, middle), spliced:
        assert len(set(map(id, new.chunks)) - set(map(id, old.chunks))) <= 2


def test_a_splice_follows_the_repair_of_an_old_block():
    old, repaired = made(range(3)), made(range(3), 1)
    splice = Splice().with_blocks(old, new := made([1], 2))
    for before, after in zip(old, repaired, strict=True):
        splice = splice.with_other_copies(before, after)
    assert splice.with_blocks(repaired, (), 3)[:2] == (
        (repaired[0], *new, repaired[2]),
        repaired[1:2],
    )
