"""Lets a trainer go through a set of splits again: for its next epoch, or from a checkpoint.

A set that is begun anew keeps its input and gets another id. So nothing that its earlier workers
hold or settle counts any more, and nobody waits for their leases.
"""

from crail.namenode.state import changes as c
from crail.namenode.state import files
from crail.namenode.state.core import State
from crail.namenode.state.splits import named, require_complete
from crail.wire import limits
from crail.wire.splits import SplitsEpoch

_BEGUN_ANEW = (
    "a SplitLoader has begun these splits anew before all were done; "
    "give each loader a set of its own name or, to share one, give all whole_epochs=False"
)


def find(state: State, name: str) -> SplitsEpoch:
    require_complete(splits := named(state, name))
    return SplitsEpoch(
        id=splits.id,
        first_id=splits.first_id,
        epoch=splits.epoch,
        seed=splits.seed,
        is_begun=bool(splits.queues),
        plan=splits.plan,
        digest=splits.inputs.digest,
    )


def restart(state: State, id: int, epoch: int, seed: int | None) -> int:
    """Returns the set's new id, or 0 if it has been removed or restarted meanwhile."""
    splits = state.splits.by_id.get(id)
    if splits is None or not splits.is_complete or splits.plan.mode == "broadcast":
        return 0
    # A loader may be about to begin, and must not take the set's old id for a finished one.
    if not splits.queues or any(it.has_free or it.set_aside for it in splits.queues.values()):
        state.splits.note_errors(id, {"": _BEGUN_ANEW})
    state.record(c.SplitsRestarted(id, new_id := state.new_id(), epoch, seed))
    return new_id


def finish(state: State, id: int, numbers: tuple[int, ...]) -> None:
    """Marks splits done, whether or not they have been handed out. It is quickest in order."""
    splits = state.splits.by_id.get(id)
    if splits is None or not splits.is_complete or splits.plan.mode == "broadcast":
        return
    if any(number >= splits.inputs.splits for number in numbers):
        raise ValueError(f"the set {splits.name!r} has only {splits.inputs.splits} splits")
    if "" not in splits.queues:
        files.require_memory(state, splits.name)
    may_pass = limits.BATCH
    for number in numbers:
        cursor = splits.queues[""].cursor if "" in splits.queues else 0
        # A queue keeps nothing for a done split behind its cursor, so the cursor is moved along.
        passed = range(cursor, number) if number - cursor <= may_pass else range(0)
        may_pass -= len(passed)
        for each in *passed, number:
            queue = splits.queues.get("")
            if queue is None or queue.is_free(each):
                state.record(c.SplitTaken(id, "", each, 0))
                state.record(c.SplitSettled(id, "", each, each == number))
            elif each == number and queue.is_open(each):
                state.record(c.SplitSettled(id, "", each, True))
