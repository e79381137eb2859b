"""Virtual datasets, and the search for linked containers. Most tests run on h5py too."""

import contextlib
import os
import pickle
import posixpath
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import h5d, h5s, h5t

from crail import h5
from crail.hdf5.transfer.exporting import export_file
from crail.hdf5.transfer.importing import import_file
from crail.hdf5.transfer.transfers import Progress
from tests.process.hdf5.h5same import compare

UNLIMITED = h5.UNLIMITED


@pytest.fixture
def folder(path):
    return posixpath.dirname(path)


@pytest.fixture
def here(fs, folder):
    """Opens a container in the test's directory."""
    return lambda name, mode="r": h5.File(f"{folder}/{name}", mode, client=fs)


@pytest.fixture
def local(tmp_path):
    def opened(name, mode="r"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return h5py.File(tmp_path / name, mode)

    return opened


@pytest.fixture
def agree(here, local, folder, tmp_path):
    """Runs a script on both, with the directory that holds its files, and returns its result."""

    def run(script):
        theirs, ours = script(local, str(tmp_path)), script(here, folder)
        np.testing.assert_equal(ours, theirs)
        return ours

    return run


def whole(file, shape, name="data"):
    return h5.VirtualSource(file, name, shape=shape)


def test_sources_in_the_same_container_in_others_and_absent(agree):
    def script(opened, folder):
        with opened("a.h5", "w") as f:
            f["data"] = np.array([1.5, -7, 300], ">f8")
        with opened("master.h5", "w") as f:
            f["own"], f["link"] = np.array([4, 5, 6], "u1"), h5.ExternalLink("a.h5", "data")
            layout = h5.VirtualLayout((7, 3), "u1")
            layout[0] = whole("a.h5", (3,))
            layout[1] = h5.VirtualSource(f["own"])
            layout[2] = whole("/old/place/a.h5", (3,))
            layout[3] = whole("absent.h5", (3,))
            layout[4] = whole("a.h5", (3,), "absent")
            layout[5] = whole(".", (3,), "link")
            made = f.create_virtual_dataset("deep/v", layout, fillvalue=9)
            before = made[...]
            with f.build_virtual_dataset("nested", (3,), "f4") as outer:
                outer[:] = h5.VirtualSource(made)[:3, 0]
        with opened("master.h5") as f:
            v, into = f["deep/v"], np.zeros((2, 3), "u1")
            v.read_direct(into, np.s_[1:3])
            sources = [(s.file_name, s.dset_name, s.vspace.shape) for s in v.virtual_sources()]
            facts = v.is_virtual, f["own"].is_virtual, v.chunks, v.maxshape, v.fillvalue
            return before, v[...], v.astype("f4")[:], into, f["nested"][:], sources, facts

    assert agree(script)[1][:4].tolist() == [[1, 0, 255], [4, 5, 6], [1, 0, 255], [9, 9, 9]]


def random_index(rng, shape):
    """One of everything that h5py takes, with at least one element."""
    index, has_list = [], False
    for size in shape:
        first = rng.randrange(size)
        choice = rng.randrange(6)
        if choice == 0:
            index.append(first)
        elif choice == 1 and not has_list:
            has_list = True
            index.append(sorted(rng.sample(range(size), rng.randint(1, size))))
        elif choice == 2:
            index.append(slice(None))
        else:
            index.append(slice(first, rng.randint(first + 1, size), rng.randint(1, 3)))
    return tuple(index)


def random_space(rng, shape):
    space = h5s.create_simple(shape)
    if rng.random() < 0.85:
        space.select_none()
        for _ in range(rng.choice([1, 1, 1, 2])):
            slabs = []
            for size in shape:
                start = rng.randrange(size)
                block = rng.randint(1, min(size - start, 3))
                stride = block + rng.randrange(3)
                slabs.append(
                    (start, rng.randint(1, (size - start - block) // stride + 1), stride, block)
                )
            space.select_hyperslab(*zip(*slabs, strict=True), op=h5s.SELECT_OR)
    return space


def test_random_mappings_read_and_write_as_in_h5py(agree):
    def script(opened, _):
        rng, seen = random.Random(1), []
        with opened("master.h5", "w") as f:
            for number in range(60):
                shape = tuple(rng.randint(1, 7) for _ in range(rng.randint(1, 3)))
                layout, virtual = h5.VirtualLayout(shape, "i4"), random_space(rng, shape)
                selected = None
                while not selected or selected.get_select_npoints() != virtual.get_select_npoints():
                    sizes = rng.choice([shape, shape[::-1], (12, 2, 5), (int(np.prod(shape)),)])
                    selected = random_space(rng, sizes)
                source = f[f"s{number}"] = np.arange(np.prod(sizes), dtype="i4").reshape(sizes)
                layout.dcpl.set_virtual(virtual, b".", b"s%d" % number, selected)
                v = f.create_virtual_dataset(f"v{number}", layout, fillvalue=-1)
                values = v[...]
                for _ in range(8):
                    index = random_index(rng, shape)
                    seen.append(v[index])
                    if (seen[-1] >= 0).all():
                        v[index] = seen[-1] + source.size
                seen += values, f[f"s{number}"][...]
                # libhdf5 cannot take a mask here, so numpy is the judge.
                mask = np.random.default_rng(number).random(shape) < 0.5
                if isinstance(v, h5.Dataset):
                    np.testing.assert_array_equal(v[mask], v[...][mask])
        return seen

    agree(script)


def test_an_unlimited_dataset_grows_with_its_interleaved_writers(agree):
    def script(opened, _):
        layout, seen = h5.VirtualLayout((3, 2), "i4", maxshape=(None, 2)), []
        for rank in range(3):
            source = h5.VirtualSource(f"{rank}.h5", "data", shape=(1, 2), maxshape=(None, 2))
            layout[rank:UNLIMITED:3] = source[:UNLIMITED]
        with opened("master.h5", "w") as f:
            f.create_virtual_dataset("v", layout, fillvalue=-1)
        for rank, frames in (1, 0), (0, 2), (1, 4), (2, 1), (1, 1):
            with opened(f"{rank}.h5", "w") as f:
                f["data"] = np.arange(2 * frames).reshape(-1, 2) + 100 * rank
            with opened("master.h5") as f:
                seen.append((f["v"].shape, f["v"].maxshape, f["v"][...], f["v"][1::2, 1]))
        return seen

    assert [shape[0] for shape, *_ in agree(script)] == [0, 4, 11, 11, 4]


def numbered(file, dataset, block=2):
    """Gives each `block` frames a source of their own, with a gap of one frame after them."""
    layout = h5.VirtualLayout((0, 3), "i4", maxshape=(None, 3))
    space = h5s.create_simple((0, 3), (UNLIMITED, 3))
    space.select_hyperslab((1, 0), (UNLIMITED, 1), (block + 1, 1), (block, 3))
    layout.dcpl.set_virtual(space, file, dataset, h5s.create_simple((block, 3)))
    return layout


def test_numbered_sources_count_up_to_the_first_that_is_absent(agree):
    def script(opened, _):
        seen = []
        with opened("master.h5", "w") as f:
            f.create_virtual_dataset("files", numbered(b"100%%_%b.h5", b"data"), fillvalue=-1)
            f.create_virtual_dataset("own", numbered(b".", b"part%b"), fillvalue=-1)
        for number in 1, 0, 3, 2:
            values = np.arange(6).reshape(2, 3) + 10 * number
            with opened(f"100%_{number}.h5", "w") as f, opened("master.h5", "a") as master:
                f["data"] = master[f"part{number}"] = values
            with opened("master.h5") as f:
                seen.append((f["files"][...], f["own"][...], f["files"][2::2] if seen else 0))
        return seen

    assert [len(files) for files, *_ in agree(script)] == [0, 6, 6, 12]


def test_a_detectors_files_import_read_and_export(fs, folder, here, local, tmp_path):
    for number in range(3):
        with local(f"data_{number}.h5", "w") as f:
            f["data"] = np.arange(6).reshape(2, 3) + 10 * number
    with local("master.h5", "w") as f:
        f["absent"], f["words"] = h5py.ExternalLink("absent.h5", "data"), ["a", "bc"]
        f.create_virtual_dataset("numbered", numbered(b"data_%b.h5", b"data"), fillvalue=-1)
        layout = h5py.VirtualLayout((4, 3), "i2", maxshape=(None, 3))
        layout[[0, 1, 3], :2] = whole("data_2.h5", (2, 3))
        layout[2] = whole(".", (3,), "absent")
        layout[:UNLIMITED, 2] = whole("data_1.h5", (2, 3))[:UNLIMITED, 1]
        f.create_virtual_dataset("mixed", layout).attrs["units"] = "counts"
        with f.build_virtual_dataset("text", (3,), h5py.string_dtype()) as layout:
            layout[1:] = h5py.VirtualSource(f["words"])
        with f.build_virtual_dataset("unmapped", (2,), "f4"):
            pass
    for source in sorted(tmp_path.iterdir()):
        import_file(fs, source, f"{folder}/{source.name}", Progress())
    with here("master.h5") as ours, local("master.h5") as theirs:
        for name in "numbered", "mixed", "text", "unmapped":
            np.testing.assert_array_equal(ours[name][...], theirs[name][...], strict=True)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours["mixed"])), theirs["mixed"])
        export_file(ours, tmp_path / "out.h5", Progress())
    assert compare(tmp_path / "master.h5", tmp_path / "out.h5") == []


