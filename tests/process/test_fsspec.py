"""The crail:// protocol, by itself and under the libraries that use it."""

import asyncio
import contextlib
import errno
import gc
import gzip
import io
import os
import pickle
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import PurePosixPath

import fsspec
import pytest

from crail.rpc import client as rpc
from tests.cluster import Cluster
from tests.data import noise, raises_errno

DATA = noise(300_000)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(block_size="64Ki") as cluster:
        yield cluster


@pytest.fixture
def fs(cluster, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    fs = fsspec.filesystem("crail")
    yield fs
    fs.rm(fs.ls("/", detail=False), recursive=True)


@pytest.fixture
def calls(monkeypatch):
    """The names of the calls that the NameNode answers, pipelined or not."""
    made, call = [], rpc.result_of

    def counted(what, reply):
        made.append(what.name)
        return call(what, reply)

    monkeypatch.setattr(rpc, "result_of", counted)
    return made


def test_spellings_of_one_file(fs, cluster):
    fs.pipe("/d/a b%20#?é", b"x")
    for start in "crail:///d", "crail:/d", f"{cluster.url}/d", "crail:////e/..//d/.":
        assert fs.cat(f"{start}/a b%20#?é") == b"x"
    assert fs.cat(PurePosixPath("d/a b%20#?é")) == b"x"
    with fsspec.open("crail://d/a b%20#?é") as file:  # As Hugging Face's libraries write it.
        assert file.read() == b"x"
    for open_ in fsspec.open, fs.open:
        with pytest.raises(ValueError, match="write crail:///portless for a path"):
            open_("crail://portless/a", "wb")


def test_a_url_or_a_new_environment_names_another_cluster(fs, cluster, make_cluster, monkeypatch):
    other = make_cluster(datanodes=0)
    other.connect().put("/which", b"other")
    fs.pipe("/which", b"default")
    named, path = fsspec.url_to_fs(f"{other.url}/which", token=other.token, timeout=0.5)
    assert named.cat(path) == named.cat(f"{other.url}/which") == b"other"
    assert named.unstrip_protocol(path) == f"{other.url}/which"
    with monkeypatch.context() as patch:
        for name, value in other.environment.items():
            patch.setenv(name, value)
        assert fsspec.filesystem("crail").cat("/which") == b"other"

    with monkeypatch.context() as patch:
        patch.delenv("CRAIL_TOKEN")
        assert fsspec.filesystem("crail", token=cluster.token).exists("/which")
        patch.setenv("CRAIL_URL", other.url)
        with pytest.raises(PermissionError):
            fsspec.filesystem("crail", token=cluster.token)
    for act in fs.rm, fs.cat, fs.touch, lambda url: fs.copy("/which", url):
        with pytest.raises(ValueError, match="this connection is to"):
            act(f"{other.url}/which")
    assert fs.cat("/which") == b"default"

    other.namenode.pause()
    for ask in named.exists, named.isfile, named.isdir, named.find, lambda p: list(named.walk(p)):
        with pytest.raises(TimeoutError):
            ask("/which")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_path_that_comes_back_leads_to_the_same_cluster(fs, make_cluster, host):
    import pandas

    other = make_cluster(datanodes=0, host=f"[{host}]" if ":" in host else host)
    url, options = other.url.replace("::1", "0:0:0:0:0:0:0:1"), {"token": other.token}
    fs.pipe("/d/x", b"default")
    named, top = fsspec.url_to_fs(f"{url}/d", **options)
    named.pipe(f"{top}/x", b"named")
    names = [
        *named.ls(top, detail=False),
        *named.find(top),
        *named.glob(f"{top}/*"),
        *(info["name"] for info in named.glob(f"{url}/**/x", detail=True).values()),
        *(f"{path}/{name}" for path, _, names in named.walk(top) for name in names),
        *named.cat([f"{url}/d/x"]),
        named.info(f"{url}/d/x")["name"],
        f"{named._parent(top)}/d/x",
    ]
    assert names == [f"{top}/x"] * 8
    assert fsspec.url_to_fs(f"crail://{top}/x", **options)[0].cat(f"{top}/x") == b"named"
    assert named.find("/d") == ["/d/x"]
    named.copy(top, f"{url}/copy", recursive=True)
    named.mv(f"{url}/copy/*", f"{url}/moved/")
    named.rm(top, recursive=True)
    assert (named.find("/"), fs.find("/")) == (["/moved/x"], ["/d/x"])
    if ":" not in host:
        frame = pandas.DataFrame({"n": [1, 2], "part": ["a", "b"]})
        frame.to_parquet(f"{url}/t", partition_cols=["part"], storage_options=options)
        assert list(pandas.read_parquet(f"{url}/t", storage_options=options).n) == [1, 2]


def test_a_universal_path_stays_in_its_cluster(fs, make_cluster):
    import upath.registry

    from crail.integrations.upath import CrailPath

    upath.registry.register_implementation("crail", CrailPath, clobber=True)
    other = make_cluster(datanodes=0)
    top = upath.UPath(f"{other.url}/d", token=other.token)
    (top / "x").write_text("named")
    for path in *top.iterdir(), *top.glob("*"), top / "/d/x", top.parent / "d" / "x":
        assert (str(path), path.is_absolute()) == (f"{other.url}/d/x", True)
        assert path.read_text() == "named"
    relative = (top / "x").relative_to(top)
    assert (str(relative), relative.is_absolute()) == ("x", False)
    assert not upath.UPath("crail:///d/x").exists()


def test_ranges_are_slices(fs, calls):
    files = {"/big": DATA, "/small": DATA[:100]}
    fs.pipe(files)
    bounds = [None, 0, 7, 65_536, 200_001, 400_000, -9, -400_000]
    asked = [(path, start, end) for start in bounds for end in bounds for path in files]
    expected = [files[path][start:end] for path, start, end in asked]
    assert [fs.cat_file(*each) for each in asked] == expected
    calls.clear()
    assert fs.cat_ranges(*map(list, zip(*asked, strict=True))) == expected
    assert len(calls) == 2

    found, missing = fs.cat_ranges(["/big", "/missing"], 1, 3)
    assert (found, type(missing)) == (DATA[1:3], FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        fs.cat_ranges(["/missing"], 1, 3, on_error="raise")


def test_round_trips_go_by_the_page_and_not_by_the_file(fs, calls):
    files = {f"/many/{n:04}.txt": b"%d" % n for n in range(3000)}
    sizes = [len(data) for data in files.values()]
    for action, expected, most in [
        (lambda: fs.pipe(files), None, 12),
        (lambda: fs.cat(list(files)), files, 3),
        (lambda: fs.cat("/many", recursive=True), files, 7),
        (lambda: [info["size"] for info in fs.ls("/many")], sizes, 3),
        (lambda: fs.sizes(list(files)), sizes, 3),
        (lambda: fs.find("/many"), list(files), 4),
        (lambda: fs.glob("/many/*.txt"), list(files), 4),
        (lambda: fs.du("/many"), sum(sizes), 1),
        (lambda: fs.mv("/many", "/moved", recursive=True), None, 2),
        (lambda: fs.rm("/moved", recursive=True), None, 1),
    ]:
        calls.clear()
        assert action() == expected
        assert 0 < len(calls) <= most, calls
    assert fs.ls("/") == []


def test_du_and_find_agree_at_every_depth(fs):
    fs.pipe({"/d/a": b"1", "/d/sub/b": b"22", "/d/sub/deep/c": DATA})
    for depth, size in (1, 1), (2, 3), (3, 3 + len(DATA)), (None, 3 + len(DATA)):
        assert fs.du("/d", maxdepth=depth) == fs.du("/d", maxdepth=depth, withdirs=True) == size
        assert sum(fs.sizes(fs.find("/d", maxdepth=depth))) == size
    assert fs.du("/d/sub", total=False) == {"/d/sub/b": 2, "/d/sub/deep/c": len(DATA)}
    assert [fs.du(path) for path in ("/d/a", "/missing", "/d/a/below-a-file")] == [1, 0, 0]


def test_cat_gives_each_file_its_own_error(fs):
    fs.pipe({"/d/a": b"a", "/d/empty": b""})
    paths = ["/d/a", "/d/empty", "/d/none", "/d"]
    assert fs.cat(paths, on_error="omit") == {"/d/a": b"a", "/d/empty": b""}
    kinds = [type(value) for value in fs.cat(paths, on_error="return").values()]
    assert kinds == [bytes, bytes, FileNotFoundError, IsADirectoryError]
    for missing in paths[:3], "/d/*.csv", "/d/none":
        with pytest.raises(FileNotFoundError):
            fs.cat(missing)
    with pytest.raises(FileNotFoundError):
        fs.open("/d/none")


def test_a_name_that_exists_is_not_a_pattern(fs):
    fs.pipe({"/x[1]": b"literal", "/x1": b"other"})
    assert fs.cat("/x[1]") == b"literal"
    fs.mv("/x[1]", "/x*")
    fs.rm("/x*")
    assert fs.find("/") == ["/x1"]


def test_brackets_alone_make_no_pattern(fs):
    import zarr

    fs.pipe(files := {"/run1/a": b"1", "/run1/b/c": b"2"})
    for act in [
        fs.cat,
        lambda path: fs.cat(path, recursive=True),
        lambda path: fs.mv(path, "/moved"),
        lambda path: fs.rm(path, recursive=True),
        lambda path: fs.rm(path, recursive=True, maxdepth=5),
    ]:
        with pytest.raises(FileNotFoundError):
            act("/run[1]")
    zarr.open_array("crail:///run[1]", mode="w", shape=(2,), dtype="i1")
    assert list(fs.cat("/run[1]/*")) == ["/run[1]/zarr.json"]
    fs.rm("/run[1]", recursive=True, maxdepth=1)
    assert fs.cat("/", recursive=True) == files
    assert list(fs.cat("/run1/[a]*")) == ["/run1/a"]


@pytest.mark.parametrize("awaited", [False, True])
def test_a_name_with_brackets_is_found_and_copied_as_itself(fs, tmp_path, awaited):
    def call(method, *arguments, **options):
        if not awaited:
            return getattr(fs, method)(*arguments, **options)
        other = fsspec.filesystem("crail", asynchronous=True)
        return asyncio.run(getattr(other, f"_{method}")(*arguments, **options))

    fs.pipe({"/run[1]/x[1]": b"right", "/run[1]/x1": b"too", "/run1/x1": b"wrong"})
    assert call("glob", "/run[1]/x[1]") == ["/run[1]/x[1]"]
    assert call("glob", "/run[1]/x[0-9]") == ["/run[1]/x1"]
    assert call("glob", "/run[0-9]/*") == ["/run1/x1"]
    call("get", "/run[1]", str(tmp_path), recursive=True)
    (tmp_path / "run1").write_bytes(b"wrong")
    call("put", str(tmp_path / "run[1]"), "/out/put", recursive=True)
    call("copy", "/run[1]", "/out/", recursive=True)
    call("copy", "/run[1]/x[1]", "/out/one")
    assert fs.cat("/out", recursive=True) == {"/out/one": b"right"} | {
        f"/out/{top}/{name}": data
        for top in ("put", "run[1]")
        for name, data in (("x[1]", b"right"), ("x1", b"too"))
    }


def test_a_directory_can_take_the_place_of_another(fs):
    for version in b"1", b"2":
        fs.pipe({"/staging/same": version, f"/staging/only-{version.decode()}": b""})
        fs.rename("/staging", "/table", replace=True)
    assert fs.cat("/", recursive=True) == {"/table/only-2": b"", "/table/same": b"2"}


def test_directories_and_moves(fs):
    fs.pipe({"/a/1.txt": b"1", "/a/2.txt": b"2", "/a/b/1.txt": b"3"})
    with pytest.raises(FileExistsError):
        fs.mkdir("/a")
    with pytest.raises(FileNotFoundError):
        fs.mkdir("/no/parent", create_parents=False)
    with pytest.raises(NotADirectoryError):
        fs.rmdir("/a/1.txt")
    with pytest.raises(OSError, match="not empty"):
        fs.rm("/a")
    with pytest.raises(ValueError, match="same name"):
        fs.mv(["/a/1.txt", "/a/b/1.txt"], "/c")
    fs.mv("/a/*.txt", "/c")
    fs.mv("/a/b", "/c", recursive=True)
    fs.mv("/c", "/c", recursive=True)
    assert fs.find("/") == ["/c/1.txt", "/c/2.txt", "/c/b/1.txt"]


@pytest.mark.parametrize("pattern", ["/a/**", "/a/*", "/a/**/*.txt"])
def test_a_pattern_moves_files_to_where_it_would_copy_them(fs, pattern):
    files = {"1.txt": b"1", "b/1.txt": b"2", "b/c/2.txt": b"3"}
    fs.pipe({f"/a/{name}": data for name, data in files.items()})
    fs.copy(pattern, "/copied/", recursive=True)
    fs.mv(pattern, "/moved/", recursive=True)
    assert fs.cat("/", recursive=True) == {
        f"/{top}/{name}": data for top in ("copied", "moved") for name, data in files.items()
    }


def test_a_move_with_a_depth_loses_nothing(fs):
    fs.pipe({"/a/near": b"1", "/a/b/c/deep": b"2"})
    with pytest.raises(ValueError, match="maxdepth"):
        fs.mv("/a", "/moved", recursive=True, maxdepth=1)
    assert fs.find("/") == ["/a/b/c/deep", "/a/near"]


def test_any_collection_of_paths_will_do(fs):
    fs.pipe(files := {"/a": b"alpha", "/b": b"beta"})
    assert fs.cat(files.keys()) == files
    assert fs.cat_ranges(("/a", "/b"), (0, 1), (2, 3)) == [b"al", b"et"]
    fs.mv(("/a", "/b"), ("/c", "/d"))
    fs.rm({"/c", "/d"})
    assert fs.find("/") == []


@pytest.mark.parametrize("size_later", [0, 10_000])
def test_put_reads_to_the_end_whatever_the_size_was(fs, tmp_path, size_later):
    class Resizing(fsspec.Callback):
        def set_size(self, size):
            os.truncate(tmp_path / "f", size_later)

    (tmp_path / "f").write_bytes(bytes(100))
    fs.put_file(tmp_path / "f", "/f", Resizing())
    assert fs.cat("/f") == bytes(size_later)


def test_of_two_that_create_a_file_the_later_is_told(fs, tmp_path):
    class Rival(fsspec.Callback):
        def relative_update(self, size):
            fs.pipe("/f", b"first")

    (tmp_path / "f").write_bytes(b"second")
    with pytest.raises(FileExistsError):
        fs.put_file(tmp_path / "f", "/f", Rival(), mode="create")
    with pytest.raises(ValueError, match="'overwrite' or 'create'"):
        fs.pipe({"/f": b"third"}, mode="append")
    assert fs.cat("/f") == b"first"


OPENERS = {
    "binary": lambda fs: (fs.open("/f", "wb"), DATA),
    "text": lambda fs: (fs.open("/f", "w"), DATA.hex()),
    "gzip": lambda fs: (fs.open("/f", "wb", compression="gzip"), DATA),
    "bz2 text": lambda fs: (fs.open("/f", "w", compression="bz2"), DATA.hex()),
    "zip": lambda fs: (fs.open("/f", "wb", compression="zip"), DATA),
    "url": lambda fs: (fsspec.open("crail:///f", "wb"), DATA),
    "url gzip text": lambda fs: (fsspec.open("crail:///f", "w", compression="gzip"), DATA.hex()),
}


@pytest.mark.parametrize("name", OPENERS)
def test_a_write_is_whole_or_absent_through_any_wrapper(fs, name):
    fs.pipe("/f", b"old")
    opened, data = OPENERS[name](fs)
    with contextlib.suppress(KeyError), opened as file:
        file.write(data)
        raise KeyError
    assert fs.cat("/f") == b"old"

    with OPENERS[name](fs)[0] as file:
        file.write(data)
    codec = next((word for word in name.split() if word in fsspec.available_compressions()), None)
    with fs.open("/f", "r" if "text" in name else "rb", compression=codec) as file:
        assert file.read() == data


def test_a_write_that_is_meant_is_published_while_an_error_is_handled(fs):
    file = fs.open("/closed", "wb")
    try:
        raise KeyError
    except KeyError:
        file.close()
    with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
        stack.callback(fs.write_text, "/last-words", "it failed")
        raise KeyError
    assert fs.cat("/*") == {"/closed": b"", "/last-words": b"it failed"}


@pytest.mark.parametrize("name", sorted(OPENERS.keys() - {"zip"}))  # zipfile gives its own warning.
def test_a_dropped_file_is_not_published(fs, name):
    def write_and_drop():
        opened, data = OPENERS[name](fs)
        opened.__enter__().write(data)
        del opened
        gc.collect()

    with pytest.warns(RuntimeWarning, match="never closed"):
        write_and_drop()
    assert not fs.exists("/f")


def test_a_dropped_wrapper_leaves_the_closing_to_the_files_owner(fs):
    with fs.open("/f", "wb") as file:
        io.TextIOWrapper(file).write("text")
        assert not fs.exists("/f")
    assert fs.cat("/f") == b"text"


def test_a_transaction_defers_its_files(fs):
    with contextlib.suppress(KeyError), fs.transaction:
        fs.pipe({"/lost": DATA})
        raise KeyError
    with fs.transaction:
        fs.pipe("/a", DATA)
        with fs.open("/b.gz", "wb", compression="infer") as file:
            file.write(b"b")
        assert fs.ls("/") == []
    assert fs.find("/") == ["/a", "/b.gz"]
    assert (fs.cat("/a"), gzip.decompress(fs.cat("/b.gz"))) == (DATA, b"b")


def test_a_transaction_defers_changes_in_place(fs):
    fs.pipe("/f", b"old")
    with fs.transaction:
        with fs.open("/f", "r+b") as file:
            file.write(b"new")
        assert fs.cat("/f") == b"old"
    assert fs.cat("/f") == b"new"


def test_options_reach_the_store(fs):
    fsspec.filesystem("crail", replication=2).pipe("/two", DATA)
    with fs.open("/two", "ab") as file:
        file.write(b"!")
    assert (fs.info("/two")["replication"], fs.cat("/two")) == (2, DATA + b"!")


def test_an_open_file_pickles_as_that_version_and_without_the_token(fs, cluster):
    fs.pipe("/f", DATA)
    with fs.open("/f") as file:
        file.seek(5)
        pickled = pickle.dumps(file)
    assert cluster.token.encode() not in pickled
    assert pickle.loads(pickled).read() == DATA[5:]
    fs.pipe("/f", b"new")
    with raises_errno(errno.ESTALE):
        pickle.loads(pickled)


def test_json_without_the_password_has_no_token(fs, cluster):
    for given in (
        fsspec.filesystem("crail", token=cluster.token),
        type(fs)(cluster.url, cluster.token),
    ):
        assert cluster.token not in (text := given.to_json(include_password=False))
        assert fs.from_json(text).exists("/")


@pytest.fixture
def frame():
    import pandas

    rows = range(30_000)
    return pandas.DataFrame({"n": rows, "x": [n / 8 for n in rows], "part": [n % 3 for n in rows]})


def test_pandas(fs, frame):
    import pandas

    frame.to_csv("crail:///t.csv.gz", index=False)
    assert pandas.read_csv("crail:///t.csv.gz").equals(frame)
    frame.to_parquet("crail:///t.parquet")
    assert pandas.read_parquet("crail:///t.parquet").equals(frame)

    class Unprintable:
        def __str__(self):
            raise KeyError

    broken = frame.assign(last=[*range(len(frame) - 1), Unprintable()])
    with pytest.raises(KeyError):
        broken.to_csv("crail:///t.csv.gz", chunksize=1000)
    assert pandas.read_csv("crail:///t.csv.gz").equals(frame)


@pytest.mark.parametrize("on_a_stack", [False, True])
def test_an_exception_publishes_nothing_through_a_librarys_writer(fs, frame, on_a_stack):
    import pandas.io.common
    import pyarrow.fs
    import pyarrow.parquet

    def archive(kind):
        @contextlib.contextmanager
        def opened():
            with fsspec.open("crail:///f", "wb") as file, kind(file) as inner:
                yield inner

        return opened

    table, arrow = pyarrow.table(frame), pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs))
    for open_, write in [
        (lambda: pyarrow.parquet.ParquetWriter("/f", table.schema, fs), lambda w: w.write(table)),
        (lambda: arrow.open_output_stream("/f", compression="gzip"), lambda w: w.write(DATA)),
        (lambda: pyarrow.PythonFile(fs.open("/f", "wb")), lambda w: w.write(DATA)),
        (lambda: pandas.io.common.get_handle("crail:///f", "w"), lambda w: w.handle.write("x")),
        (lambda: fsspec.open_files(["crail:///f"], "wb"), lambda w: w[0].write(DATA)),
        (archive(lambda f: zipfile.ZipFile(f, "w")), lambda w: w.writestr("a", DATA)),
        (archive(lambda f: tarfile.TarFile(None, "w", f)), lambda w: w.addfile(tarfile.TarInfo())),
    ]:
        for fails in True, False:
            with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
                manager = (
                    contextlib.nullcontext(stack.enter_context(open_())) if on_a_stack else open_()
                )
                with manager as writer:
                    write(writer)
                    if fails:
                        raise KeyError
            assert fs.exists("/f") != fails
        fs.rm("/f")


