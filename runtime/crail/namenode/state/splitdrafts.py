"""Creates sets of splits, a page of files at a time, and compares a set with its input as it is."""

import errno

from crail.namenode.state import changes as c
from crail.namenode.state import files, lookups
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.namenode.state.splitinputs import Input
from crail.namenode.state.splitsets import DRAFT, SplitSet
from crail.wire import limits
from crail.wire.errors import path_error
from crail.wire.splits import FileCuts, FoundSplits, SplitPlan


def begin(state: State, name: str, plan: SplitPlan, client: int) -> FoundSplits:
    if known := state.splits.by_name.get(name):
        if known.plan != plan._replace(knows_formats=known.plan.knows_formats):
            raise _exists(name, "with other arguments")
        return FoundSplits(
            known.id, "complete" if known.is_complete else "another's", known.plan.knows_formats
        )
    files.require_memory(state, name)
    state.record(c.SplitsCreated(id := state.new_id(), name, plan, (), is_complete=False))
    state.splits.by_id[id].leases.renew(DRAFT, client, state.clock.uptime)
    return FoundSplits(id, "yours", plan.knows_formats)


def add_inputs(
    state: State, id: int, page: tuple[tuple[str, FileCuts | None], ...], is_last: bool
) -> bool:
    draft = state.splits.by_id.get(id)
    if draft is None or draft.is_complete:
        return False
    inputs = [Input(path, *cuts) if cuts else _as_it_is(state, path) for path, cuts in page]
    added = sum(file.count_splits(draft.plan.size) for file in inputs)
    if draft.inputs.splits + added > limits.SPLITS:
        remedy = "raise their size, or make several sets"
        raise ValueError(f"the input has more splits than the limit of {limits.SPLITS}; {remedy}")
    packed = tuple(file.pack() for file in inputs)
    files.require_memory(state, draft.name, draft.memory_for(packed, added))
    state.record(c.SplitInputsAdded(id, packed, is_last))
    return True


def compare_inputs(
    state: State, id: int, first: int, paths: tuple[str, ...], is_last: bool
) -> None:
    """Passes if the set has been removed meanwhile, because its workers have then finished it."""
    if (splits := state.splits.by_id.get(id)) is None:
        return
    count = len(splits.inputs.packed)
    for number, path in enumerate(paths, first):
        if number >= count:
            raise _changed(splits, f"{path} is new")
        old = splits.inputs[number]
        if old.path != path and state.names.find(old.path):
            raise _changed(splits, f"{path} is new")
        _require_unchanged(state, splits, old)
    if is_last and first + len(paths) < count:
        raise _changed(splits, f"{splits.inputs[first + len(paths)].path} is gone")


def _require_unchanged(state: State, splits: SplitSet, old: Input) -> None:
    node = state.names.find(old.path)
    if not isinstance(node, File):
        raise _changed(splits, f"{old.path} is gone")
    if (node.inode, node.size) != (old.inode, old.size):
        raise _changed(splits, f"{old.path} has been written since")


def _as_it_is(state: State, path: str) -> Input:
    file = lookups.existing_file(state, path)
    return Input(path, file.inode, file.size)


def _changed(splits: SplitSet, how: str) -> OSError:
    return _exists(splits.name, f"and their input has changed ({how})")


def _exists(name: str, difference: str) -> OSError:
    remedy = "call remove_splits first to start anew, or use another name"
    return path_error(errno.EEXIST, name, f"splits of this name exist, {difference}; {remedy}")
