"""Names and files, as the journal's changes build them."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from crail.namenode.state import changes as c
from crail.namenode.state.attrtable import AttrTable
from crail.namenode.state.backed import Backings, absent_bytes
from crail.namenode.state.backlog import DONE_AT_ONCE
from crail.namenode.state.blocklist import Splice, shifted, start_of, with_appended, with_replaced
from crail.namenode.state.blockpool import BlockPool
from crail.namenode.state.caches import Caches
from crail.namenode.state.changes import Change, shared_policy
from crail.namenode.state.clock import Clock, Footprint
from crail.namenode.state.drafts import Drafts
from crail.namenode.state.holders import Holders
from crail.namenode.state.kept import KeptVersions
from crail.namenode.state.nodes import Directory, File, Node, fill_inline
from crail.namenode.state.published import PublishedBlocks
from crail.namenode.state.tree import ROOT, TRASH, EarlierTimes, Tree
from crail.namenode.state.uploads import Uploads
from crail.wire import limits
from crail.wire.records import Policy

# The ttl of what release 0.1.0 kept for good in a directory with a ttl. It lasts until a move.
FOR_GOOD = math.inf


class Namespace(Tree):
    def __init__(self, pool: BlockPool, clock: Clock, footprint: Footprint) -> None:
        super().__init__(footprint)
        self.published = PublishedBlocks(pool, footprint)
        self.drafts = Drafts(self.published)
        self.backings = Backings(clock, footprint, self.nodes)
        self.caches = Caches(self.nodes)
        self.holders = Holders(footprint)
        self.kept = KeptVersions(self.published, footprint)
        self.attrs = AttrTable(footprint)
        self.uploads = Uploads(pool, self.drafts)
        # How often write-back has yet to go through each directory, and those that wait for that.
        self._spared: Counter[int] = Counter()
        self.unswept: list[int] = []
        self._pool = pool
        self._clock = clock
        self.appliers: dict[type, Callable[..., None]] = {
            c.FileCreated: self._file_created,
            c.DirectoryCreated: self._directory_created,
            c.Appended: self._appended,
            c.BlocksListed: self._blocks_listed,
            c.Rewritten: self._rewritten,
            c.Staged: self._staged,
            c.DraftUsed: self._draft_used,
            c.DraftDropped: self.drafts.drop,
            c.Merged: self._merged,
            c.Moved: self._moved,
            c.Removed: self._removed,
            c.PolicySet: self._policy_set,
            c.AttrsSet: self._attrs_set,
            c.CopiesChanged: self._copies_changed,
            c.UploadNoted: self.uploads.note,
            c.ResidencyChanged: self._residency_changed,
            **self.backings.appliers,
            c.TreesKept: self._trees_kept,
            c.TreesReleased: self._trees_released,
            **self.caches.appliers,
            **self.holders.appliers,
            **self.kept.appliers,
        }

    @property
    def is_sweeping(self) -> bool:
        return bool(self.trash or self._pool.backlog.blocks)

    def spare(self, directory: int, sign: int) -> None:
        """Keeps a directory from being swept, should it be removed, or stops doing so."""
        self._spared[directory] += sign
        if not self._spared[directory]:
            del self._spared[directory]
            if directory in self.unswept:
                self.unswept.remove(directory)
                self.trash.append(directory)

    def sweep(self, most: int = sys.maxsize) -> None:
        """Frees up to `most` removed nodes and blocks. Only their removal is journalled."""
        backlog = self._pool.backlog
        most -= backlog.work(most)
        while most > 0 and self.trash:
            directory = self.directory(self.trash[-1])
            if directory.inode in self._spared:
                self.unswept.append(self.trash.pop())
            elif directory.entries:
                node = directory.entries.any()
                directory.entries.discard(node.name)
                self._drop(node, directory, may_be_held=False)
                most -= min(len(node.blocks), DONE_AT_ONCE) if isinstance(node, File) else 0
            else:
                self._forget_emptied(directory)
                self.attrs.replace(directory.inode, b"")
            most -= 1 + (backlog.work(most) if backlog.blocks else 0)

    def snapshot(self) -> Iterator[Change]:
        """Changes that rebuild the tree as it is now, whatever happens while they are read."""
        self.settle()
        return itertools.chain(
            self.uploads.snapshot(),
            self.holders.snapshot(),
            [c.TreesKept((inode,)) for inode in self.kept_trees],
            self.kept.snapshot(),
            _as_changes(self.nodes.snapshot(), self._keep_earlier_times()),
            (c.AttrsSet(inode, attrs) for inode, attrs in self.attrs.snapshot()),
            self.backings.snapshot(),
            self.caches.snapshot(),
            self.drafts.snapshot(),
        )

    def _file_created(
        self,
        inode: int,
        parent: int,
        name: str,
        mtime: float,
        policy: Policy,
        id: int,
        size: int,
        head: bytes,
        blocks: tuple[bytes, ...],
        lease: int,
        since: float | None,
    ) -> None:
        above = self.directory(parent)
        old = above.entries.get(name)
        listed = with_appended((), blocks) if blocks else ()
        since = self._clock.note_change(mtime) if since is None else since
        # The file shares its parent's number and any name before it, which saves memory.
        parent, name = above.inode, old.name if old else name
        fields = inode, parent, name, mtime, policy, id, size, head, listed, since
        file = tuple.__new__(File, fields)
        if isinstance(old, File):
            self._swap_in(above, old, file)
            self._release(old)
        else:
            self._link(file, above)
            self._names_changed(above.inode)
        if blocks:
            self.published.adopt(blocks, policy[:2], lease)

    def _directory_created(
        self,
        inode: int,
        parent: int,
        name: str,
        mtime: float,
        policy: Policy,
        since: float | None,
        changed: float | None,
    ) -> None:
        stand_in = self.directory(inode)
        since = self._clock.note_change(mtime) if since is None else since
        new = Directory(inode, parent, name, mtime, policy, since, *stand_in[-2:])
        self._touch(new, since if changed is None else changed)
        if inode == ROOT:
            self._swap(stand_in, new)
        elif parent == TRASH:
            self._put_in_trash(new)
        else:
            self._link(new, self.directory(parent))
            self._names_changed(parent)
            # Noting it after its parent has it settled first.
            self._unsettled[inode] = self._unsettled.pop(inode)

    def _appended(
        self,
        inode: int,
        id: int,
        mtime: float,
        policy: Policy,
        size: int,
        head: bytes,
        blocks: tuple[bytes, ...],
        lease: int,
    ) -> None:
        old = self.nodes[inode]
        assert isinstance(old, File)
        head, inline = fill_inline(old, head)
        blocks = blocks or inline
        listed, dropped, _ = Splice().with_blocks(old.blocks, blocks, size)
        since = self._clock.note_change(mtime)
        new = File(old.inode, old.parent, old.name, mtime, policy, id, size, head, listed, since)
        self._swap(old, new)
        self.published.change_rule(old.blocks, old.copy_rule, new.copy_rule)
        self.published.release(dropped, new.copy_rule)
        self.published.adopt(blocks, new.copy_rule, lease)

    def _blocks_listed(self, inode: int, blocks: tuple[bytes, ...]) -> None:
        old = self.nodes[inode]
        assert isinstance(old, File)
        self._swap(old, old._replace(blocks=with_appended(old.blocks, blocks)))
        self.published.adopt(blocks, old.copy_rule, 0)

    def _staged(self, *fields: Any) -> None:
        change = c.Staged(*fields)
        self.drafts.stage(change, self.file(change.base))

    def _draft_used(self, inode: int, draft: int, start: int) -> None:
        old, blocks = self.nodes[inode], shifted(self.drafts.pop(draft).blocks, start)
        assert isinstance(old, File)
        self._swap(old, old._replace(blocks=with_appended(old.blocks, blocks)))
        self.published.change_rule(blocks, None, old.copy_rule)

    def _rewritten(
        self,
        inode: int,
        id: int,
        mtime: float,
        size: int,
        blocks: tuple[bytes, ...],
        lease: int,
        value: bytes | None,
        draft: int,
    ) -> None:
        old = self.nodes[inode]
        assert isinstance(old, File)
        splice = Splice()
        if draft:
            staged = self.drafts.pop(draft)
            self.published.change_rule(staged.blocks, None, old.copy_rule)
            splice = staged.splice
        listed, dropped, _ = splice.with_blocks(old.blocks, blocks, size if value is None else 0)
        head = old.head[: start_of(listed[0])] if listed else value or old.head[:size]
        since = self._clock.note_change(mtime)
        self._swap(
            old, File(id, old.parent, old.name, mtime, old.policy, id, size, head, listed, since)
        )
        self.attrs.replace(id, self.attrs.replace(inode, b""))
        self.backings.set_origin(id, origin := self.backings.set_origin(inode, None))
        if origin and origin.absent:
            self.backings.add_absent(id, -absent_bytes(dropped))
        self.caches.forget(inode)
        if self._must_keep(old):
            self.kept.add(old._replace(blocks=dropped), successor=id)
        else:
            self.published.release(dropped, old.copy_rule)
        self.published.adopt(blocks, old.copy_rule, lease)

    def _merged(self, inode: int, block: bytes, lease: int) -> None:
        old = self.nodes[inode]
        assert isinstance(old, File)
        listed, dropped, _ = Splice().with_blocks(old.blocks, (block,), old.size)
        self._swap(old, old._replace(blocks=listed))
        self.published.release(dropped, old.copy_rule)
        self.published.adopt((block,), old.copy_rule, lease)

    def _residency_changed(self, inode: int, blocks: tuple[bytes, ...], lease: int) -> None:
        if (old := self.file(inode)) is None:
            # A standby may have swept it from the trash by now.
            self.published.adopt(blocks, None, lease)
            self.published.release(blocks, None)
            return
        listed, dropped, _ = Splice().with_blocks(old.blocks, blocks, old.size)
        self._swap(old, old._replace(head=old.head[: start_of(listed[0])], blocks=listed))
        self.published.release(dropped, old.copy_rule)
        self.published.adopt(blocks, old.copy_rule, lease)
        self.backings.add_absent(inode, absent_bytes(blocks) - absent_bytes(dropped))

    def _moved(self, inode: int, parent: int, name: str, at: float | None) -> None:
        self.settle()
        old, above = self.nodes[inode], self.directory(parent)
        left = self.directory(old.parent)
        self._leave(old, left)
        left.entries.discard(old.name)
        new = old._replace(parent=above.inode, name=self._vacate(above, name))
        if old.policy.ttl == FOR_GOOD and above.inode != left.inode:
            new = new._replace(policy=shared_policy((*old.policy[:2], None)))
        self._link(self._changed(new, at), above)
        self._names_changed(left.inode)
        self._names_changed(above.inode)
        if at is not None:
            self._touch(left, self._clock.note_change(at))

    def _removed(self, inode: int, at: float | None) -> None:
        # A file can expire while it lies in the trash, and a standby may have swept it by then.
        if (node := self.nodes.get(inode)) and node.parent != TRASH:
            if isinstance(node, Directory):
                self.settle()
            above = self.directory(node.parent)
            above.entries.discard(node.name)
            self._drop(node, above)
            self._names_changed(above.inode)
            self._touch(above, None if at is None else self._clock.note_change(at))

    def _policy_set(self, inode: int, policy: Policy, at: float | None) -> None:
        old = self.nodes[inode]
        new = old._replace(policy=policy)
        if at is not None:
            new = self._changed(new._replace(since=self._clock.note_change(at)), at)
        if isinstance(old, File):
            self.published.change_rule(old.blocks, old.copy_rule, policy[:2])
        elif at is not None or policy.ttl != old.policy.ttl:
            self.schedule_scan(old, None)
            self._touch(old, None)
        self._swap(old, new)

    def _attrs_set(self, inode: int, attrs: bytes, at: float | None) -> None:
        self.attrs.replace(inode, attrs)
        if at is not None:
            old = self.nodes[inode]
            self._swap(old, self._changed(old, at))

    def _copies_changed(self, inode: int, packed: bytes) -> None:
        file = self.file(inode)
        if file is None or not file.blocks:
            self.kept.change_copies(inode, packed)
            return
        index = file.block_index(start_of(packed))
        self.drafts.follow_copies(inode, file.blocks[index], packed)
        self.published.change_copies(file.blocks[index], packed, file.copy_rule)
        self.nodes[inode] = new = file._replace(blocks=with_replaced(file.blocks, index, packed))
        self.directory(file.parent).entries.put(file.name, new)

    def _trees_kept(self, inodes: tuple[int, ...]) -> None:
        self.kept_trees.update(dict.fromkeys(inodes))

    def _trees_released(self, inodes: tuple[int, ...]) -> None:
        # As in `_removed`, a standby may have swept one that expired within a removed tree.
        for inode in self.kept_trees.keys() & inodes:
            del self.kept_trees[inode]
            self.trash.append(inode)

    def _changed(self, node: Node, at: float | None) -> Node:
        """Restarts the ttl of the directories above a node. A file's own ttl runs on."""
        if at is None:
            return node
        since = self._clock.note_change(at)
        self._touch(self.directory(node.parent), since)
        if isinstance(node, Directory):
            self._touch(node, since)
        elif not node.policy.ttl:
            return node._replace(since=since)
        return node

    def _vacate(self, directory: Directory, name: str) -> str:
        """Drops whatever has this name, which the caller gives to another node.

        Returns the text that the directory has for it, so that only one copy is kept.
        """
        if (old := directory.entries.get(name)) is None:
            return name
        self._drop(old, directory)
        return old.name

    def _drop(self, node: Node, parent: Directory, may_be_held: bool = True) -> None:
        self._leave(node, parent)
        if isinstance(node, Directory):
            if may_be_held and node.entries and (self.holders or self.kept.predecessors):
                self.kept_trees[node.inode] = None
            self._put_in_trash(node)
            self.caches.evictable.discard(node.inode)
            self.caches.forget(node.inode)
            return
        del self.nodes[node.inode]
        self._release(node, may_be_held)

    def _must_keep(self, file: File) -> bool:
        return bool(self.holders and file.blocks) or file.inode in self.kept.predecessors

    def _release(self, file: File, may_be_held: bool = True) -> None:
        if may_be_held and (self.holders or self.kept.predecessors) and self._must_keep(file):
            self.kept.add(file)
        elif file.blocks:
            self.published.release(file.blocks, file.copy_rule)
        if self.attrs.shards:
            self.attrs.replace(file.inode, b"")
        if self.caches.is_active:
            self.caches.forget(file.inode)
        if self.backings.origins.shards:
            self.backings.set_origin(file.inode, None)

    def _names_changed(self, directory: int) -> None:
        """A snapshot lists attributes after all nodes, so loading one removes none here."""
        if self.attrs.shards:
            self.attrs.drop_times(directory)


def _as_changes(nodes: Iterator[tuple[int, Node]], times: EarlierTimes) -> Iterator[Change]:
    for _, node in nodes:
        if isinstance(node, Directory):
            yield c.DirectoryCreated(*node[:6], times.get(node.inode, node.summary.changed))
            continue
        since = None if node.since == node.mtime else node.since
        if len(node.blocks) <= limits.PAGE_OF_BLOCKS:
            yield c.FileCreated(*node[:8], tuple(node.blocks), 0, since)
            continue
        # A long list comes in pieces, so that no step of the snapshot takes long.
        yield c.FileCreated(*node[:8], (), 0, since)
        rest = iter(node.blocks)
        while piece := tuple(itertools.islice(rest, limits.PAGE_OF_BLOCKS)):
            yield c.BlocksListed(node.inode, piece)
