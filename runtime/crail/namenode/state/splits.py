"""Hands out input to workers, at least once each."""

import errno
import functools
import itertools
from collections import Counter

from crail.namenode.state import changes as c
from crail.namenode.state import files, lookups
from crail.namenode.state.core import State
from crail.namenode.state.organizers import SplitQueue
from crail.namenode.state.splitsets import SplitSet, cost, count_splits
from crail.wire import limits
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error
from crail.wire.records import SplitAssignment, SplitPlan, Worker

_LAPSES_AT_ONCE = 200
_BLOCKS_SAMPLED = 8


def create(state: State, name: str, plan: SplitPlan, paths: tuple[str, ...]) -> None:
    if known := state.splits.by_name.get(name):
        if known.plan != plan:
            raise path_error(errno.EEXIST, name, "splits of this name exist, with other arguments")
        return
    nodes = [lookups.existing_file(state, path) for path in paths]
    count = sum(count_splits(node.size, plan.size) for node in nodes)
    if count > limits.SPLITS:
        raise ValueError(f"{count} splits are over the limit of {limits.SPLITS}; raise their size")
    inputs = tuple((path, node.inode, node.size) for path, node in zip(paths, nodes, strict=True))
    files.require_memory(state, name, cost(inputs, count))
    state.record(c.SplitsCreated(state.new_id(), name, plan, inputs))


def remove(state: State, name: str) -> None:
    state.record(c.SplitsRemoved(_named(state, name).id))


def take(state: State, name: str, worker: Worker, location: str | None) -> SplitAssignment | bool:
    """The worker's next split or, with none free, whether other workers still hold any."""
    splits = _named(state, name)
    queue_name = splits.organizer.queue_name(worker.name)
    queue = splits.queues.get(queue_name)
    if queue is None:
        files.require_memory(state, name)
        queue = SplitQueue(splits.count)
    elif queue_name and len(queue.held) > queue.holdings[worker.holder]:
        # The worker has restarted. Its earlier process's splits are freed now, not when they lapse.
        for index in [i for i, holder in queue.held.items() if holder != worker.holder]:
            state.record(c.SplitSettled(splits.id, queue_name, index, False))
    picked = splits.organizer.pick(queue, location, functools.partial(_locations, state, splits))
    if picked is None:
        return len(queue.held) > queue.holdings[worker.holder]
    state.record(c.SplitTaken(splits.id, queue_name, picked, worker.holder))
    renew(state, splits.id, worker, picked)
    (path, inode, file_size), offset, size = splits.extent(picked)
    plan = splits.plan
    return SplitAssignment(
        splits.id, picked, path, inode, file_size, offset, size, plan.delimiter, plan.lease
    )


def settle(state: State, id: int, worker: Worker, index: int, done: bool) -> None:
    """Work that is done counts even after its lease has lapsed."""
    if found := _queue(state, id, worker):
        _, name, queue = found
        open_still = index in queue.held or index in queue.returned
        if open_still if done else queue.held.get(index) == worker.holder:
            state.record(c.SplitSettled(id, name, index, done))


def renew(state: State, id: int, worker: Worker, index: int) -> bool:
    """False once the set has been removed."""
    if found := _queue(state, id, worker):
        splits, name, queue = found
        if queue.held.get(index) == worker.holder:
            splits.leases.renew((name, index), worker.client, state.clock.uptime)
    return found is not None


def lapse_leases(state: State) -> None:
    lapsed = (
        c.SplitSettled(splits.id, name, index, False)
        for splits in state.splits.by_id.values()
        for (name, index), _ in splits.leases.lapsed(state.presence, splits.plan.lease)
    )
    for change in list(itertools.islice(lapsed, _LAPSES_AT_ONCE)):
        state.record(change)


def _named(state: State, name: str) -> SplitSet:
    if name not in state.splits.by_name:
        raise path_error(errno.ENOENT, name, "no splits have this name; see create_splits")
    return state.splits.by_name[name]


def _queue(state: State, id: int, worker: Worker) -> tuple[SplitSet, str, SplitQueue] | None:
    if splits := state.splits.by_id.get(id):
        name = splits.organizer.queue_name(worker.name)
        if name in splits.queues:
            return splits, name, splits.queues[name]
    return None


def _locations(state: State, splits: SplitSet, index: int) -> tuple[str, ...]:
    """Where the largest part of a split is stored, going by some of its blocks."""
    (_, inode, _), start, size = splits.extent(index)
    node = state.names.file(inode)
    if node is None or not node.blocks:
        return ()
    first, last = node.block_index(start), node.block_index(start + size - 1)
    stride = (last - first) // _BLOCKS_SAMPLED + 1
    shares = Counter[str]()
    for block in map(unpack_block, node.blocks[first : last + 1 : stride]):
        overlap = min(start + size, block.start + block.size) - max(start, block.start)
        for location in {
            state.pool.members[copy.member].registration.location for copy in block.copies
        }:
            shares[location] += overlap
    most = max(shares.values(), default=0)
    return tuple(location for location, share in shares.items() if share == most)
