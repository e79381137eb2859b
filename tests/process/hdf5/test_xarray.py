import pickle

import h5netcdf
import numpy as np
import pytest
import xarray

from crail.hdf5.transfer.importing import import_file
from crail.hdf5.transfer.transfers import Progress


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
    import_file(fs, source, path, Progress())
    return source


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
        assert ours.encoding["unlimited_dims"] == theirs.encoding["unlimited_dims"]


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


def test_groups_make_a_tree_and_bare_datasets_get_dimensions(fs, path, opened):
    with opened("w") as f:
        f["square"], f["deep/er/row"] = np.eye(2), [1, 2]
    with xarray.open_datatree(path, engine="crail", client=fs) as tree:
        assert tree["square"].dims == ("phony_dim_0", "phony_dim_1")
        assert tree["deep/er/row"].values.tolist() == [1, 2]
    for opener in xarray.open_dataset, xarray.open_datatree:
        with pytest.raises(FileNotFoundError, match="no group 'square'"):
            opener(path, engine="crail", client=fs, group="square")


def test_it_claims_only_what_is_its_own(fs, path):
    engine = xarray.backends.list_engines()["crail"]
    claims = map(engine.guess_can_open, ["crail:///run.h5", "crail:///grid.zarr/", "/run.h5"])
    assert list(claims) == [True, False, False]
    with pytest.raises(ValueError, match="this connection is to"):
        xarray.open_dataset(f"crail://127.0.0.1:1{path}", engine="crail", client=fs)
