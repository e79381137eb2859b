"""Hands out input to workers, at least once each, until it is done or has failed too often."""

import errno
import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from crail.namenode.state import changes as c
from crail.namenode.state import files
from crail.namenode.state.changes import Change
from crail.namenode.state.core import State
from crail.namenode.state.organizers import NAMED_FAILURES, SplitQueue
from crail.namenode.state.splitsets import DRAFT, SplitSet
from crail.wire import limits
from crail.wire.blocks import unpack_block
from crail.wire.errors import path_error
from crail.wire.splits import NoSplit, SplitAssignment, SplitsStatus, Worker

_LAPSES_AT_ONCE = 200
_BLOCKS_SAMPLED = 8
_LISTED_AT_ONCE = 64
_DIED = "its worker died or was cut off"
_REMOVED_EARLY = (
    "the splits were removed before all were done; "
    "call remove_splits only before the workers start, or after a loop has ended"
)


def remove(state: State, name: str, id: int = 0) -> None:
    """`id` is the set that the caller has worked on, if any. It spares another that is under way.

    In the mode "broadcast" each worker finishes in its own time, so the set waits for the others.
    """
    splits = state.splits.by_name.get(name)
    if splits is None or not (id in (0, splits.id) or splits.is_finished):
        return
    if id and splits.plan.mode == "broadcast" and not splits.is_finished:
        state.record(c.SplitsRemoved(splits.id, lingers=True))
    else:
        _discard(state, splits)


def take(
    state: State, name: str, id: int, worker: Worker, location: str | None
) -> SplitAssignment | NoSplit:
    """The worker's next split of the set `id` or, if that is 0, of the set that has the name."""
    splits = state.splits.by_id.get(id) if id else named(state, name)
    if splits is None:
        errors = state.splits.last_errors.get(id, {})
        return NoSplit(id, False, errors.get("") or errors.get(worker.name))
    require_complete(splits)
    splits.used_at = state.clock.uptime
    queue_name = splits.organizer.queue_name(worker.name)
    queue = splits.queues.get(queue_name)
    if queue is None:
        files.require_memory(state, name)
        queue = SplitQueue(splits.inputs.splits)
    elif queue_name and len(queue.held) > queue.holdings[worker.holder]:
        # The worker has restarted. Its earlier process's splits are freed now, not when they lapse.
        for number in [n for n, holder in queue.held.items() if holder != worker.holder]:
            state.record(c.SplitFailed(splits.id, queue_name, number, _DIED, keeps_place=True))
    if all(member.registration.location != location for member in state.pool.members.values()):
        location = None  # No split is stored there, so none need be located.
    picked = splits.organizer.pick(queue, location, functools.partial(_locations, state, splits))
    if picked is None:
        others_hold = len(queue.held) > queue.holdings[worker.holder]
        error = _set_aside(splits, queue) if queue.set_aside else None
        # The latest come first, since a split that the worker has lost track of is a recent one.
        own = (n for n, holder in reversed(queue.held.items()) if holder == worker.holder)
        count = min(queue.holdings[worker.holder], limits.BATCH)
        return NoSplit(splits.id, others_hold, error, tuple(itertools.islice(own, count)))
    state.record(c.SplitTaken(splits.id, queue_name, picked, worker.holder))
    splits.leases.renew((queue_name, picked), worker.client, state.clock.uptime)
    file, offset, size = splits.inputs.extent(index := splits.index(picked))
    return SplitAssignment(
        id=splits.id,
        number=picked,
        input_index=index,
        path=file.path,
        inode=file.inode,
        file_size=file.size,
        offset=offset,
        size=size,
        delimiter=splits.plan.delimiter if file.starts is None else None,
        header_size=file.header_size if offset else 0,
        lease=splits.plan.lease,
    )


def settle(
    state: State, id: int, worker: Worker, number: int, done: bool, failure: str | None = None
) -> None:
    """Work that is done counts even after its lease has lapsed."""
    if found := _queue(state, id, worker):
        _, name, queue = found
        if queue.is_open(number) if done else queue.held.get(number) == worker.holder:
            if done or failure is None:
                state.record(c.SplitSettled(id, name, number, done))
            else:
                state.record(c.SplitFailed(id, name, number, failure, keeps_place=False))


def renew(state: State, id: int, worker: Worker, number: int) -> bool:
    """Renews a split, or a set that is still a draft. False once the set has been removed."""
    if (splits := state.splits.by_id.get(id)) is None:
        return False
    splits.used_at = state.clock.uptime
    name = splits.organizer.queue_name(worker.name)
    if not splits.is_complete:
        splits.leases.renew(DRAFT, worker.client, state.clock.uptime)
    elif name in splits.queues and splits.queues[name].held.get(number) == worker.holder:
        splits.leases.renew((name, number), worker.client, state.clock.uptime)
    return True