def test_an_import_opens_no_file_that_a_mapping_names(fs, path, local, opened, tmp_path):
    os.mkfifo(tmp_path / "0.h5")
    with local("master.h5", "w") as f:
        layout, space = numbered(b"%b.h5", b"data"), h5s.create_simple((0, 3), (UNLIMITED, 3))
        h5d.create(f.id, b"v", h5t.STD_I32LE, space, dcpl=layout.dcpl)
    import_file(fs, tmp_path / "master.h5", path, Progress())
    with opened() as f:
        assert f["v"].shape == (0, 3)


def write_master(opened):
    with opened("master.h5", "w") as f:
        f["link"] = h5.ExternalLink("data.h5", "data")
        for name, source in ("v", whole("data.h5", (2,))), ("linked", whole(".", (2,), "link")):
            with f.build_virtual_dataset(name, (2,), "i8", fillvalue=-1) as layout:
                layout[:] = source


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_link_leads_to_what_this_process_last_committed(here, local, mode):
    for opened in local, here:
        with opened("master.h5", "w") as master, opened("data.h5", "w") as target:
            master["link"], target["data"] = h5py.ExternalLink("data.h5", "/data"), [0]
        with opened("master.h5", mode) as master:
            for value in 1, 2, 3:
                with opened("data.h5", "a") as target:
                    target["data"][0] = value
                assert master["link"][0] == value


