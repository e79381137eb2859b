"""The ranks of a job share the splits, end together, and come back in any number."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from crail.torch import CheckpointReader, CheckpointWriter, SplitLoader
from tests.torch.jobs import die, run_ranks
from tests.torch.samples import create, numbers, take


@pytest.mark.parametrize(
    ("sizes", "workers"), [([90, 1], 0), ([1], 0), ([1] * 400, 0), ([50, 7, 0, 31, 12], 2)]
)
def test_ranks_take_the_same_steps_and_repeat_only_to_fill_the_last(fs, home, sizes, workers):
    everything, batch_size = create(fs, home, sizes), 20 if len(sizes) > 100 else 4
    loader = SplitLoader(home, numbers, batch_size, num_workers=workers)

    def train(_):
        epochs = [[], []]
        for steps in epochs:
            for batch in loader:
                dist.all_reduce(torch.ones(1))  # As a backward pass does.
                steps.append((batch.tolist(), loader.state_dict()))
        return epochs

    for ranks in zip(*run_ranks(3, train), strict=True):
        steps = list(zip(*ranks, strict=True))
        assert all(state == step[0][1] for step in steps for _, state in step)
        last = {tuple(batch) for batch, _ in steps.pop()}
        assert sorted(take(last) + take(batch for step in steps for batch, _ in step)) == everything


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_after_a_ranks_death_the_job_resumes_in_another_shape(fs, home, before, after):
    everything, path = create(fs, home, [7] * 30, lease=600, seed=1), f"{home}/latest"

    def first_run(rank):
        loader, seen = SplitLoader(home, numbers, 4, shuffle=True, buffer_size=6), []
        for step, batch in enumerate(loader):
            seen += batch.tolist()
            if step == 6:
                state = {"loader": loader, f"seen-{rank}": seen}
                dcp.save(state, storage_writer=CheckpointWriter(path))
            if (step, rank) == (11, 1):
                die()

    def second_run(_):
        loader = SplitLoader(home, numbers, 5, num_workers=1)
        state = {"loader": loader} | {f"seen-{rank}": [] for rank in range(before)}
        dcp.load(state, storage_reader=CheckpointReader(path))
        return take(state[f"seen-{rank}"] for rank in range(before)), take(loader)

    assert isinstance(run_ranks(before, first_run)[0], RuntimeError)
    had, rests = zip(*run_ranks(after, second_run), strict=True)
    assert sorted({*had[0], *take(rests)}) == everything
    assert len(take(rests)) < len(everything) - len(had[0]) / 4


def test_ranks_wait_together_for_the_splits_of_an_earlier_job(fs, home):
    def killed(_):
        take(batches := iter(SplitLoader(home, numbers, 2)), 1)
        die()
        return batches

    everything = create(fs, home, [8] * 3, lease=1)
    run_ranks(1, killed, distributed=False)
    first, second = run_ranks(2, lambda _: take(SplitLoader(home, numbers, 2, whole_epochs=False)))
    assert len(first) == len(second)
    assert sorted(first + second) == everything


def test_one_ranks_error_is_raised_in_all(fs, home):
    create(fs, home, [4] * 9)

    def train(rank):
        return take(SplitLoader(home, lambda split: [n // (1 - rank) for n in numbers(split)], 2))

    other, failed = run_ranks(2, train)
    assert isinstance(failed, ZeroDivisionError)
    assert "rank 1 has failed" in str(other)


def test_a_loader_may_serve_only_some_ranks(fs, home):
    everything = create(fs, home, [4] * 6)
    create(fs, alone := f"{home}/alone", [4] * 6)

    def train(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return take(SplitLoader(alone, numbers, 2, no_dist=True))
        return take(SplitLoader(home, numbers, 2, process_group=group))

    first, *others = run_ranks(3, train)
    assert first == sorted(take(others)) == everything
