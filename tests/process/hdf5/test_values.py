"""Random reads, writes and resizes give what h5py gives, or what a simple model does."""

import contextlib
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from crail import h5
from crail.hdf5.api.arrays import fragments, workspace
from crail.hdf5.iod import regions

RECORD = np.dtype([("a", ">i2"), ("b", "f8"), ("c", "u1", (2,))], align=True)
DTYPES = ["u1", ">f4", "i8", RECORD, h5py.string_dtype(), "S3"]
SHARES_FIXTURES = settings(suppress_health_check=list(HealthCheck), max_examples=150)


@pytest.fixture(autouse=True)
def _everything_small(monkeypatch):
    """Tiny datasets then have many tiles, data files, gaps and compactions."""
    monkeypatch.setattr(regions, "_SMALLEST_TILE", 1)
    monkeypatch.setattr(regions, "_PLAIN_TILE", 100)
    monkeypatch.setattr(fragments, "_INLINE_BYTES", 2)
    monkeypatch.setattr(fragments, "_GAP_BYTES", 8)
    monkeypatch.setattr(fragments, "_MIN_INDEXED_BYTES", 30)
    monkeypatch.setattr(workspace, "_BUFFERED_BYTES", 200)
    monkeypatch.setattr(workspace, "_MIN_FRAGMENT_BYTES", 24)
    monkeypatch.setattr(workspace, "_MAX_FRAGMENTS", 2)
    monkeypatch.setattr(workspace, "_BYTES_PER_THREAD", 40)


def values(dtype, shape, seed):
    numbers = np.random.default_rng(seed).integers(1, 200, shape)
    if np.dtype(dtype).kind == "O":
        return numbers.astype("S3").astype(dtype)
    return np.asarray(numbers).astype(dtype)


@st.composite
def indices(draw, shape):
    if shape and draw(st.integers(0, 7)) == 0:
        return (np.random.default_rng(draw(st.integers(0, 99))).random(shape) < 0.3,)
    items, listed = [], draw(st.integers(-2, len(shape)))
    for axis, size in enumerate(shape):
        end = st.none() | st.integers(-size - 1, size + 1)
        item = st.builds(slice, end, end, st.none() | st.integers(1, 4))
        if size and axis == listed:
            item = st.sets(st.integers(0, size - 1), min_size=1).map(sorted)
        elif size:
            item |= st.integers(-size, size - 1) | st.just(slice(None))
        items.append(draw(item))
    start = draw(st.integers(0, len(items)))
    return draw(
        st.sampled_from([(*items,), (*items[:start],), (..., *items[start:])][: 2 + (start == 0)])
    )


def assert_same(ours, theirs):
    assert (type(ours), np.shape(ours)) == (type(theirs), np.shape(theirs))
    assert np.asarray(ours).dtype == np.asarray(theirs).dtype
    assert np.array_equal(ours, theirs)


def read_directly(dataset, index):
    """Into every other element of an array."""
    dest = np.zeros((*np.shape(dataset[index]), 2), dataset.dtype)
    dataset.read_direct(dest, index, np.s_[..., 1])
    assert np.array_equal(dest[..., 0], np.zeros_like(dest[..., 0]))
    return dest[..., 1]


@SHARES_FIXTURES
@given(st.data())
def test_indexing_agrees_with_h5py(opened, data):
    shape = data.draw(st.lists(st.integers(1, 9), max_size=3).map(tuple))
    dtype = data.draw(st.sampled_from(DTYPES))
    options = {}
    if shape and data.draw(st.booleans()):
        options["chunks"] = tuple(data.draw(st.integers(1, size)) for size in shape)
        options["maxshape"] = (None,) * len(shape)
        options |= data.draw(st.sampled_from([{}, {"compression": "gzip", "shuffle": True}]))
    if dtype in DTYPES[:3]:
        options["fillvalue"] = 201
    with opened("w") as f, h5py.File("model", "w", driver="core", backing_store=False) as local:
        both = ours, theirs = [
            file.create_dataset("x", shape, dtype, **options) for file in (f, local)
        ]
        for seed in range(data.draw(st.integers(1, 14))):
            action = data.draw(
                st.sampled_from(["write"] * 4 + ["read", "flush", "flush", "resize"])
            )
            index = data.draw(indices(theirs.shape))
            field = ("b",) if dtype is RECORD and data.draw(st.booleans()) else ()
            if action == "read":
                assert_same(ours[index + field], theirs[index + field])
                assert_same(read_directly(ours, index), np.asarray(theirs[index], ours.dtype))
            elif action == "flush":
                f.flush()
            elif action == "resize" and "chunks" in options:
                size = tuple(data.draw(st.integers(0, 10)) for _ in shape)
                for dataset in both:
                    dataset.resize(size)
            elif (wanted := np.shape(theirs[index])) == () or 0 not in wanted:
                if not any(isinstance(item, list | np.ndarray) for item in index):
                    wanted = wanted[data.draw(st.integers(0, len(wanted))) :]
                for dataset in both:
                    dataset[index + field] = values("f4" if field else dtype, wanted, seed)
        assert_same(ours[...], expected := theirs[...])
        f.copy("x", "copy")
    with opened() as f:
        assert_same(f["x"][...], expected)
        assert_same(f["copy"][...], expected)
        index = data.draw(indices(expected.shape))
        assert np.array_equal(f["x"][f["x"].regionref[index]].ravel(), np.ravel(f["x"][index]))