def test_libraries_that_seek_can_write_and_change_a_file(fs):
    import h5py
    import numpy
    import xarray

    values = numpy.random.default_rng(0).random((300, 300))
    with fsspec.open("crail:///f.nc", "wb") as stored:
        xarray.Dataset({"a": (("x", "y"), values)}).to_netcdf(stored, engine="h5netcdf")
    with fsspec.open("crail:///f.nc", "r+b") as stored, h5py.File(stored, "r+") as file:
        file["a"][7] = values[7] = 1
    with fsspec.open("crail:///f.nc") as stored:
        assert (xarray.load_dataset(stored, engine="h5netcdf").a == values).all()


def test_h5py_can_read_back_from_a_file_that_is_opened_to_write(fs):
    import h5py

    with fsspec.open("crail:///f.h5", "wb") as stored, h5py.File(stored, "w") as file:
        # Closing a dataset empties its cache, so the second write has to read the chunk.
        file.create_dataset("a", data=range(1000), compression="gzip")
        file["a"][1] = 7
    with fsspec.open("crail:///f.h5") as stored, h5py.File(stored) as file:
        assert list(file["a"][:3]) == [0, 7, 2]


def test_a_file_that_ends_well_is_published_while_an_exception_is_handled(fs):
    class Job:
        def __enter__(self):
            self.report = fs.open("/report", "wb")

        def __exit__(self, kind, *_):
            with self.report:
                self.report.write(kind.__name__.encode())

    with pytest.raises(KeyError), Job():
        raise KeyError
    assert fs.cat("/report") == b"KeyError"


