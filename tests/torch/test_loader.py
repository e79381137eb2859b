"""A trainer misses no sample."""

import functools
import io
import json
import random
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from crail.integrations.pytorch import loader as loader_module
from crail.torch import SplitLoader
from tests.torch.jobs import die, run_ranks
from tests.torch.samples import create, numbers, take
from tests.waiting import until

UNEVEN = [10, 0, 3, 25, 1, 1, 16, 0, 9, 40, 2, 0]

SharingLoader = functools.partial(SplitLoader, whole_epochs=False)


def in_any_order(split):
    samples = list(numbers(split))
    random.SystemRandom().shuffle(samples)
    return samples


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "in_order": False, "shuffle": True},
    ],
)
def test_each_epoch_has_every_sample_once(fs, home, options):
    everything = create(fs, home, UNEVEN)
    loader = SplitLoader(home, numbers, batch_size=4, **options)
    for epoch in range(2):
        assert loader.epoch == epoch
        assert sorted(take(loader)) == everything
        assert fs.splits_status(home) == (len(UNEVEN), len(UNEVEN), 0, 0)


def test_workers_can_be_spawned(fs, home):
    everything = create(fs, home, [5, 5])
    loader = SplitLoader(home, numbers, 4, num_workers=1, multiprocessing_context="spawn")
    assert take(loader) == everything


