import functools
import pickle
from pprint import pformat

import dask.array
import h5netcdf
import h5py
import numpy as np
import pytest
import xarray

from crail import h5
from crail.hdf5.transfer.importing import import_file
from crail.hdf5.transfer.transfers import Progress
from crail.integrations.xarray import _name_tasks_by_version


@pytest.fixture
def weather(fs, path, tmp_path):
    random = np.random.default_rng(0)
    data = xarray.Dataset(
        {
            "heat": (("time", "y", "x"), random.random((6, 40, 500)), {"units": "K"}),
            "packed": (("y",), np.r_[np.nan, np.arange(39.0)]),
            "station": (("y",), [f"stätion {n}" for n in range(40)]),
            "scalar": ((), 3),
        },
        {"time": np.arange(6).astype("M8[D]").astype("M8[ns]"), "x": np.arange(500.0)},
        {"title": "Weather", "levels": [1, 2]},
    )
    encoding = {
        "heat": {"chunksizes": (2, 40, 500)},
        "packed": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "zlib": True},
    }
    source = tmp_path / "weather.nc"
    data.to_netcdf(source, engine="h5netcdf", encoding=encoding, unlimited_dims=["time"])
    with h5netcdf.File(source, "a") as f:
        inner = f.create_group("inner")
        inner.dimensions.update(record=None, name=2, letter=3)
        inner.create_variable("along", ("x",), "f4")[:] = 1
        inner.create_variable("name", ("name", "letter"), "S1")[:] = [list("abc"), list("def")]
        inner.create_variable("letter", ("name",), "i4")[:] = 5
        inner.create_variable("short", ("record",), "f4", fillvalue=-1)
        inner.create_variable("long", ("record",), "i4")
        inner.resize_dimension("record", 4)
        inner["short"][:] = 2
        inner["short"]._h5ds.resize((2,))
        sky = f.create_enumtype("u1", "sky_t", {"clear": 0, "rain": 1, "unknown": 255})
        inner.create_variable("sky", ("name",), sky, fillvalue=255)[:] = [0, 1]
        place = np.dtype([("city", "S4"), ("height", "f4")])
        places = inner.create_variable("places", ("name",), f.create_cmptype(place, "place_t"))
        places[:] = np.array([("Oslo", 23), ("Rom", 21)], place)
        inner.create_variable("light", ("name",), "f4", compression="lzf")[:] = 1
    import_file(fs, source, path, Progress())
    return source


def assert_same_details(ours, theirs):
    """Compares what xarray's own test of identity leaves out."""

    def details(data):
        variables = {
            name: (
                pformat(each.encoding | {"source": ""}),
                np.dtype(each.encoding["dtype"]).metadata,
            )
            for name, each in data.variables.items()
        }
        return variables, repr(dict(data.attrs)), data.encoding["unlimited_dims"]

    assert details(ours) == details(theirs)


@pytest.mark.parametrize("group", [None, "inner"])
def test_it_opens_what_h5netcdf_opens(fs, path, weather, group):
    with (
        xarray.open_dataset(weather, engine="h5netcdf", group=group) as theirs,
        xarray.open_dataset(path, engine="crail", group=group, client=fs) as ours,
    ):
        for picks in {"x": [7, 2], "y": [3, 1], "record": [0, 3]}, {"time": 1, "record": 3}, {}:
            xarray.testing.assert_identical(
                *(d.isel(picks, missing_dims="ignore") for d in (ours, theirs))
            )
        assert_same_details(ours, theirs)


@pytest.mark.parametrize("phony_dims", ["access", "sort"])
@pytest.mark.parametrize("group", [None, "beam", "/late"])
def test_a_plain_file_gets_h5netcdfs_dimensions(fs, path, tmp_path, phony_dims, group):
    with h5py.File(source := tmp_path / "plain.h5", "w") as f:
        f["orbit"], f["square"], f["x"] = np.arange(3.0), np.eye(2), [10, 20]
        f["x"].make_scale()
        f["beam/height"], f["beam/deep/grid"] = np.arange(5.0), np.ones((3, 5))
        f["late/row"], f["late/words"] = np.arange(7), [b"a", b"bc"]
        f.attrs.update(none=h5py.Empty("S1"), nothing=h5py.Empty("f4"), one=[1], texts=["a", "b"])
        f.attrs.update(fixed=np.array([b"ab", b"c"]), letter=np.bytes_("x"), table=[["a"], ["b"]])
    import_file(fs, source, path, Progress())
    options = {"phony_dims": phony_dims, "group": group}
    for opener in xarray.open_dataset, xarray.open_datatree:
        with (
            opener(source, engine="h5netcdf", **options) as theirs,
            opener(path, engine="crail", client=fs, **options) as ours,
        ):
            xarray.testing.assert_identical(ours, theirs)
            assert_same_details(ours, theirs)


def test_an_enum_keeps_its_labels_when_it_is_saved_again(fs, path, weather, tmp_path):
    with xarray.open_dataset(path, engine="crail", group="inner", client=fs) as ours:
        ours[["sky"]].to_netcdf(tmp_path / "again.nc", engine="h5netcdf", unlimited_dims=())
    with h5netcdf.File(tmp_path / "again.nc") as f:
        assert f.enumtypes["sky_t"].enum_dict == {"clear": 0, "rain": 1, "unknown": 255}


def test_it_is_lazy_and_keeps_to_one_version(hdf5_cluster, path, opened, weather):
    fs = hdf5_cluster.connect()
    with xarray.open_dataset(f"crail://{path}", client=fs) as ours:
        with opened("a") as f:
            expected = f["heat"][3, 5]
            f["heat"][...] = 0
        assert np.array_equal(pickle.loads(pickle.dumps(ours)).heat[3, 5], expected)
        assert np.array_equal(ours.heat[3, 5], expected)
        assert sum(fs.counters().values()) < ours.heat.nbytes / 50


