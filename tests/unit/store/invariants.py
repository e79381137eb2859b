"""What must hold of the NameNode's state after every step."""

from collections import Counter

from crail.namenode.log.entries import unpack_entry
from crail.namenode.state.blockpool import layout_of
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File
from crail.namenode.state.placement import DISPOSABLE
from crail.namenode.state.tree import ROOT
from crail.wire.blocks import unpack_block


def pages_of(runs):
    return [page for start, length in runs for page in range(start, start + length)]


def replay_entries(entries, settings):
    state = State(settings)
    for entry in entries:
        for change in unpack_entry(entry).changes:
            state.apply(change)
    return state


def check_invariants(state):
    state.pool.backlog.work(1 << 30)
    state.names.settle()
    check_pages(state)
    check_tree(state)
    kept = state.names.kept
    assert kept.predecessors == {v.successor: n for n, v in kept.versions.items() if v.successor}
    layouts = Counter(
        layout_of(unpack_block(packed), node.copy_rule)
        for node in [*state.names.nodes.values(), *(v.file for v in kept.versions.values())]
        if isinstance(node, File)
        for packed in node.blocks
        if unpack_block(packed).is_stored
    )
    assert dict(state.pool.layouts) == dict(layouts)
    for number, member in state.pool.members.items():
        files = [*state.names.nodes.values(), *(v.file for v in kept.versions.values())]
        cached = (f for f in files if isinstance(f, File) and f.policy.replication == DISPOSABLE)
        copies = (c for f in cached for packed in f.blocks for c in unpack_block(packed).copies)
        runs = (run for copy in copies if copy.member == number for run in copy.runs)
        assert member.cached_pages == len(pages_of(runs))
    ordered = [inode for order in state.caches.orders for inode in order]
    assert len(set(ordered)) == len(ordered) == sum(map(len, state.caches.orders))
    assert state.caches.evictable.union(ordered) <= set(state.names.nodes)
    assert all(len(set(members)) == len(members) for _, members in layouts)
    rebuilt = State(state.settings)
    for change in state.snapshot():
        rebuilt.apply(change)
    assert durable(rebuilt) == durable(state)


def check_pages(state):
    """Every page is in exactly one place: none is owned twice, and none has leaked."""
    names = state.names
    files = [node for node in names.nodes.values() if isinstance(node, File)]
    files += [version.file for version in names.kept.versions.values()]
    lists = [each.blocks for each in [*files, *names.drafts.values()]]
    lists += [lease.blocks.values() for lease in state.pool.leases.values()]
    copies = [copy for blocks in lists for packed in blocks for copy in unpack_block(packed).copies]
    assert len({copy.generation for copy in copies}) == len(copies)
    for number, member in state.pool.members.items():
        owned = pages_of(run for copy in copies if copy.member == number for run in copy.runs)
        retired = pages_of(command.pages for command in member.reclaims if command.pages)
        retired += pages_of(run for task in member.tasks.values() for run in task.released)
        targets = [task.target for task in member.tasks.values() if task.target]
        copying = pages_of(run for target in targets for run in target.runs)
        free = pages_of(member.free)
        assert sorted(owned + retired + copying + free) == list(range(member.pages))
        counted = member.used_pages, member.retired_pages, member.free.pages
        assert counted == (len(owned), len(retired), len(free))


def check_tree(state):
    names = state.names
    directories = [node for node in names.nodes.values() if isinstance(node, Directory)]
    linked = []
    for directory in directories:
        for node in directory.entries.nodes():
            assert node is names.nodes[node.inode] is directory.entries.get(node.name)
            assert node.parent == directory.inode
            linked.append(node.inode)
        assert directory.summary.greatest() == greatest_beneath(directory)
    assert sorted([ROOT, *linked, *names.trash, *names.unswept, *names.kept_trees]) == sorted(
        names.nodes
    )
    assert names.files == len(names.nodes) - len(directories)
    assert names.ttl_directories == sum(bool(node.policy.ttl) for node in directories)
    mortal = (node for node in names.nodes.values() if node.policy.ttl and isinstance(node, File))
    assert list(names.deadlines) == sorted((n.since + n.policy.ttl, n.inode) for n in mortal)
    planned = [(d.summary.scan_at, d.inode) for d in directories if d.summary.scan_at is not None]
    assert list(names.scans) == sorted(planned)
    assert set(names.attrs) | set(state.backings.origins) <= set(names.nodes)


def greatest_beneath(directory):
    extents = [(0, 0, 0)]
    for node in directory.entries.nodes():
        is_file = isinstance(node, File)
        size, depth, until = (0, 0, 0) if is_file else greatest_beneath(node)
        if ttl := node.policy.ttl:
            until = max(until, (node.since if is_file else node.summary.changed) + ttl)
        extents.append((size + 1 + len(node.name.encode()), depth + 1, until))
    return tuple(map(max, zip(*extents, strict=True)))


def durable(state):
    """All that a restart must bring back."""
    names = state.names
    names.settle()
    names.uploads.forget_ended()
    return {
        "nodes": {
            inode: node if isinstance(node, File) else (*node[:6], node.summary.changed)
            for inode, node in names.nodes.items()
        },
        "kept": {
            inode: (file.policy, file.size, file.head, tuple(file.blocks), *rest)
            for inode, (file, *rest) in names.kept.versions.items()
        },
        "evictable": (state.caches.evictable, state.caches.had_evictable),
        "holders": (set(names.holders), set(names.kept_trees)),
        "attrs": dict(names.attrs),
        "origins": dict(state.backings.origins),
        "pending": {
            id: (dict(keys.by_id), keys.size, keys.deletions, keys.conflict_size)
            for id, keys in state.pending.by_backing.items()
            if keys.keys
        },
        "trees": list(state.pending.trees.values()),
        "backings": [
            (b.record, b.files, b.size, b.resident_files, b.absent, b.pins)
            for b in state.backings.by_id.values()
        ],
        "drafts": {id: _while_it_matters(names, draft) for id, draft in names.drafts.items()},
        "uploads": names.uploads,
        "clock": (state.clock.wall_offset, state.clock.last_change),
        "leases": {
            id: (dict(lease.blocks), lease.pages) for id, lease in state.pool.leases.items()
        },
        "members": {
            n: (m.registration, m.draining, m.used_pages) for n, m in state.pool.members.items()
        },
        "drained": list(state.pool.drained_ids),
        "sizes": state.footprint,
        "splits": list(map(_unordered, state.splits.snapshot())),
    }


def _while_it_matters(names, draft):
    base = names.file(draft.base)
    return draft if base and base.id == draft.version else draft._replace(splice=None)


def _unordered(change):
    return [set(field) if type(field) is tuple else field for field in change]