def has_absent_holder(state: State, id: int) -> bool:
    splits = state.splits.by_id.get(id)
    return splits is not None and not all(map(state.presence.is_present, splits.leases.clients))


def named(state: State, name: str) -> SplitSet:
    if name not in state.splits.by_name:
        raise path_error(errno.ENOENT, name, "no splits have this name; see create_splits")
    return state.splits.by_name[name]


def require_complete(splits: SplitSet) -> None:
    if not splits.is_complete:
        raise path_error(errno.EAGAIN, splits.name, "the splits are still being created")


def lapse_leases(state: State) -> None:
    for change in list(itertools.islice(_lapses(state), _LAPSES_AT_ONCE)):
        state.record(change)
    spent = (
        splits for splits in state.splits.by_id.values() if _has_lingered_enough(state, splits)
    )
    for splits in list(itertools.islice(spent, _LAPSES_AT_ONCE)):
        _discard(state, splits)


def status(state: State, name: str) -> SplitsStatus:
    """In the mode "broadcast", a split counts once for each worker that has begun."""
    splits = named(state, name)
    queues = splits.queues.values()
    return SplitsStatus(
        total=splits.inputs.splits * max(1, len(queues)),
        done=sum(queue.done for queue in queues),
        leased=sum(len(queue.held) for queue in queues),
        failed=sum(len(queue.set_aside) for queue in queues),
    )


def statuses(state: State, after: str) -> list[tuple[str, SplitsStatus]]:
    names = state.splits.by_name.irange(after, inclusive=(False, True))
    return [(name, status(state, name)) for name in itertools.islice(names, _LISTED_AT_ONCE)]


def _lapses(state: State) -> Iterator[Change]:
    for id, splits in state.splits.by_id.items():
        seconds = splits.plan.lease if splits.is_complete else state.settings.lease_seconds
        for (name, number), client in splits.leases.lapsed(state.presence, seconds):
            if not splits.is_complete:
                yield c.SplitsRemoved(id)
            elif client is None:
                # It was unclaimed after the NameNode's restart, which is not the split's fault.
                yield c.SplitSettled(id, name, number, False)
            else:
                # A worker with a queue of its own goes on where it was.
                yield c.SplitFailed(id, name, number, _DIED, keeps_place=bool(name))


def _has_lingered_enough(state: State, splits: SplitSet) -> bool:
    return splits.lingers and (
        splits.is_finished or state.clock.uptime - splits.used_at > limits.PAUSE_SECONDS
    )


def _discard(state: State, splits: SplitSet) -> None:
    """Removes a set, and keeps the errors with which its loops must end."""
    queues = splits.queues or {"": SplitQueue(splits.inputs.splits)}
    errors = {n: _REMOVED_EARLY for n, q in queues.items() if q.set_aside or q.has_free}
    failing = ((n, q) for n, q in queues.items() if q.set_aside and not q.has_free)
    errors |= {n: _set_aside(splits, q) for n, q in itertools.islice(failing, _LISTED_AT_ONCE)}
    if errors:
        state.splits.note_errors(splits.id, errors)
    state.record(c.SplitsRemoved(splits.id))


def _set_aside(splits: SplitSet, queue: SplitQueue) -> str:
    """The error with which the loops of a queue end."""
    causes = []
    for number, cause in itertools.islice(queue.set_aside.items(), NAMED_FAILURES):
        file, offset, size = splits.extent(number)
        where = file.path if size == file.size else f"{file.path} from byte {offset}"
        causes.append(f"split {splits.index(number)}, {where}" + (f" ({cause})" if cause else ""))
    more = len(queue.set_aside) - len(causes)
    which = "; ".join(causes) + (f"; and {more} more" if more else "")
    remedy = "mend or remove that input, call remove_splits, and run again"
    return f"gave up after attempts={splits.plan.attempts} on {which}; {remedy}"


def _queue(state: State, id: int, worker: Worker) -> tuple[SplitSet, str, SplitQueue] | None:
    if splits := state.splits.by_id.get(id):
        name = splits.organizer.queue_name(worker.name)
        if name in splits.queues:
            return splits, name, splits.queues[name]
    return None


def _locations(state: State, splits: SplitSet, number: int) -> tuple[str, ...]:
    """Where the largest part of a split is stored, going by some of its blocks."""
    file, start, size = splits.extent(number)
    node = state.names.file(file.inode)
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