def test_a_client_that_outlasts_our_modules_exits_quietly(fs):
    # Python empties the modules that are still held, the latest first, and so `os` after ours.
    program = (
        "import crail, os, sys; os.kept = crail.connect(); "
        "os.kept.put('/f', bytes(100_000)); sys.kept = dict(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr, fs.size("/f")) == (0, b"", 100_000)


def test_partitioned_parquet(fs, frame):
    import pandas
    import pyarrow.dataset

    frame.to_parquet("crail:///table", partition_cols=["part"])
    assert fs.ls("/table", detail=False) == [f"/table/part={n}" for n in range(3)]
    some = pandas.read_parquet("crail:///table", filters=[("part", "==", 1)])
    assert list(some.n) == list(frame.n[frame.part == 1])
    dataset = pyarrow.dataset.dataset("/table", filesystem=fs, partitioning="hive")
    assert dataset.to_table().sort_by("n").to_pydict() == frame.to_dict("list")


@pytest.mark.parametrize("shards", [None, (200, 200)])
def test_zarr(fs, shards):
    import numpy
    import zarr

    values = numpy.random.default_rng(0).random((400, 400))
    for _ in range(2):  # The second replaces the first.
        group = zarr.open_group("crail:///z", mode="w")
        array = group.create_array(
            "a", shape=(600, 400), dtype="f8", chunks=(100, 100), shards=shards
        )
        array[:400] = values
    group = zarr.open_group("crail:///z", mode="r")
    assert list(group) == ["a"]
    assert (group["a"][150:330, 7:201] == values[150:330, 7:201]).all()
    assert not group["a"][400:].any()


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_store_with_a_ttl_expires_as_a_whole(fs, cluster, tmp_path, version):
    import zarr

    def create(url, **options):
        group = zarr.open_group(url, mode="w", zarr_format=version, **options)
        for name in "early", "late":
            group.create_array(name, shape=(4,), chunks=(2,), dtype="i1")[:] = 1

    create("crail:///direct", storage_options={"ttl": 600})
    create(str(tmp_path))
    fs.put(f"{tmp_path}/", "/copied", recursive=True, ttl=600)
    fs.pipe({f"/piped/{path[8:]}": fs.cat(path) for path in fs.find("/direct")}, ttl=600)
    with cluster.connect() as client:
        for top in "/direct", "/copied", "/piped":
            zarr.open_array(f"crail://{top}/late", storage_options={"ttl": 900})[:2] = 2
            assert {stat.expires for _, stat in client.walk(top)} == {client.stat(top).expires}
            assert client.stat(top).expires > time.time() + 600


def test_a_ttl_neither_cuts_holes_in_a_lasting_zarr_array_nor_ends_it(fs, cluster):
    import zarr

    zarr.create_array("crail:///z", shape=(4,), chunks=(2,), dtype="i1")[:] = 1
    with pytest.raises(ValueError, match="only as a whole"):
        zarr.open_array("crail:///z", storage_options={"ttl": 600})[:2] = 2
    fs.pipe("/plain/0", b"no chunk", ttl=600)
    with cluster.connect() as client:
        assert [path for path, stat in client.walk("/") if stat.expires] == ["/plain/0"]


def test_h5py_reads_part_of_a_stored_file(fs, tmp_path):
    import h5py
    import numpy

    values = numpy.arange(1_000_000).reshape(1000, 1000)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("g/values", data=values, chunks=(10, 1000)).attrs["unit"] = "m"
    fs.put(str(tmp_path / "f.h5"), "/f.h5")
    before = sum(fs._client.counters().values())
    with fsspec.open("crail:///f.h5") as stored, h5py.File(stored) as file:
        assert file["g/values"].attrs["unit"] == "m"
        assert (file["g/values"][500:520] == values[500:520]).all()
    assert sum(fs._client.counters().values()) - before < values.nbytes / 10


def test_dask_with_worker_processes(fs, frame):
    import dask.dataframe
    import distributed

    frame.to_csv("crail:///t.csv", index=False)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as workers,
        distributed.Client(workers),
    ):
        table = dask.dataframe.read_csv("crail:///*.csv", blocksize=100_000)
        table.to_parquet("crail:///out")
        assert len(fs.ls("/out")) == table.npartitions > 2
        sums = dask.dataframe.read_parquet("crail:///out").groupby("part").x.sum().compute()
    assert sums.to_dict() == frame.groupby("part").x.sum().to_dict()