def test_shuffling_mixes_splits_and_samples_anew_in_each_epoch(fs, home):
    everything = create(fs, home, [10] * 20)
    loader = SplitLoader(home, numbers, 10, shuffle=True, buffer_size=20)
    orders = take(loader), take(loader)
    for order in orders:
        assert sorted(order) == everything
        assert max(order[:30]) > 60
        assert len({sample // 10 for sample in order[:10]}) > 1
    assert {sample // 10 for sample in orders[0][:30]} != {
        sample // 10 for sample in orders[1][:30]
    }


def test_batches_are_made_as_a_dataloader_makes_them(fs, home):
    create(fs, home, [3, 2])
    for options in {"batch_size": None}, {"batch_size": 2, "drop_last": True}, {"batch_size": 2}:
        loader = SplitLoader(home, numbers, collate_fn=repr, **options)
        assert list(loader) == list(DataLoader(range(5), collate_fn=repr, **options))
        assert fs.splits_status(home).done == 2


def test_a_split_is_done_only_when_the_trainer_has_had_it(fs, home):
    def read(split):
        with split:
            yield from numbers(split)

    everything = create(fs, home, [10] * 20)
    batches = iter(SplitLoader(home, read, 16, num_workers=2))
    seen = take(batches, 2)
    assert fs.splits_status(home).done == 0
    seen += take(batches, 1)
    del batches
    assert fs.splits_status(home) == (20, 1, 0, 0)
    later = take(SharingLoader(home, read, 16, num_workers=2))
    assert len(later) == 190
    assert sorted({*seen, *later}) == everything


def test_a_loop_goes_on_where_the_last_one_was_left(fs, home):
    everything = create(fs, home, [4] * 5)
    loader = SharingLoader(home, numbers, 4, lookahead=0)
    left_open = iter(loader)
    assert take(left_open, 2) + take(loader) == everything
    assert take(left_open) == []


@pytest.mark.parametrize("batches", [[None], [None, None], [None, 3]])
def test_a_script_that_is_run_again_gets_all_its_epochs(fs, home, batches):
    everything = create(fs, home, [4] * 4)
    earlier = SharingLoader(home, numbers, 4)
    for most in batches:
        take(earlier, most)
    loader = SharingLoader(home, numbers, 4)
    assert (take(loader), take(loader), loader.epoch) == (everything, everything, 2)


def test_a_trainer_that_comes_late_does_not_set_the_others_back(fs, home):
    everything = create(fs, home, [4] * 4)
    first, late = (SharingLoader(home, numbers, 4) for _ in range(2))
    take(first)
    seen = take(going_on := iter(first), 1)
    with pytest.warns(UserWarning, match=r"left nothing of epoch 0.*load_state_dict\({}\)"):
        assert take(late) == []
    seen += take(joined := iter(late), 1)
    assert seen == everything[:8]
    del joined
    assert sorted({*seen, *take(going_on)}) == everything


def test_a_step_may_take_longer_than_a_lease(fs, home):
    everything = create(fs, home, [4] * 3, lease=1, attempts=1)
    seen = take(batches := iter(SplitLoader(home, numbers, 2, num_workers=1)), 1)
    began = time.monotonic()
    until(lambda: time.monotonic() > began + 2.5)
    assert seen + take(batches) == everything


@pytest.mark.parametrize("seed", range(6))
def test_any_earlier_state_gets_all_that_it_had_not_seen(fs, home, seed):
    dice, everything = random.Random(seed), create(fs, home, UNEVEN, seed=seed)
    repeatable = seed % 2 == 0

    def new_loader():
        options = {"shuffle": dice.random() < 0.5, "buffer_size": 5, "repeatable": repeatable}
        read, workers = numbers if repeatable else in_any_order, dice.choice([0, 0, 0, 2])
        return SplitLoader(home, read, dice.randint(1, 9), num_workers=workers, **options)

    checkpoints = [({}, [])]
    for _ in range(4):
        (state, seen), loader = dice.choice(checkpoints), new_loader()
        loader.load_state_dict(json.loads(json.dumps(state)))
        for batch in loader:
            seen = seen + batch.tolist()
            checkpoints.append((loader.state_dict(), seen))
        assert sorted(set(seen)) == everything
        take(loader, 2)  # The set has gone on to the next epoch by the time of the restore.


@pytest.mark.parametrize(("repeatable", "first"), [(False, 10), (True, 15)])
def test_only_an_unfinished_split_is_repeated(fs, home, repeatable, first):
    everything = create(fs, home, [10] * 3)
    options = {"repeatable": repeatable, "lookahead": 0}
    loader, restored = (SplitLoader(home, numbers, 5, **options) for _ in range(2))
    take(still_open := iter(loader), 3)
    torch.save(loader.state_dict(), saved := io.BytesIO())
    take(still_open, 2)
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert take(restored) == everything[first:]


def test_the_latest_batch_is_not_counted_since_it_may_not_have_been_used(fs, home):
    everything = create(fs, home, [5] * 4)
    loader = SharingLoader(home, numbers, 5)
    take(loader, 3)
    state = loader.state_dict()
    assert take(loader) == everything[10:]
    loader.load_state_dict(state)
    assert take(loader) == everything[10:]


def test_each_loop_is_a_whole_epoch_unless_the_loader_was_restored(fs, home):
    everything = create(fs, home, [5] * 4)
    take(SplitLoader(home, numbers, 5), 3)
    loader = SplitLoader(home, numbers, 5)
    assert take(loader, 3) == everything[:15]
    state = loader.state_dict()
    assert take(loader) == everything
    loader.load_state_dict(state)
    take(loader, 1)  # Lightning fetches one batch when it sets a loader up.
    assert take(loader) == everything[10:]


def test_loaders_that_use_one_set_by_mistake_are_told_and_miss_nothing(fs, home):
    everything = create(fs, home, [4] * 8)
    take(first := iter(SplitLoader(home, numbers, 4)), 1)
    seen = take(second := iter(SplitLoader(home, numbers, 4)), 1)
    with pytest.raises(OSError, match="whole_epochs=False"):
        take(first)
    assert seen + take(second) == everything


def test_a_loader_that_is_overtaken_as_it_begins_is_told(fs, home, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.setattr(loader_module, "EpochConsumer", consumer)
        take(SplitLoader(home, numbers, 4))
        return consumer(*arguments)

    create(fs, home, [4] * 2)
    consumer = loader_module.EpochConsumer
    monkeypatch.setattr(loader_module, "EpochConsumer", overtaken)
    with pytest.raises(OSError, match="whole_epochs=False"):
        take(SplitLoader(home, numbers, 4))


def test_a_state_fits_a_new_copy_of_its_input_and_no_other(fs, home):
    everything = create(fs, home, [4] * 6, seed=1)
    loader = SplitLoader(home, numbers, 4, lookahead=0)
    seen, state = take(loader, 2), loader.state_dict()
    fs.remove_splits(home)
    create(fs, home, [4] * 6, seed=2)
    loader.load_state_dict(state)
    assert sorted(seen + take(loader)) == everything

    fs.remove_splits(home)
    create(fs, home, [4] * 7)
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="not those of the loader's state"):
        take(loader)
    with pytest.raises(ValueError, match="not of 'other'"):
        SplitLoader("other", numbers).load_state_dict(state)


def test_a_damaged_state_is_refused(home):
    loader, dice = SplitLoader(home, numbers), random.Random(0)
    wrong = [-1, 1 << 70, 1.5, [[1]], [["a", 1]], {}, b"00"]
    states = [loader.state_dict() | {key: dice.choice(wrong)} for key in [*loader.state_dict()] * 9]
    for state in (
        *states,
        {"loader": loader.state_dict()},
        loader.state_dict() | {"done": "z"},
        None,
    ):
        with pytest.raises(ValueError, match="state"):
            loader.load_state_dict(state)


def test_a_state_outlasts_the_namenodes_restart(make_cluster):
    cluster = make_cluster(0)
    everything = create(fs := cluster.connect(), "/set", [4] * 9, seed=3)
    loader = SplitLoader("/set", numbers, 4, client=fs)
    take(loader)
    seen = take(batches := iter(loader), 3)
    cluster.namenode.restart()
    assert sorted(seen + take(batches)) == everything


@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_that_cannot_be_read_raises_and_is_at_last_set_aside(fs, home, workers):
    def read(split):
        if split.index == 1:
            raise KeyError("no label")
        return numbers(split)

    create(fs, home, [2] * 3, attempts=1)
    loader, seen = SharingLoader(home, read, 2, lookahead=0, num_workers=workers), []
    with pytest.raises(KeyError, match=f"{home}/data/0001"):
        seen.extend(loader)
    with pytest.raises(OSError, match=r"gave up.*no label"):
        seen.extend(loader)
    assert take(seen) == [0, 1, 4, 5]


def test_mistakes_are_named(fs, home):
    with pytest.raises(FileNotFoundError, match="create_splits"):
        take(SplitLoader(home, numbers))
    create(fs, home, [1], mode="broadcast")
    with pytest.raises(ValueError, match="mode 'local' or 'queue'"):
        take(SplitLoader(home, numbers))
    with pytest.raises(ValueError, match="batch_size"):
        SplitLoader(home, numbers, 0)
    with pytest.raises(TypeError, match="num_worker"):
        SplitLoader(home, numbers, num_worker=2)


def test_a_trainer_takes_over_from_one_that_was_killed(fs, home):
    def killed(_):
        take(batches := iter(SplitLoader(home, numbers, 5)), 4)
        die()
        return batches

    everything = create(fs, home, [10] * 4, lease=0.5)
    run_ranks(1, killed, distributed=False)
    assert sorted(take(SharingLoader(home, numbers, 5, num_workers=2))) == everything[10:]


def test_trainers_that_share_a_set_go_on_when_one_is_restored(fs, home):
    everything = create(fs, home, [2] * 8)
    first, second = (SharingLoader(home, numbers, 2, lookahead=0) for _ in range(2))
    seen = take(going_on := iter(first), 2) + take(second, 1)
    state = second.state_dict()
    take(second, 2)
    second.load_state_dict(state)
    take(second, 1)
    assert sorted({*seen, *take(going_on)}) == everything


class PlainLoop(IterableDataset):
    def __init__(self, fs, name):
        self.fs, self.name = fs, name

    def __iter__(self):
        for split in self.fs.splits(self.name):
            with split:
                yield from numbers(split)


def test_the_plain_loop_ends_in_a_dataloader_and_still_waits_for_the_dead(fs, home):
    def killed(_):
        held = next(fs.splits(home))
        die()
        return held

    everything = create(fs, home, [100] * 4, lease=1)
    run_ranks(1, killed, distributed=False)
    assert (
        sorted(take(DataLoader(PlainLoop(fs, home), 10, num_workers=2, timeout=60))) == everything
    )