def test_dask_reads_it_in_other_processes(fs, path, weather):
    with (
        xarray.open_dataset(weather, engine="h5netcdf") as theirs,
        xarray.open_dataset(path, engine="crail", client=fs, chunks={}) as ours,
    ):
        assert ours.heat.chunks[0] == (2, 2, 2)
        for scheduler in "threads", "processes":
            mean = ours.heat.mean("time").compute(scheduler=scheduler, num_workers=2)
            xarray.testing.assert_allclose(mean, theirs.heat.mean("time"))


@pytest.mark.parametrize(
    "load",
    [
        functools.partial(xarray.open_dataset, chunks={}),
        functools.partial(xarray.open_datatree, chunks={}),
        lambda path, **options: xarray.open_mfdataset([path], **options),
        lambda path, **options: xarray.open_dataset(path, **options).chunk(),
    ],
    ids=["dataset", "datatree", "mfdataset", "chunk"],
)
def test_dask_keeps_different_data_apart(fs, path, opened, load):
    def stored(value):
        with opened("a") as f:
            f.require_dataset("t", (10,), "f8")[:] = value
            f["t"].attrs["scale_factor"] = 2.0
        return load(path, engine="crail", client=fs)

    with stored(1) as before, stored(5) as after:
        assert float((after["t"] - before["t"]).sum()) == 80
        with load(path, engine="crail", client=fs) as again:
            assert again["t"].data.name == after["t"].data.name
    # A new container at the same path counts its versions from the start.
    fs.remove(path, recursive=True)
    with stored(7) as other:
        assert other["t"].data.name != before["t"].data.name


def test_dask_keeps_apart_what_changed_in_another_container(fs, path, opened):
    with opened("w") as f:
        f["linked"] = h5.ExternalLink("source.h5", "/x")
        with f.build_virtual_dataset("virtual", (2,), "i8") as layout:
            layout[:] = h5py.VirtualSource("source.h5", "x", (2,))
    for dropped, name in ("linked", "virtual"), ("virtual", "linked"):
        sums, held = [], []
        for value in 1, 5:
            with h5.File(path.replace("test.h5", "source.h5"), "w", client=fs) as f:
                f["x"] = [value] * 2
            options = {"client": fs, "chunks": {}, "drop_variables": dropped}
            with xarray.open_dataset(path, engine="crail", **options) as data:
                sums.append(data[name].sum().persist())
                # A worker gets it as a pickle, and may still hold the earlier one.
                held.append(pickle.loads(pickle.dumps(data[name])))
                assert held[-1].values.tolist() == [value] * 2
        assert int(sums[1] - sums[0]) == 8


def test_a_virtual_dataset_that_grows_keeps_the_shape_that_it_was_opened_with(fs, path, opened):
    with h5.File(f"{path}.source", "w", client=fs) as source:
        x = source.create_dataset("x", data=[1, 2], maxshape=(None,))
        with opened("w") as f, f.build_virtual_dataset("v", (2,), "i8", (None,)) as layout:
            layout[: h5.UNLIMITED] = h5.VirtualSource(x)[: h5.UNLIMITED]
        with xarray.open_dataset(path, engine="crail", client=fs) as data:
            x.resize((3,))
            assert data["v"].values.tolist() == [1, 2]


def test_dask_arrays_of_datasets_and_views_keep_different_data_apart(opened):
    def total(source):
        return dask.array.from_array(source).sum().persist()

    with opened("w") as f:
        f["x"] = np.full(10, 1.5)
        f.flush()
        with opened() as reader:
            x = reader["x"]
            before = total(f["x"]), total(x), total(x.astype("i4"))
            assert total(x).name == before[1].name
            f["x"][:] = 5.5
            assert float(total(f["x"]) - before[0]) == 40
            f.flush()
            reader.refresh()
            assert float(total(x) - before[1]) == float(total(x.astype("i4")) - before[2]) == 40
            assert float(total(x.astype("f4")) - total(x.astype("i4"))) == 5


def test_groups_make_a_tree_and_bare_datasets_get_dimensions(fs, path, opened):
    with opened("w") as f:
        f["square"], f["deep/er/row"] = np.eye(2), [1, 2]
        f["deep/loop"], f["deep/nowhere"] = f["/"], h5.SoftLink("/none")
    with xarray.open_datatree(path, engine="crail", client=fs) as tree:
        assert tree["square"].dims == ("phony_dim_0", "phony_dim_1")
        assert tree["deep/er/row"].values.tolist() == [1, 2]
    for opener in xarray.open_dataset, xarray.open_datatree:
        with pytest.raises(FileNotFoundError, match="no group 'square'"):
            opener(path, engine="crail", client=fs, group="square")


def test_it_refuses_an_xarray_whose_tasks_it_cannot_name(fs, path, opened, monkeypatch):
    opened("w").close()
    monkeypatch.delattr(xarray.backends.api, "_chunk_ds")
    _name_tasks_by_version.cache_clear()
    with pytest.raises(NotImplementedError, match="would mix up a container's versions"):
        xarray.open_dataset(path, engine="crail", client=fs)


def test_it_claims_only_what_is_its_own(fs, path):
    engine = xarray.backends.list_engines()["crail"]
    claims = map(engine.guess_can_open, ["crail:///run.h5", "crail:///grid.zarr/", "/run.h5"])
    assert list(claims) == [True, False, False]
    with pytest.raises(ValueError, match="this connection is to"):
        xarray.open_dataset(f"crail://127.0.0.1:1{path}", engine="crail", client=fs)
