"""Makes a directory a backed one, and an ordinary one again. Neither touches the bucket."""

import errno
from collections.abc import Iterator

from crail.namenode.state import admission, caching, files, lookups, residency, tracking
from crail.namenode.state import changes as c
from crail.namenode.state.backed import Backing
from crail.namenode.state.backing import ordering, outcomes
from crail.namenode.state.core import State
from crail.namenode.state.nodes import Directory, File, nodes_beneath
from crail.wire import limits
from crail.wire.backing import BackingOptions
from crail.wire.errors import path_error
from crail.wire.paths import names_of


def attach(state: State, path: str, options: BackingOptions, now: float) -> Backing:
    """The options of the latest server hold, so that servers can be replaced one at a time."""
    backing = state.backings.covering(path)
    if backing is None or backing.path != path:
        _require_free(state, path, options)
        if tree := state.names.find(path):
            admission.require_memory_to_note(state, path, tree, keys_each=1)
        files.mkdir(state, path, None, now)
        id, inode = state.new_id(), lookups.existing(state, path).inode
        state.record(c.BackingSet(id, inode, path, *options))
        if options.write_back:
            tracking.attached(state, state.backings.by_id[id], now)
        return state.backings.by_id[id]
    if backing.is_detaching:
        raise path_error(errno.EINPROGRESS, path, "it is being detached")
    record = backing.record._replace(**options._asdict())
    if options.url != backing.url:
        # A mistake in the URL can be put right for as long as nothing has come from it.
        # Deletions that are still to be made must never reach another bucket.
        is_used = state.names.directory(backing.inode).entries or state.pending.of(backing.id).keys
        if backing.files or (backing.is_listed and is_used):
            remedy = "use another --path, or first run `crail backing --detach` with this one"
            raise path_error(errno.EEXIST, path, f"it is backed by {backing.url}; {remedy}")
        record = record._replace(is_listed=False)
    if not (options.preload and record.is_listed):
        record = record._replace(is_preloaded=False)
    if record != (before := backing.record):
        state.record(record)
        if record.write_back and not before.write_back:
            tracking.attached(state, backing, now)
    return backing


def _require_free(state: State, path: str, options: BackingOptions) -> None:
    backings = state.backings
    if not names_of(path):
        raise path_error(errno.EINVAL, path, "the root cannot be backed; name a directory in it")
    for other in filter(None, [backings.covering(path), *backings.within(path)]):
        cause = f"{other.path} is backed already, and one backed directory cannot lie in another"
        raise path_error(errno.EINVAL, path, cause)
    caching.require_apart_from_evictable(state, path)
    if len(backings.by_id) >= limits.BACKED_DIRECTORIES:
        cause = f"a cluster may have {limits.BACKED_DIRECTORIES} backed directories"
        raise path_error(errno.ENOSPC, path, cause)
    node = state.names.find(path)
    if isinstance(node, File):
        raise path_error(errno.ENOTDIR, path)
    if node is not None and node.policy.ttl:
        raise path_error(errno.EINVAL, path, "it has a ttl; clear that with `crail set` first")
    if node is not None and node.entries and not options.write_back:
        cause = "it holds files, which a read-only bucket could not take"
        raise path_error(errno.ENOTEMPTY, path, f"{cause}; move them, or use another --path")


def detach(state: State, backing: Backing) -> Iterator[None]:
    """Removes the clean files, and keeps all others as ordinary ones. Yields after each node."""
    names = state.names
    for pending in state.pending.of(backing.id).under(""):
        if heir := ordering.departed_heir(state, backing, pending):
            outcomes.disown(state, heir)
        state.record(c.KeySettled(backing.id, pending.key))
        yield
    for node in nodes_beneath([names.directory(backing.inode)]):
        if isinstance(node, Directory):
            if not node.entries and node.inode != backing.inode:
                state.record(c.Removed(node.inode))
        elif residency.is_clean(state, node):
            state.record(c.Removed(node.inode))
        elif state.backings.origin(node.inode):
            state.record(c.OriginSet(node.inode, b""))
        yield
    state.record(c.BackingRemoved(backing.id))
    if not names.directory(backing.inode).entries:
        state.record(c.Removed(backing.inode))