def test_another_processs_writes_show_after_a_refresh_in_pickles_too(hdf5_cluster, folder, here):
    def store(value):
        code = f"from crail import h5; h5.File('{folder}/data.h5', 'w')['data'] = [{value}] * 2"
        environment = os.environ | hdf5_cluster.environment
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)

    def sent(f):
        root, v = pickle.loads(pickle.dumps((f["/"], f["v"])))
        held.extend([root, v])  # As a worker does that has an earlier task's graph.
        return root["v"][0], v[0]

    write_master(here)
    store(1)
    with here("master.h5") as master:
        held = []
        assert (master["v"][0], sent(master)) == (1, (1, 1))
        store(2)
        assert master["v"][0] == 1
        with here("master.h5") as other:
            assert sent(other) == (2, 2)
        master["v"].refresh()
        assert (master["v"][0], sent(master)) == (2, (2, 2))


@pytest.mark.parametrize("name", ["v", "linked"])
def test_what_this_process_writes_to_a_source_shows_at_once(agree, name):
    def script(opened, _):
        write_master(opened)
        with opened("data.h5", "w") as source, opened("master.h5", "a") as master:
            source["data"] = [1, 2]
            seen = [master[name][:]]
            source.flush()
            master[name][0] = 7
            source["data"][1] = 8
            seen += master[name][:], source["data"][:]
        for mode in "r", "a":
            with opened("master.h5", mode) as master:
                for value in 3, 4:
                    with opened("data.h5", "w") as source:
                        source["data"] = [value] * 2
                    seen.append(master[name][:])
        return seen

    assert [each[0] for each in agree(script)] == [1, 7, 7, 3, 4, 3, 4]


@pytest.mark.parametrize("last", [("u1", 9), (h5py.string_dtype(), b"text")], ids=["plain", "vlen"])
def test_a_write_of_records_touches_no_other_field_of_the_source(opened, last):
    stored = [("id", "i4"), ("at", [("x", "f8"), ("y", "f8")]), ("last", last[0])]
    with opened("w") as f:
        f["data"] = np.array([(1, (2.5, 3.5), last[1])] * 4, stored)
        with f.build_virtual_dataset("v", (4,), [("at", [("x", "i2")]), ("id", "i8")]) as layout:
            layout[:] = h5.VirtualSource(f["data"])
        f["v"][0] = (7,), 8
        f["v"]["id", 1:3] = 6
        changed = [(8, (7, 3.5)), (6, (2.5, 3.5)), (6, (2.5, 3.5)), (1, (2.5, 3.5))]
        assert f["data"][:].tolist() == [(*each, last[1]) for each in changed]


def test_a_transaction_keeps_its_writes_to_a_source_to_itself(here):
    write_master(here)
    with here("data.h5", "w") as source, here("master.h5", "a") as master:
        source["data"] = [1, 2]
        with source.transaction(), ThreadPoolExecutor() as pool:
            source["data"][1] = 3
            assert master["v"][1] == 3
            assert pool.submit(lambda: master["v"][1]).result() == 2
        with contextlib.suppress(EOFError), master.transaction():
            master["v"][0] = 9
            assert master["v"][:].tolist() == [9, 3]
            raise EOFError
        assert master["v"][:].tolist() == source["data"][:].tolist() == [1, 3]


