"""A checkpoint is replaced whole or not at all, and loads into any sharding."""

import errno
import itertools
import os
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from crail.integrations.pytorch import shards, staging
from crail.torch import CheckpointReader, CheckpointWriter
from tests.torch.jobs import die, run_ranks
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def path(home):
    return f"{home}/latest"


@pytest.fixture(autouse=True)
def _second_files_for_small_saves(monkeypatch):
    monkeypatch.setattr(shards, "_SECOND_FILE_AFTER", 1000)


def filled(value, size=50_000):
    return {name: torch.full((size,), float(value)) for name in "abcd"}


def save(state, path, planner=None, **options):
    dcp.save(state, storage_writer=CheckpointWriter(path, **options), planner=planner)


def values_at(path, size=50_000, planner=None, **options):
    state = filled(-1, size)
    dcp.load(state, storage_reader=CheckpointReader(path, **options), planner=planner)
    return {value for tensor in state.values() for value in tensor.unique().tolist()}


def causes(error):
    return [cause for cause, _ in error.failures.values()]


class SavingWith(dcp.DefaultSavePlanner):
    """Calls `action` when the rank begins to write."""

    def __init__(self, action):
        super().__init__()
        self.actions = [action]

    def resolve_data(self, item):
        if self.actions:
            self.actions.pop()()
        return super().resolve_data(item)


def varied(seed):
    torch.manual_seed(seed)
    return {
        "large": torch.randn(300, 500).bfloat16(),
        "nested": {"step": seed, "scalar": torch.tensor(seed), "empty": torch.ones(0, 3)},
        "flags": torch.rand(9) < 0.5,
        "transposed": torch.randn(4, 6).T,
        "conjugated": torch.randn(5, dtype=torch.complex64).conj(),
        "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
        "part": torch.randn(8, 3)[2:4],
        "parameter": torch.nn.Parameter(torch.randn(3, dtype=torch.complex64)),
    }


def test_every_kind_of_value_comes_back(fs, home, path):
    for seed in 1, 2:
        save(varied(seed), path)
        dcp.load(state := varied(0), storage_reader=CheckpointReader(f"crail://{path}/"))
        torch.testing.assert_close(state, varied(seed), rtol=0, atol=0)
    assert fs.listdir(home) == ["latest"]
    assert fs.listdir(path) == [".metadata", "__0_0.distcp", "__0_1.distcp"]
    dcp.load(wider := {"large": torch.empty(300, 500)}, storage_reader=CheckpointReader(path))
    assert torch.equal(wider["large"], varied(2)["large"].float())


def test_torchs_own_reader_and_writer_have_the_same_format(fs, path, tmp_path):
    save(varied(1), path)
    for name in fs.listdir(path):
        (tmp_path / name).write_bytes(fs.get(f"{path}/{name}"))
    dcp.load(state := varied(0), checkpoint_id=tmp_path)
    torch.testing.assert_close(state, varied(1), rtol=0, atol=0)

    dcp.save(varied(2), storage_writer=dcp.FileSystemWriter(tmp_path / "own", sync_files=False))
    fs.put_many({f"{path}/{it.name}": it.read_bytes() for it in (tmp_path / "own").iterdir()})
    dcp.load(state, storage_reader=CheckpointReader(path))
    torch.testing.assert_close(state, varied(2), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.float64])
