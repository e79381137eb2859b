"""What must hold of the NameNode's state after every step."""

from collections import Counter

from crail.namenode.state.blockpool import layout_of
from crail.namenode.state.core import State
from crail.namenode.state.namespace import ROOT, TRASH
from crail.namenode.state.nodes import File
from crail.wire.blocks import unpack_block


def pages_of(runs):
    return [page for start, length in runs for page in range(start, start + length)]


def check_invariants(state):
    check_pages(state)
    check_tree(state)
    layouts = Counter(
        layout_of(unpack_block(packed), node.copy_rule)
        for node in state.names.nodes.values()
        if isinstance(node, File)
        for packed in node.blocks
    )
    assert dict(state.pool.layouts) == dict(layouts)
    assert all(len(set(members)) == len(members) for _, members in layouts)
    rebuilt = State(state.settings)
    for change in state.snapshot():
        rebuilt.apply(change)
    assert durable(rebuilt) == durable(state)


def check_pages(state):
    """Every page is in exactly one place: none is owned twice, and none has leaked."""
    copies = [
        copy
        for block in [*state.names.blocks(), *state.pool.leased_blocks()]
        for copy in block.copies
    ]
    assert len({copy.generation for copy in copies}) == len(copies)
    for number, member in state.pool.members.items():
        owned = pages_of(run for copy in copies if copy.member == number for run in copy.runs)
        retired = pages_of(command.wipe for command in member.reclaims if command.wipe)
        retired += pages_of(run for task in member.tasks.values() for run in task.released)
        targets = [task.target for task in member.tasks.values() if task.target]
        copying = pages_of(run for target in targets for run in target.runs)
        free = pages_of(member.free)
        assert sorted(owned + retired + copying + free) == list(range(member.pages))
        counted = member.used_pages, member.retired_pages, member.free.pages
        assert counted == (len(owned), len(retired), len(free))


def check_tree(state):
    names = state.names
    linked = [
        (parent, name, inode)
        for parent, directory in names.entries.items()
        for name, inode in directory.items()
    ]
    expected = [
        (node.parent, node.name, node.inode)
        for node in names.nodes.values()
        if node.inode != ROOT and node.inode not in names.trash
    ]
    assert sorted(linked) == sorted(expected)
    assert all(node.parent in (TRASH, *names.entries) for node in names.nodes.values())
    mortal = (node for node in names.nodes.values() if node.policy.ttl and isinstance(node, File))
    assert list(names.expiries) == sorted((n.mtime + n.policy.ttl, n.inode) for n in mortal)


def durable(state):
    """All that a restart must bring back."""
    return {
        "nodes": state.names.nodes,
        "leases": {id: lease.blocks for id, lease in state.pool.leases.items()},
        "members": {
            n: (m.registration, m.draining, m.used_pages) for n, m in state.pool.members.items()
        },
        "drained": list(state.pool.drained_ids),
        "sizes": state.footprint,
        "splits": list(map(_unordered, state.splits.snapshot())),
    }


def _unordered(change):
    return [set(field) if type(field) is tuple else field for field in change]