def test_a_refresh_notices_a_source_that_was_replaced_or_removed(fs, folder, here):
    with here("master.h5", "w") as f, f.build_virtual_dataset("v", (1,), "i4") as layout:
        layout[:] = whole("data.h5", (1,))
    with here("master.h5") as master:
        for value in 1, 2:
            with here("data.h5", "w") as f:
                f["data"] = [value]
            master.refresh()
            assert master["v"][0] == value
            fs.remove(f"{folder}/data.h5", recursive=True)
        master.refresh()
        assert master["v"][0] == 0


def test_a_mapping_within_a_container_grows_at_once_and_outlasts_a_rename(fs, folder, here):
    with here("old.h5", "w") as f:
        source = f.create_dataset("data", data=[[1, 2]], maxshape=(None, 2), fillvalue=-1)
        with f.build_virtual_dataset("v", (1,), "i8", maxshape=(None,)) as layout:
            layout[:UNLIMITED] = h5.VirtualSource(source)[:UNLIMITED, 1]
        source.resize(2, axis=0)
        assert f["v"][:].tolist() == [2, -1]
        with pytest.raises(TypeError, match="no other argument"):
            h5.VirtualSource(source, shape=(1,))
    fs.rename(f"{folder}/old.h5", f"{folder}/new.h5")
    with here("new.h5") as f:
        assert f["v"][:].tolist() == [2, -1]


def test_h5pys_own_tests_of_virtual_datasets_pass(make_hdf5_cluster):
    tests = Path(h5py.__file__).with_name("tests") / "test_vds"
    files = tests / "test_highlevel_vds.py", tests / "test_virtual_source.py"
    # These rename or copy local files, or use a driver. The test above does the same in the store.
    others = "not (test_relative_vds or test_unlimited_axis or test_extra_args)"
    options = "-c", os.devnull, "-p", "no:cacheprovider", "-p", "tests.process.hdf5.as_h5py"
    environment = make_hdf5_cluster(capacity="512Mi").environment
    subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", others, *files],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        check=True,
    )


def test_a_write_reaches_other_containers_and_a_refused_one_changes_nothing(here):
    with here("data.h5", "w") as f:
        f["data"] = [1, 2]
    with here("master.h5", "w") as f:
        with f.build_virtual_dataset("v", (3,), "f8") as layout:
            layout[:2] = whole("data.h5", (2,))
        assert f["v"][0] == 1
        with pytest.raises(OSError, match="no source, so nothing was written"):
            f["v"][:] = 7
        f["v"][1] = 5
        f.copy("v", "copy")
        assert f["copy"][:].tolist() == [1, 5, 0]
    with here("data.h5") as f, here("master.h5") as master:
        assert f["data"][:].tolist() == [1, 5]
        with pytest.raises(OSError, match="reading only"):
            master["v"][0] = 0


@pytest.mark.parametrize(
    ("file", "name", "cause"),
    [
        (".", "short", r"'short' of '\.' has shape \(1,\), for 2 mapped"),
        (".", "/", "is a group"),
        (".", "v", "leads into a loop"),
        ("plain.h5", "data", "crail h5 import"),
        (".", "link", "crail h5 import"),
    ],
)
def test_a_source_that_does_not_fit_is_an_error_and_not_fill(fs, folder, opened, file, name, cause):
    fs.put(f"{folder}/plain.h5", b"\x89HDF")
    with opened("w") as f:
        f["short"], f["link"] = [1], h5.ExternalLink("plain.h5", "data")
        with f.build_virtual_dataset("v", (2,), "i4") as layout:
            layout[:] = whole(file, (2,), name)
        with pytest.raises(OSError, match=cause):
            f["v"][:]


@pytest.mark.parametrize("name", ["/old/x.h5", "x.h5", "sub/x.h5", "{}/whole/x.h5"])
def test_links_and_sources_are_looked_for_in_libhdf5s_order(agree, monkeypatch, name):
    def script(opened, top):
        for variable in "HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX":
            monkeypatch.setenv(variable, f"{top}/first:{top}/second")
        with opened("scan/master.h5", "w") as f:
            f["link"] = h5.ExternalLink(name.format(top), "data")
            with f.build_virtual_dataset("v", (1,), "i8", fillvalue=-1) as layout:
                layout[:] = whole(name.format(top), (1,))
        seen = []
        places = "scan", "scan/sub", "second", "second/sub", "first", "whole"
        for number, place in enumerate(places):
            with opened(f"{place}/x.h5", "w") as f:
                f["data"] = [number]
            with opened("scan/master.h5") as f:
                seen.append((f.get("link", [-1])[0], f["v"][0]))
        return seen

    assert len(set(agree(script))) > 1