def test_a_planner_may_store_another_dtype_than_it_has_planned(path, dtype):
    class Casting(dcp.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            return tensor.to(dtype)

    save(filled(3), path, Casting())
    assert values_at(path) == {3}


def test_a_load_does_not_read_past_what_a_planner_has_stored(path):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            return tensor[:50]

    save(filled(3, 100), path, Halving())
    with pytest.raises(dcp.CheckpointException, match="exceeds dimension size"):
        values_at(path, 100)


@pytest.mark.parametrize("policy", [{"ttl": 600}, {"evictable": True}])
def test_a_checkpoint_is_an_entry_like_any_other_of_its_directory(fs, home, path, policy):
    fs.mkdir(home, **policy)
    for value in 1, 2:
        save(filled(value), path)
    assert (fs.listdir(home), values_at(path)) == (["latest"], {2})
    fs.mkdir(other := f"{home}/other")
    assert fs.stat(path).expires == pytest.approx(fs.stat(other).expires, abs=120)


def test_ranks_load_what_other_ranks_saved_in_another_sharding(path):
    whole = torch.arange(7 * 50 * 301.0).reshape(7, 50, 301)

    def sharded(tensor, size, dimensions):
        mesh = init_device_mesh("cpu", (size,))
        return {
            f"w{n}": distribute_tensor(tensor, mesh, [Shard(at)]) for n, at in enumerate(dimensions)
        }

    def saving(_):
        state = sharded(whole, 2, [0, 0, 1, 2]) | {"same": whole}
        dcp.async_save(state, storage_writer=CheckpointWriter(path)).result()
        return True

    def loading(_):
        state = sharded(torch.zeros_like(whole), 3, [0, 2, 0, 1])
        dcp.load(state, storage_reader=CheckpointReader(path))
        return [torch.equal(tensor.full_tensor(), whole) for tensor in state.values()]

    assert run_ranks(2, saving) == [True] * 2
    assert run_ranks(3, loading) == [[True] * 4] * 3


def test_a_save_that_does_not_fit_leaves_the_old_one_and_nothing_else(make_cluster):
    cluster, size = make_cluster(1, capacity="12Mi"), 1 << 19
    fs = cluster.connect()
    save(filled(1, size), "/latest", client=fs)
    used = cluster.used()
    for error in run_ranks(2, lambda _: save(filled(2, size), "/latest", client=fs)):
        assert "store is full" in str(error)
        assert {cause.filename for cause in causes(error)} == {"/latest"}
    assert fs.listdir("/") == ["latest"]
    assert values_at("/latest", size, client=fs) == {1}
    until(lambda: fs.usage().stored == used)


def test_only_whole_checkpoints_are_written_back_to_a_bucket(make_cluster, tmp_path):
    cluster = make_cluster(1)
    cluster.add_backing("/runs", f"file://{tmp_path}", write_back=True)
    fs = cluster.connect()
    for value in 1, 2:
        unseen = SavingWith(lambda: fs.exists("/runs/7/.saving") and pytest.fail("it is in there"))
        save(filled(value), "/runs/7/latest", unseen, client=fs)
        fs.persist("/runs")
    assert (fs.listdir("/"), fs.listdir("/runs/7")) == (["runs"], ["latest"])
    fs.free("/runs")
    assert values_at("/runs/7/latest", client=fs) == {2}
    dcp.load(state := filled(0), checkpoint_id=tmp_path / "7/latest")
    torch.testing.assert_close(state, filled(2))


def test_a_slow_rank_does_not_bring_back_a_save_that_has_failed(fs, home, path):
    def saving(rank):
        def wait_for_the_failure():
            fs.put(f"{home}/writing", b"")
            until(lambda: not fs.exists(f"{home}/.saving"))

        def fail():
            until(lambda: fs.exists(f"{home}/writing"))
            raise MemoryError

        save(filled(2), path, SavingWith(fail if rank else wait_for_the_failure))

    save(filled(1), path)
    slow, failed = causes(run_ranks(2, saving)[0])
    assert (slow.errno, type(failed)) == (errno.ESTALE, MemoryError)
    assert fs.listdir(home) == ["latest", "writing"]
    assert values_at(path) == {1}


@pytest.mark.parametrize("saves_again", [True, False])
def test_what_a_killed_save_wrote_does_not_stay(fs, home, path, monkeypatch, saves_again):
    def saving(rank):
        def die_after_the_other():
            until(lambda: fs.usage(f"{home}/.saving").size >= 400_000)
            die()

        save(filled(2), path, SavingWith(die_after_the_other) if rank else None)

    save(filled(1), path)
    if not saves_again:
        monkeypatch.setattr(staging, "_TTL_SECONDS", 1.5)
    assert run_ranks(2, saving)[1] is None
    assert values_at(path) == {1}
    if saves_again:
        assert fs.usage(f"{home}/.saving").size
        save(filled(3), path)
        assert fs.listdir(home) == ["latest"]
    else:
        until(lambda: not fs.listdir(f"{home}/.saving"))
    assert fs.stat(path).expires is None


class BeforeCall:
    """A client that runs `action` before the call that has the given number."""

    def __init__(self, fs, number, action):
        self.fs, self.left, self.action = fs, number, action

    def __getattr__(self, name):
        if not name.startswith("_"):
            self.left -= 1
            if not self.left:
                self.action()
        return getattr(self.fs, name)


def test_a_kill_at_any_step_leaves_one_whole_checkpoint(fs, home, path):
    def saving(_):
        save(filled(step, 500), path, client=BeforeCall(fs, step, die))
        return "saved"

    save(filled(last := 0, 500), path)
    for step in itertools.count(1):
        outcomes = run_ranks(1, saving, distributed=False)
        (now,) = values_at(path, 500)
        assert now in (last, step)
        last = now
        if outcomes != [None]:
            break
    assert (outcomes, last, fs.listdir(home)) == (["saved"], step, ["latest"])
    assert step > 10


def test_another_jobs_save_at_any_step_leaves_one_whole_checkpoint(fs, home, path, monkeypatch):
    def overtake():
        with monkeypatch.context() as other_job:
            other_job.setattr(staging, "_process_token", lambda pid: "other")
            other_job.setattr(staging, "_committing", threading.Lock())
            save(filled(-step, 500), path)

    for step in itertools.count(1):
        client, allowed = BeforeCall(fs, step, overtake), [{step}, {-step}]
        try:
            save(filled(step, 500), path, client=client)
        except dcp.CheckpointException as error:
            allowed = [{-step} for cause in causes(error) if cause.errno == errno.ESTALE]
        assert values_at(path, 500) in allowed
        assert not (fs.exists(f"{home}/.saving") and fs.listdir(f"{home}/.saving"))
        if client.left > 0:
            break


def test_of_saves_that_overlap_the_later_stays(fs, home, path):
    writer, began, may_go_on = CheckpointWriter(path), threading.Event(), threading.Event()
    held_up = SavingWith(lambda: (began.set(), may_go_on.wait(60)))
    earlier = dcp.async_save(filled(1), storage_writer=writer, planner=held_up)
    began.wait(60)
    dcp.async_save(filled(2), storage_writer=writer).result()
    may_go_on.set()
    earlier.result()
    assert values_at(path) == {2}
    assert fs.listdir(home) == ["latest"]


def test_a_planner_may_cache_its_plans(home):
    def saving(_):
        for step in range(3):
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            save(filled(step), f"{home}/{step // 2}", planner)
        return values_at(f"{home}/0"), values_at(f"{home}/1")

    assert run_ranks(2, saving) == [({1}, {2})] * 2


@pytest.mark.parametrize("moment", ["create_local_plan", "finish_plan"])
def test_a_load_never_gets_a_mix(fs, path, moment):
    class Overtaken(dcp.DefaultLoadPlanner):
        pass

    def overtake(planner, *arguments):
        save(filled(2), path)
        fs.put(f"{path}-filler", os.urandom(1 << 20))
        return getattr(dcp.DefaultLoadPlanner, moment)(planner, *arguments)

    setattr(Overtaken, moment, overtake)
    save(filled(1), path)
    if moment == "finish_plan":
        assert values_at(path, planner=Overtaken()) == {1}
    else:
        with pytest.raises(dcp.CheckpointException, match="load it again"):
            values_at(path, planner=Overtaken())


def test_ranks_do_not_load_different_versions(fs, home, path):
    class Reader(CheckpointReader):
        def prepare_local_plan(self, plan):
            plan = super().prepare_local_plan(plan)
            fs.put(f"{home}/opened", b"")
            return plan

    def loading(rank):
        if rank:
            until(lambda: fs.exists(f"{home}/opened"))
            dcp.save(filled(2), storage_writer=CheckpointWriter(path), no_dist=True)
        dcp.load(filled(0), storage_reader=Reader(path))

    save(filled(1), path)
    assert all("load it again" in str(error) for error in run_ranks(2, loading))


def test_files_beside_a_checkpoint_outlast_a_save(fs, path):
    save(filled(1), path)
    fs.put(f"{path}/config.json", b"{}", attrs={"by": b"me"})
    save(filled(2), path)
    assert (fs.get(f"{path}/config.json"), fs.attrs(f"{path}/config.json")) == (
        b"{}",
        {"by": b"me"},
    )
    assert values_at(path) == {2}


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_torchs_own_writer_may_make_a_checkpoint_but_not_overwrite_one(path, monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)  # It would flush all of this machine's disks.
    dcp.save(filled(1), checkpoint_id=f"crail://{path}")
    with pytest.raises(dcp.CheckpointException, match="CheckpointWriter"):
        dcp.save(filled(2), checkpoint_id=f"crail://{path}")
    assert values_at(path) == {1}


def test_mistakes_are_named_and_cost_nothing(fs, home, path):
    save(filled(1), path)
    fs.put(f"{home}/notes/draft", b"text")
    before = list(fs.walk(home))
    for target, cause in [
        (home, "holds 'latest', which is no part of a checkpoint"),
        (f"{home}/notes", "holds 'draft'"),
        (f"{home}/notes/draft", "Not a directory"),
        ("/", "cannot be the root"),
    ]:
        with pytest.raises(dcp.CheckpointException, match=cause):
            save(filled(2), target)
    with pytest.raises(ValueError, match="use_collectives"):
        dcp.save(filled(2), storage_writer=CheckpointWriter(path), use_collectives=False)
    with pytest.raises(ValueError, match="is a URL"):
        CheckpointWriter("s3://bucket/latest")
    with pytest.raises(dcp.CheckpointException, match="no checkpoint is here"):
        values_at(f"{home}/missing")
    assert list(fs.walk(home)) == before
