"""Datatype commit, open and close. Each fault of HDF5's IOD plugin has a test here."""

import errno
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from crail import h5
from crail.hdf5.api.servers import servers_of
from crail.hdf5.container import calls
from crail.hdf5.iod.records import HEADERS

PARTICLE = np.dtype([("x", "f4"), ("id", ">i8"), ("flag", "u1")], align=True)
DTYPES = {
    "big": np.dtype(">u2"),
    "half": np.dtype("f2"),
    "long": np.dtype(np.longdouble),
    "complex": np.dtype(">c16"),
    "bool": np.dtype(bool),
    "padded": PARTICLE,
    "enum": h5py.enum_dtype({"off": 0, "on": 7}, ">i2"),
    "array": np.dtype(("<f8", (2, 3))),
    "opaque": np.dtype("V5"),
    "time": h5py.opaque_dtype("M8[s]"),
    "fixed": h5py.string_dtype("utf-8", 9),
    "text": h5py.string_dtype("ascii"),
    "ragged": h5py.vlen_dtype(PARTICLE),
    "pointers": np.dtype([("to", h5py.ref_dtype), ("part", h5py.regionref_dtype)]),
}


def objects_in(file):
    rows = file._session.workspace.pending.source.scan(b"")
    return sum(key[16:] == HEADERS.tag for key, _ in rows)


def test_the_exact_type_comes_back_after_every_server_is_killed(make_hdf5_cluster, tmp_path):
    cluster = make_hdf5_cluster()
    server, fs = cluster.objectservers[0], cluster.connect()
    with h5.File("/types.h5", "w", client=fs) as f:
        f.update(DTYPES)
    for member in server, cluster.namenode, *cluster.datanodes:
        member.restart()
    with h5.File("/types.h5", client=fs) as f, h5py.File(tmp_path / "types.h5", "w") as local:
        local.update(DTYPES)
        for name in DTYPES:
            assert f[name].id.get_type() == local[name].id
            assert (f[name].dtype, f[name].dtype.metadata) == (
                local[name].dtype,
                local[name].dtype.metadata,
            )


def test_a_committed_type_is_its_own_object_with_attributes(opened):
    with opened("w") as f:
        f["types/particle"] = PARTICLE
        particle = f["types/particle"]
        assert isinstance(particle, h5.Datatype)
        assert particle != particle.parent == f["types"]
        particle.attrs["unit"] = "nm"
    with opened() as f:
        assert dict(f["types/particle"].attrs) == {"unit": "nm"}
        assert not f["types"].attrs


def test_a_type_lives_for_as_long_as_a_link_or_a_user_does(opened):
    with opened("w") as f:
        f["particle"] = PARTICLE
        f.create_dataset("data", (2,), f["particle"])
        f.attrs.create("first", (1, 2, 3), dtype=f["particle"])
        for name, owner, left in ("particle", f, 3), ("data", f, 2), ("first", f.attrs, 1):
            del owner[name]
            f.flush()
            assert objects_in(f) == left


def test_a_type_is_seen_only_in_versions_that_have_it(opened):
    with opened("w") as writer, opened() as reader:
        writer["particle"] = PARTICLE
        reader.refresh()
        assert "particle" not in reader
        writer.flush()
        assert "particle" not in reader
        reader.refresh()
        assert reader["particle"].dtype == PARTICLE


def test_a_duplicate_name_and_a_group_opened_as_a_type_are_refused(opened):
    with opened("w") as f:
        f["particle"] = PARTICLE
        with pytest.raises(OSError, match=r"'particle'.*already exists"):
            f["particle"] = np.dtype("i4")
        with pytest.raises(ValueError, match="not the id of a datatype"):
            h5.Datatype(f.create_group("group").id)
        with pytest.raises(ValueError, match="parent is a datatype"):
            f["particle/below"] = PARTICLE
        assert f["particle"].dtype == PARTICLE


def test_a_failure_half_way_leaves_no_orphans(opened):
    with opened("w") as f:
        f["kept"] = PARTICLE
        with pytest.raises(TypeError):
            f["unicode"] = np.dtype("U3")
        with pytest.raises(ValueError, match="already exists"):
            f.create_dataset("kept", data=[1])
        f.create_dataset(None, data=[1])
        f.flush()
        assert objects_in(f) == 2


def test_closing_an_unknown_handle_is_an_error(fs, path, opened):
    opened("w").close()
    with pytest.raises(OSError, match="no longer open") as raised:
        servers_of(fs).call(path, calls.close_container, path, "0" * 24)
    assert raised.value.errno == errno.ESTALE


def test_each_error_has_its_own_cause(fs, path, opened):
    with pytest.raises(FileNotFoundError, match="No such container"):
        opened("r+")
    with opened("x") as f:
        f["loop"] = h5.SoftLink("/loop")
        with pytest.raises(KeyError, match="over 16 links"):
            f["loop"]
    with pytest.raises(FileExistsError):
        opened("x")
    with pytest.raises(FileNotFoundError, match="no snapshot named 'best'"):
        opened(version="best")
    with pytest.raises(FileNotFoundError, match="no version 9; the newest is 1"):
        opened(version=9)
    with opened() as f, pytest.raises(OSError, match="reading only"):
        f["particle"] = PARTICLE
    fs.put(f"{path}.txt/data/notes", b"mine")
    for other in f"{path}.txt", f"{path}.txt/data/notes":
        with pytest.raises(OSError, match="not an HDF5 container"):
            h5.File(other, "w", client=fs)
    assert fs.listdir(f"{path}.txt") == ["data"]


def test_a_collective_commit_makes_one_object(opened):
    def peer(rank):
        with opened("a") as f, f.transaction("types", peers=4, rank=rank):
            f["particle"] = PARTICLE
            f.create_dataset(f"rank{rank}", (1,), f["particle"]).attrs["type"] = f["particle"].ref

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(peer, range(4)))
    with opened() as f:
        assert (f.version, objects_in(f)) == (1, 6)
        assert {f[f[f"rank{rank}"].attrs["type"]] for rank in range(4)} == {f["particle"]}
