"""Puts nodes and listings into libfuse's structures."""

import ctypes
import errno
import threading
from ctypes import addressof

from crail.mount import libfuse
from crail.mount.libfuse import Caller, EntryReply
from crail.mount.listing import Item, Listing
from crail.mount.metadata import Metadata
from crail.mount.nodes import FRESH_SECONDS, Node, NodeTable

# Programs size their buffers by this.
_PREFERRED_IO = 128 << 10
_BILLION = 1_000_000_000


class Scratch(threading.local):
    """A thread's buffer for replies, which grows to the largest that it has made."""

    view = memoryview(b"")
    address = 0

    def take(self, size: int) -> memoryview:
        if size > len(self.view):
            memory = (ctypes.c_ubyte * size)()
            self.view, self.address = memoryview(memory).cast("B"), addressof(memory)
        return self.view[:size]


class Replies:
    def __init__(self, nodes: NodeTable, is_shared: bool) -> None:
        self._nodes = nodes
        # With several users the kernel must ask for each `stat`, since the owner is the caller.
        self._is_shared = is_shared
        self.scratch = Scratch()

    def entry(self, node: Node, caller: Caller) -> EntryReply:
        reply = EntryReply(node.number)
        _fill(reply.stat, node, caller)
        reply.name_seconds, reply.stat_seconds = node.let_kernel_remember(), self._seconds(node)
        return reply

    def send_entry(self, request: int, node: Node, caller: Caller) -> None:
        reply = self.entry(node, caller)
        if libfuse.reply_entry(request, addressof(reply)):
            self._nodes.forget(node.number, 1)

    def send_stat(self, request: int, node: Node, caller: Caller) -> None:
        _fill(stat := libfuse.Stat(), node, caller)
        libfuse.reply_stat(request, addressof(stat), self._seconds(node))

    def send_value(self, request: int, value: bytes, room: int) -> None:
        """For extended attributes, where a `room` of 0 asks for the size."""
        if not room:
            libfuse.reply_size(request, len(value))
        elif len(value) > room:
            libfuse.reply_error(request, errno.ERANGE)
        else:
            libfuse.reply_bytes(request, value, len(value))

    def send_listing(
        self, request: int, listing: Listing, position: int, room: int, caller: Caller | None
    ) -> None:
        """With a `caller`, each name comes with its node, which spares the kernel a lookup."""
        items, blank, filled = listing.items_from(position), EntryReply(), 0
        self.scratch.take(room)
        start = self.scratch.address
        add = libfuse.add_entry if caller else libfuse.add_name
        for item in items:
            name, position = item[0].encode(), position + 1
            # With no room, libfuse only says how much an item needs.
            if caller and filled + add(request, None, 0, name, None, 0) > room:
                break
            node = self._node_for(listing, item) if caller else None
            reply = (
                self.entry(node, caller) if node and caller else _name_only(blank, listing, item)
            )
            described = addressof(reply if caller else reply.stat)
            size = add(request, start + filled, room - filled, name, described, position)
            if filled + size > room:
                break
            filled += size
        libfuse.reply_bytes(request, start, filled)

    def _seconds(self, node: Node) -> float:
        """For how long the kernel may answer a `stat` by itself."""
        # A directory's time changes when a new file in it is closed, unknown to the kernel.
        if self._is_shared or node.unstored:
            return 0.0
        return FRESH_SECONDS if node.opened and node.opened.is_ahead else node.fresh_for

    def _node_for(self, listing: Listing, item: Item) -> Node | None:
        """None unless the NameNode's word on this name is sure to be the latest."""
        (name, entry), directory = item, listing.node
        if isinstance(entry, Node) or directory.changed_at >= listing.asked_at:
            return None
        with self._nodes.lock:
            known = directory.child(name)
            if known is not None and known.id != entry.id:
                return None
            if known is not None and known.checked_at > listing.asked_at:
                return self._nodes.tell(known)
            return self._nodes.found(directory, name, entry, listing.asked_at)


def _name_only(reply: EntryReply, listing: Listing, item: Item) -> EntryReply:
    name, described = item
    described = listing.node.child(name) or described
    metadata = described.metadata if isinstance(described, Node) else Metadata.of(described)
    reply.stat.st_ino, reply.stat.st_mode = described.inode, metadata.mode
    return reply


def _fill(stat: libfuse.Stat, node: Node, caller: Caller) -> None:
    mode, atime, mtime, ctime, uid, gid = node.metadata[:6]
    stat.st_ino, stat.st_mode = node.inode, mode
    # For a directory, 1 tells `find` that the number of its subdirectories is unknown.
    stat.st_nlink = 0 if node.is_removed else 1
    stat.st_uid = caller.uid if uid is None else uid
    stat.st_gid = caller.gid if gid is None else gid
    stat.st_size, stat.st_blocks, stat.st_blksize = (
        node.size,
        (node.size + 511) // 512,
        _PREFERRED_IO,
    )
    stat.st_atimespec = divmod(atime, _BILLION)
    stat.st_mtimespec = divmod(mtime, _BILLION)
    stat.st_ctimespec = divmod(ctime, _BILLION)
