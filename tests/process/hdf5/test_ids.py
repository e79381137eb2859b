"""An object's `id` answers as h5py's does, and its chunks have the bytes of h5py's."""

import gc
import pickle
import zlib
from random import Random

import h5py
import hdf5plugin
import numpy as np
import pytest

from crail import h5
from crail.hdf5.api.arrays import workspace
from crail.hdf5.iod import regions
from crail.hdf5.transfer.exporting import export_file
from crail.hdf5.transfer.importing import import_file
from crail.hdf5.transfer.transfers import Progress

FRAME = (np.arange(32 * 32).reshape(32, 32) // 7).astype("u2")
FILTERS = {
    "none": {},
    "gzip": {"compression": "gzip", "compression_opts": 7, "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip"},
    "scaleoffset": {"scaleoffset": 0},
}
PLUGINS = {
    "Bitshuffle": {"cname": "lz4"},
    "Blosc": {"cname": "zstd", "clevel": 3},
    "LZ4": {},
    "Zfp": {"reversible": True},
}


def chunks_of(dataset):
    dataset.file.flush()
    found = []
    dataset.id.chunk_iter(found.append)
    assert found == [dataset.id.get_chunk_info(n) for n in range(dataset.id.get_num_chunks())]
    assert found == [dataset.id.get_chunk_info_by_coord(info.chunk_offset) for info in found]
    return {
        info.chunk_offset: (info.filter_mask, info.size, dataset.id.read_direct_chunk(info[0]))
        for info in found
    }


@pytest.mark.parametrize("name", [*FILTERS, *PLUGINS])
def test_chunks_have_the_bytes_that_h5py_gives_and_takes(files, name):
    options = FILTERS[name] if name in FILTERS else getattr(hdf5plugin, name)(**PLUGINS[name])
    options = {
        "shape": (4, 32, 40),
        "dtype": "i4",
        "chunks": (1, 32, 32),
        "fillvalue": 9,
        **options,
    }
    ours, theirs = (file.create_dataset("x", **options) for file in files)
    noise = np.random.default_rng(0).integers(-(2**31), 2**31, (32, 32))
    for dataset in ours, theirs:
        dataset[0, :, :32] = FRAME
        dataset[2, 5:9, 35:] = 3
        dataset[3, :, :32] = noise // (2 if name == "scaleoffset" else 1)
    assert chunks_of(ours) == chunks_of(theirs)
    assert ours.id.get_storage_size() == theirs.id.get_storage_size()
    assert ours._filters == theirs._filters
    copy = files[0].create_dataset("copy", **options)
    for offset, (_, _, (mask, data)) in chunks_of(theirs).items():
        copy.id.write_direct_chunk(offset, data, mask)
    assert np.array_equal(copy, theirs)


@pytest.mark.parametrize("tile_bytes", [8, 1 << 20], ids=["split", "joined"])
def test_the_same_chunks_exist_after_random_writes(files, monkeypatch, tile_bytes):
    monkeypatch.setattr(regions, "LARGEST_TILE", tile_bytes)
    monkeypatch.setattr(workspace, "_MAX_FRAGMENTS", 2)
    random = Random(1)
    both = [f.create_dataset("x", (20, 20), "i2", chunks=(3, 4), maxshape=(40, 20)) for f in files]
    for step in range(16):
        row, column = random.randrange(12), random.randrange(20)
        for dataset in both:
            if step in (9, 12):
                dataset.id.set_extent((12 if step == 9 else 30, 20))
            dataset[row :: 11 + step, column : column + 2] = step + 1
            dataset.file.flush()
        if step % 3 == 0:
            assert chunks_of(both[0]) == chunks_of(both[1])
    ours, theirs = (dataset.id for dataset in both)
    assert ours.get_space_status() == theirs.get_space_status()
    for point in (1, 1), (29, 19), (100, 0):
        own, expected = (id.get_chunk_info_by_coord(point) for id in (ours, theirs))
        assert (own.chunk_offset, own.size) == (expected.chunk_offset, expected.size)
        assert (own.byte_offset is None) == (expected.byte_offset is None)


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize(
    "dtype", ["f8", h5py.string_dtype(), [("a", "u1"), ("b", h5py.string_dtype())]]
)
def test_storage_size_is_h5pys(files, dtype, chunks):
    both = [file.create_dataset("x", (7,), dtype, chunks=chunks) for file in files]
    for _ in range(2):
        ours, theirs = ((d.id.get_storage_size(), d.id.get_space_status()) for d in both)
        assert ours == theirs
        for dataset in both:
            dataset[:3] = dataset[:3]
    assert ours[0] > 0


def test_import_and_export_add_no_chunks(fs, path, opened, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as f:
        x = f.create_dataset("x", (400, 195), "i4", chunks=(10, 10), compression="gzip")
        x[0, 0], x[33, 194], x[160:, :] = 1, 2, 3
        expected = chunks_of(x)
    import_file(fs, tmp_path / "in.h5", path, Progress())
    with opened() as f:
        assert f["x"].id.get_num_chunks() == len(expected)
        export_file(f, tmp_path / "out.h5", Progress())
    with h5py.File(tmp_path / "out.h5") as f:
        assert chunks_of(f["x"]) == expected


def test_a_detector_appends_frames_that_it_compressed_itself(opened):
    with opened("w") as f:
        options = {"maxshape": (None, 32, 32), "chunks": (1, 32, 32), "compression": "gzip"}
        frames = f.create_dataset("x", (2, 32, 32), "u2", **options)
        frames.id.write_direct_chunk((0, 0, 0), zlib.compress(FRAME))
        frames.id.write_direct_chunk((1, 0, 0), FRAME + 1, filter_mask=0xFFFFFFFF)
    with opened() as f:
        assert np.array_equal(f["x"], [FRAME, FRAME + 1])
        mask, data = f["x"].id.read_direct_chunk((1, 0, 0), out=np.empty(4096, "u1"))
        assert (mask, zlib.decompress(data)) == (0, (FRAME + 1).tobytes())
        with pytest.raises(OSError, match="reading only"):
            f["x"].id.write_direct_chunk((0, 0, 0), data)


@pytest.mark.parametrize(
    ("offset", "data", "mask", "error", "message"),
    [
        ((0,), b"junk", 0, ValueError, "cannot decode"),
        ((0,), b"", 0, ValueError, "cannot decode"),
        ((0,), zlib.compress(bytes(4)), 0, ValueError, "cannot decode"),
        ((0,), zlib.compress(bytes(400)), 0, ValueError, "cannot decode"),
        ((0,), bytes(15), 1, ValueError, "16 bytes, not 15"),
        ((1,), bytes(16), 1, OSError, "not the start of a chunk"),
        ((8,), bytes(16), 1, OSError, "resize first"),
        ((0, 0), bytes(16), 1, TypeError, "1 dimensions"),
    ],
)
def test_a_bad_chunk_is_refused_and_changes_nothing(opened, offset, data, mask, error, message):
    with opened("w") as f:
        x = f.create_dataset("x", data=np.arange(8, dtype="i4"), chunks=(4,), compression="gzip")
        with pytest.raises(error, match=message):
            x.id.write_direct_chunk(offset, data, mask)
        assert x[:].tolist() == list(range(8))


def test_chunks_that_cannot_be_had_say_why(opened):
    with opened("w") as f:
        unknown = f.create_dataset("u", (4,), "u1", compression=256, allow_unknown_filter=True)
        with pytest.raises(RuntimeError, match="has not been written"):
            unknown.id.read_direct_chunk((0,))
        with pytest.raises(NotImplementedError, match="filter 256; pip install hdf5plugin"):
            unknown.id.write_direct_chunk((0,), b"abc")
        with pytest.raises(TypeError, match="addresses in a file"):
            f.create_dataset("s", data=["a"], chunks=True).id.read_direct_chunk((0,))
        with pytest.raises(RuntimeError, match="no chunks"):
            f.create_dataset("c", data=[1]).id.get_num_chunks()


def test_ids_describe_types_links_and_attributes(files):
    def described(f):
        f["type"], f["soft"], f["out"] = (
            np.dtype("i2"),
            h5py.SoftLink("/é"),
            h5py.ExternalLink("o", "/p"),
        )
        x = f.create_dataset("é", (2, 3), f["type"], fillvalue=7)
        x.attrs["words"] = ["a", "bc"]
        attribute, links, fill = x.attrs.get_id("words"), f.id.links, np.zeros(1, "i2")
        x.id.get_create_plist().get_fill_value(fill)
        return (
            (x.id.rank, fill[0], x.id.get_type().committed(), x.id.get_type() == f["type"].id),
            (attribute.name, attribute.shape, attribute.dtype, attribute.get_storage_size()),
            attribute.get_type().committed(),
            (links.exists(b"soft"), links.exists(b"none"), f.id.get_num_objs()),
            [links.get_info(name.encode()).type for name in f],
            (links.get_val(b"soft"), links.get_val(b"out")),
        )

    assert described(files[0]) == described(files[1])


def test_closing_one_handle_leaves_the_others(opened):
    with opened("w") as f:
        first = f.create_dataset(None, data=[1, 2])
        second = f[first.ref]
        first.id.close()
        gc.collect()
        assert (bool(first), bool(second)) == (False, True)
        assert f[second.ref][:].tolist() == [1, 2]


def test_virtual_prefix_leads_to_the_sources_in_other_processes_too(fs, path, opened):
    with h5.File(f"{path}.d/far.h5", "w", client=fs) as f:
        f["x"] = [1, 2]
    with opened("w") as f, f.build_virtual_dataset("v", (2,), "i8", fillvalue=-1) as layout:
        layout[:] = h5py.VirtualSource("far.h5", "x", (2,))
    with opened() as f:
        found = f.require_dataset("v", (2,), "i8", virtual_prefix="${ORIGIN}/test.h5.d")
        assert found[:].tolist() == pickle.loads(pickle.dumps(found))[:].tolist() == [1, 2]
        assert f["v"][:].tolist() == [-1, -1]
