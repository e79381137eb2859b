"""fsspec's asynchronous interface, and zarr on top of it."""

import asyncio
import pickle

import fsspec
import numpy
import pytest
import zarr
from fsspec.asyn import AsyncFileSystem

from tests.data import MIB, noise


@pytest.fixture
def options(cluster):
    return {"url": cluster.url, "token": cluster.token, "skip_instance_cache": True}


@pytest.fixture
def fs(options):
    fs = fsspec.filesystem("crail", asynchronous=True, **options)
    fs._client.close()  # So that any blocking call fails.
    return fs


@pytest.fixture
def plain(options):
    return fsspec.filesystem("crail", **options)


def test_only_the_option_makes_it_asynchronous(options, plain, home):
    assert not plain.async_impl
    assert not isinstance(plain, AsyncFileSystem)
    made = fsspec.filesystem("crail", asynchronous=True, **options)
    for fs in made, pickle.loads(pickle.dumps(made)), made.from_json(made.to_json()):
        assert (fs.async_impl, fs.asynchronous) == (True, True)
        fs.pipe(f"{home}/f", b"both ways")
        assert asyncio.run(fs._cat_file(f"{home}/f")) == b"both ways"


async def test_the_class_offers_the_option_and_threads_still_get_their_own_instances(cluster):
    def cached():
        return fsspec.filesystem("crail", url=cluster.url, token=cluster.token)

    assert fsspec.get_filesystem_class("crail").async_impl  # zarr 3.5 looks here.
    assert cached() is cached() is not await asyncio.to_thread(cached)


async def test_it_answers_as_the_blocking_interface_does(fs, plain, home):
    big, odd, none = f"{home}/d/big", f"{home}/d/e/[0]", f"{home}/none"
    await fs._pipe({big: noise(MIB), odd: b"odd", f"{home}/d/e/0": b"0"})
    await fs._makedirs(f"{home}/empty")
    for name, arguments, options in [
        ("info", [big], {}),
        ("exists", [none], {}),
        ("isdir", [home], {}),
        ("isfile", [home], {}),
        ("size", [big], {}),
        ("sizes", [[big, odd]], {}),
        ("ls", [f"{home}/d"], {}),
        ("find", [home], {"withdirs": True, "detail": True}),
        ("glob", [f"{plain.unstrip_protocol(home)}/**/0"], {}),
        ("du", [home], {}),
        ("cat_file", [big, -70_000, -3], {}),
        ("cat_file", [big, 2 * MIB], {}),
        ("cat", [odd], {}),
        ("cat", [[f"{home}/d/e/*", none]], {"on_error": "omit"}),
        ("cat_ranges", [[big, odd, big], [0, 1, 99_000], [9, None, 300_000]], {}),
    ]:
        ours = await getattr(fs, f"_{name}")(*arguments, **options)
        assert ours == getattr(plain, name)(*arguments, **options), name
    assert [step async for step in fs._walk(home)] == list(plain.walk(home))
    with pytest.raises(FileNotFoundError):
        await fs._cat_ranges([big, none], 0, 1, on_error="raise")
    with pytest.raises(FileExistsError):
        await fs._pipe_file(odd, b"", mode="create")
    await fs._rm(odd)
    await fs._mv(f"{home}/d", f"{home}/moved")
    assert plain.find(home) == [f"{home}/moved/big", f"{home}/moved/e/0"]


async def test_trees_are_copied_in_across_and_out(fs, home, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/f").write_bytes(data := noise(9 * MIB))
    await fs._put(str(tmp_path / "in"), f"{home}/one", recursive=True)
    await fs._copy(f"{home}/one", f"{home}/two", recursive=True)
    await fs._get(f"{home}/two", str(tmp_path / "out"), recursive=True)
    assert (tmp_path / "out/sub/f").read_bytes() == data


async def test_copies_take_their_arguments_in_fsspecs_order(fs, home, tmp_path):
    await fs._pipe({f"{home}/in/{name}": b"." for name in ("a", "b", "too/deep")})
    progress = fsspec.Callback()
    await fs._get(f"{home}/in", str(tmp_path / "out"), True, progress, 1)
    assert progress.value == 2
    await fs._put(str(tmp_path / "out"), f"{home}/back", True, progress, None, 1)
    await fs._copy(f"{home}/in", f"{home}/across", True, "raise", 1)
    for copy in f"{home}/back", f"{home}/across":
        assert await fs._find(copy) == [f"{copy}/a", f"{copy}/b"]


async def test_open_async_takes_options_and_publishes_whole(fs, plain, home):
    async with await fs.open_async(f"{home}/f", "wb", replication=2) as file:
        await file.write(noise(MIB))
        assert (file.tell(), plain.ls(home)) == (MIB, [])
    async with await fs.open_async(f"{home}/f") as file:
        assert file.seek(-5, 2) == file.size - 5
        assert await file.read() == noise(MIB)[-5:]
    assert plain.info(f"{home}/f")["replication"] == 2


async def test_a_cluster_that_does_not_answer_is_no_missing_file(cluster, options, home):
    fs = fsspec.filesystem("crail", asynchronous=True, timeout=0.3, **options)
    assert await fs._exists(home)
    cluster.namenode.pause()
    try:
        calls = fs._exists(home), fs._isfile(home), fs._find(home), anext(fs._walk(home))
        errors = await asyncio.gather(*calls, return_exceptions=True)
    finally:
        cluster.namenode.resume()
    assert all(isinstance(error, TimeoutError) for error in errors), errors


@pytest.mark.parametrize("shards", [None, (200, 200)])
def test_zarr_uses_it(cluster, home, shards):
    url, options = f"{cluster.url}{home}/grid", {"token": cluster.token}
    values = numpy.random.default_rng(0).random((400, 400))
    array = zarr.create_array(
        url, data=values, chunks=(50, 100), shards=shards, storage_options=options
    )
    fs = array.store.fs
    assert (zarr.open_array(url, storage_options=options)[30:, 130] == values[30:, 130]).all()
    assert sum(fs._aio.counters().values()) > values.nbytes / 2
    assert not sum(fs._client.counters().values())
