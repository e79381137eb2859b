"""Writes HDF5 files with one kind of feature each."""

import ctypes

import h5py
import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t

from crail.hdf5.api.values import libhdf5

RECORD = np.dtype([("id", ">i8"), ("xyz", "<f4", (3,)), ("tag", "S5")], align=True)


def raw_dataset(f, name, tid, data, plist=None):
    elements = np.frombuffer(data, f"V{tid.get_size()}")
    made = h5d.create(f.id, name.encode(), tid, h5s.create_simple(elements.shape), dcpl=plist)
    made.write(h5s.ALL, h5s.ALL, elements, mtype=tid)


def fixed_types(f):
    for dtype in "i1", ">u2", "<i8", "f2", ">f4", "g", ">c8", "?", "S4", RECORD:
        f[str(np.dtype(dtype))] = np.arange(6).reshape(2, 3).astype(dtype)
    f["enum"] = np.array([0, 7], h5py.enum_dtype({"off": 0, "on": 7}, ">i2"))
    f["opaque"] = np.array([1, 2], "M8[s]").astype(h5py.opaque_dtype("M8[s]"))
    f.create_dataset("array", (2,), "(2,3)i2")[1] = np.ones((2, 3))
    f["empty"], f["scalar"], f["nothing"] = h5py.Empty("f4"), 1.5, np.zeros((0, 3))
    f.attrs.update({name: f[name][()] for name in ("empty", "scalar", "nothing", "enum")})


def odd_types(f):
    narrow, tiny, spaced = h5t.STD_I32BE.copy(), h5t.IEEE_F32LE.copy(), h5t.C_S1.copy()
    narrow.set_precision(11)
    narrow.set_offset(7)
    tiny.set_fields(23, 16, 7, 0, 16)
    tiny.set_precision(24)
    tiny.set_size(3)
    tiny.set_ebias(63)
    spaced.set_size(4)
    spaced.set_strpad(h5t.STR_SPACEPAD)
    tagged = h5t.create(h5t.OPAQUE, 4)
    tagged.set_tag(b"mine")
    raw_dataset(f, "narrow", narrow, bytes(range(12)))
    raw_dataset(f, "tiny", tiny, bytes(range(60, 72)))
    raw_dataset(f, "spaced", spaced, b"ab  c   ")
    raw_dataset(f, "bits", h5t.STD_B16BE, bytes(range(12)))
    raw_dataset(f, "tagged", tagged, bytes(range(12)))
    if hasattr(h5t, "COMPLEX_IEEE_F32BE"):
        raw_dataset(f, "complex", h5t.COMPLEX_IEEE_F32BE, np.array([1 + 2j], ">c8").tobytes())


def variable_types(f):
    f["text"] = ["", "plain", "ünï"]
    f.create_dataset("filled", (3,), h5py.string_dtype(), fillvalue="none")
    f.create_dataset("many", data=[str(n) for n in range(9000)], compression="gzip")
    f.create_dataset("ragged", (3,), h5py.vlen_dtype("i2"))[1] = [1, 2, 3]
    inner = np.dtype([("name", h5py.string_dtype()), ("n", "u1")])
    outer = np.dtype([("rows", h5py.vlen_dtype(inner)), ("pair", h5py.string_dtype(), (2,))])
    f["nested"] = np.array([(np.array([("a", 1), ("bc", 2)], inner), ["x", "yz"])], outer)
    f.attrs["texts"] = ["a", "bc"]


def references(f):
    grid = f.create_dataset("grid", data=np.arange(30).reshape(5, 6))
    f["objects"] = np.array([grid.ref, f.ref, h5py.Reference()], h5py.ref_dtype)
    picks = np.s_[...], np.s_[1:3, ::2], grid[...] % 7 == 0, np.s_[0:0]
    f["regions"] = [grid.regionref[index] for index in picks]
    f["x"] = np.arange(6.0)
    f["x"].make_scale("x")
    grid.dims[1].attach_scale(f["x"])
    grid.dims[0].label = "rows"
    plist, address = h5p.create(h5p.DATASET_CREATE), ctypes.c_uint64(libhdf5.address(f["x"].id))
    libhdf5.call("H5Pset_fill_value", plist, h5t.STD_REF_OBJ, ctypes.byref(address))
    h5d.create(f.id, b"a filled one", h5t.STD_REF_OBJ, h5s.create_simple((2,)), dcpl=plist)


def links(f):
    ordered = f.create_group("ordered", track_order=True)
    for name in "z", "ä", b"\xff not UTF-8", "a":
        ordered[name] = ordered.attrs[name] = 1
    ordered["up"], f["twin"] = f["/"], ordered["z"]
    f["soft"], f["out"] = h5py.SoftLink("nowhere"), h5py.ExternalLink("other.h5", "/x")
    f.create_group("/".join("d" * 1200))


def committed_types(f):
    f["type"], f["unlinked"] = RECORD, np.dtype("u2")
    f["type"].attrs.create("own", np.zeros((), RECORD), dtype=f["type"])
    f["unlinked"].attrs["note"] = "kept"
    f.create_dataset("a user", (2,), f["type"])
    f.create_dataset("other", (2,), f["unlinked"])
    f.attrs.create("third", 3, dtype=f["unlinked"])
    del f["unlinked"]


def layouts(f):
    data = np.random.default_rng(0).integers(0, 999, (300, 70))
    for name, options in {
        "gzip": {"compression": 9, "shuffle": True, "fletcher32": True},
        "lzf": {"compression": "lzf", "maxshape": (None, 80)},
        "szip": {"compression": "szip"},
        "scaled": {"scaleoffset": 0},
        "tiny chunks": {"chunks": (1, 7)},
    }.items():
        f.create_dataset(name, data=data, **options)
    noise = np.random.default_rng(0).random(5050, "f4") * 30_000
    f.create_dataset("lossy again", data=noise, scaleoffset=3, chunks=(100,))
    images = f.create_dataset("images", (60,), h5py.vlen_dtype("i8"))
    images[:] = data.ravel() + np.arange(60)[:, None]
    f.create_dataset("lossy", data=data / 7, scaleoffset=2)
    rows = np.arange(3000 * 2500, dtype="u1").reshape(3000, 2500)
    f.create_dataset("huge chunks", data=rows, chunks=(2900, 2100), compression=1)
    f.create_dataset("sparse", (900, 900), "f4", chunks=(9, 9), fillvalue=-1)[500, 3:40] = 2
    f.create_dataset("never", (4,), "f4", fillvalue=3, fill_time="never")
    f.attrs["large"] = np.arange(50_000)
    h5a.create(f.id, b"growing", h5t.STD_I8LE, h5s.create_simple((2,), (5,)))


WRITERS = fixed_types, odd_types, variable_types, references, links, committed_types, layouts
