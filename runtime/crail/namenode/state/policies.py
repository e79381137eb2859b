"""Changes the policies of files and directories in place. Repair then makes the copies follow."""

import errno

from crail.namenode.state import caching
from crail.namenode.state import changes as c
from crail.namenode.state.changes import shared_policy
from crail.namenode.state.core import State
from crail.namenode.state.namespace import FOR_GOOD
from crail.namenode.state.nodes import File, Node
from crail.wire import limits
from crail.wire.errors import path_error
from crail.wire.records import Policy, PolicyField


def configure(
    state: State,
    paths: tuple[str, ...],
    given: Policy,
    cleared: tuple[PolicyField, ...],
    now: float,
) -> int:
    """Sets what is `given` and clears what is `cleared`. Returns how many of the paths exist."""
    if state.pool.backlog.blocks > limits.FILE_BLOCKS:
        raise path_error(errno.EAGAIN, paths[0], "earlier changes are still being carried out")
    changes: list[c.PolicySet] = []
    found, checked = 0, set[Policy]()
    for path in paths:
        if (node := state.names.find(path)) is None:
            continue
        found += 1
        state.backings.require_no_ttl(path, given)
        policy = _changed(state, node, given, cleared)
        # A directory is checked too, or a recursive change would fail only after changing its top.
        needs_members = given.tier or given.replication or (isinstance(node, File) and node.blocks)
        if needs_members and policy[:2] != node.policy[:2] and policy not in checked:
            _require_members(state, path, policy)
            checked.add(policy)
        restarts_clock = given.ttl or policy.ttl != node.policy.ttl
        if restarts_clock or policy != node.policy:
            changes.append(c.PolicySet(node.inode, policy, now if restarts_clock else None))
    for change in changes:
        state.record(change)
        if given.replication or "replication" in cleared:
            caching.note_replication(state, change.inode)
    return found


def _changed(state: State, node: Node, given: Policy, cleared: tuple[PolicyField, ...]) -> Policy:
    # A file holds the defaults themselves. A tier of 0, unlike none, has its copies moved there.
    default = Policy(0, state.settings.replication) if isinstance(node, File) else Policy()
    if node.policy.ttl == FOR_GOOD:
        # Clearing this would hand it to its directory's ttl, the opposite of what is meant.
        default = default._replace(ttl=FOR_GOOD)
    kept = node.policy._replace(**{field: getattr(default, field) for field in cleared})
    return shared_policy(given.over(kept))


def _require_members(state: State, path: str, policy: Policy) -> None:
    """Copies that can never be made would keep files from being written, or drained."""
    tier, needed = policy.tier or 0, abs(policy.replication or 1)
    members = state.pool.members.values()
    found = sum(not m.draining and m.registration.tier >= tier for m in members)
    if found < needed:
        where = f" in tier {tier} or above" if tier else ""
        cause = (
            f"replication={needed} needs {needed} DataNodes"
            if needed > 1
            else "it needs a DataNode"
        )
        remedy = "add DataNodes first (`crail status` lists them)"
        raise path_error(errno.ENOSPC, path, f"{cause}{where}, found {found}; {remedy}")