@settings(SHARES_FIXTURES, max_examples=30)
@given(st.randoms(use_true_random=False), st.sampled_from([(6, 6), (2, 3)]))
def test_writers_conflict_exactly_when_their_elements_meet(opened, random, chunks):
    with opened("w") as f:
        f.create_dataset("x", (6, 6), "i4", chunks=chunks)
    newest, written_at = np.zeros((6, 6), "i4"), np.zeros((6, 6), int)
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(opened("a")) for _ in range(3)]
        views = [newest.copy() for _ in writers]
        for turn in range(1, 16):
            who = random.choice([0, 0, 0, 1, 1, 2])
            f, base, own = writers[who], writers[who].version, np.zeros((6, 6), bool)
            for _ in range(random.randint(1, 3)):
                row, column = random.randrange(6), random.randrange(6)
                index = np.s_[row : row + random.randint(1, 2), column :: random.randint(2, 6)]
                f["x"][index] = views[who][index] = turn
                own[index] = True
            assert np.array_equal(f["x"], views[who])
            if (written_at[own] > base).any():
                with pytest.raises(h5.ConflictError):
                    f.flush()
            else:
                f.flush()
                newest[own], written_at[own] = turn, f.version
            views[who] = newest.copy()
            assert np.array_equal(f["x"], newest)


@pytest.mark.parametrize(
    "index",
    [9, -10, (0, 0, 0), [2, 1], [1, 1], [9], np.s_[::-1], (..., ...), None, 1.5, ([0], [0]), "x"],
)
def test_a_bad_index_raises_what_h5py_raises(opened, tmp_path, index):
    with h5py.File(tmp_path / "model", "w") as local, pytest.raises(Exception) as theirs:  # noqa: PT011
        local.create_dataset("x", (9, 9), "i4")[index]
    with (
        opened("w") as f,
        pytest.raises((theirs.type, IndexError) if index == [9] else theirs.type),
    ):
        f.create_dataset("x", (9, 9), "i4")[index]


def test_numbers_convert_as_in_h5py(opened, tmp_path):
    numbers = np.array([-1e9, -1.7, 0.5, 300.2, 1e9])
    with opened("w") as f, h5py.File(tmp_path / "model", "w") as local:
        for dtype in "u1", ">i2", "f2":
            ours, theirs = (file.create_dataset(dtype, (5,), dtype) for file in (f, local))
            ours[:] = theirs[:] = numbers
            assert_same(ours[:], theirs[:])
            assert_same(ours.astype("i1")[1:], theirs.astype("i1")[1:])


def test_a_small_selection_moves_only_the_pages_that_hold_it(hdf5_cluster, path, monkeypatch):
    monkeypatch.undo()
    fs, data = hdf5_cluster.connect(transport="tcp"), values("f4", (1024, 1024), 0)
    with h5.File(path, "w", client=fs) as f:
        f.create_dataset("chunked", data=data, chunks=(512, 512))
        f["contiguous"] = data
        f.create_dataset("images", (1024,), h5py.vlen_dtype("f4"))[:] = data
    mask = np.zeros(data.shape, bool)
    mask[::100, ::300] = True
    with h5.File(path, "a", client=fs) as f:
        assert np.array_equal(f["images"][5], data[5])
        assert fs.counters()["tcp"] - 3 * data.nbytes < 20_000
        for dataset in f["chunked"], f["contiguous"]:
            # Each comes with the number of pages that hold it, at most. A read moves those whole.
            box, column, rows = np.s_[500:516, 505:521], np.s_[::8, 7], np.s_[[3, 900]]
            for index, pages in (box, 18), (column, 128), (rows, 4), (mask, 22):
                before = fs.counters()["tcp"]
                assert np.array_equal(dataset[index], data[index])
                assert fs.counters()["tcp"] - before <= pages * 4096
        before = fs.counters()["tcp"]
        f["chunked"][5:9, 5:9] = 0
        f.flush()
        assert fs.counters()["tcp"] == before


def test_read_direct_needs_no_array_of_its_own(opened, monkeypatch):
    monkeypatch.undo()
    data = values("f4", (2048, 2048), 0)
    dest = np.zeros((2, *data.shape), "f4")
    with opened("w") as f:
        f.create_dataset("x", data=data, chunks=(256, 256))
    with opened() as f:
        tracemalloc.start()
        try:
            f["x"].read_direct(dest, dest_sel=1)
            assert tracemalloc.get_traced_memory()[1] < data.nbytes / 4
        finally:
            tracemalloc.stop()
        assert np.array_equal(dest[1], data)
        assert np.array_equal(f["x"][3:, 1::2], data[3:, 1::2])


def test_padding_is_stored_as_zeros(opened):
    inner = np.dtype([("a", "u1"), ("b", "<u2")], align=True)
    spaced = np.dtype(
        {"names": ["pair", "c"], "formats": [(inner, 2), "u1"], "offsets": [2, 0], "itemsize": 11}
    )
    with opened("w") as f:
        f["x"] = np.frombuffer(bytes(range(1, 12)) * 2, spaced)
        assert list(f["x"][:].tobytes()) == [1, 0, 3, 0, 5, 6, 7, 0, 9, 10, 0] * 2


def test_a_group_cannot_be_moved_into_itself(opened):
    with opened("w") as f:
        f["a/b/x"] = 1
        for group, source, dest in (f, "a", "a/new/a"), (f["a/b"], "/a", "a"), (f["a"], "b", "b/c"):
            with pytest.raises(ValueError, match="into itself"):
                group.move(source, dest)
        f["twin"] = f["a"]
        f.move("a", "twin/a")
    assert (list(opened()["twin"]), opened()["twin/a/b/x"][()]) == (["a", "b"], 1)
