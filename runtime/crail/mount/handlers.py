"""Answers the kernel's requests. Each method has the name and arguments that libfuse gives it."""

import ctypes
import errno
import itertools
import logging
import os
import stat
import time
from collections.abc import Callable
from typing import Any

from crail.mount import libfuse, permissions
from crail.mount.filesystem import FileSystem
from crail.mount.libfuse import Caller, reply_error
from crail.mount.listing import Listing
from crail.mount.mapped_writes import MappedWrites
from crail.mount.metadata import RESERVED, Metadata
from crail.mount.nodes import Node
from crail.mount.permissions import CHANGE_NAMES
from crail.mount.replies import Replies
from crail.mount.workers import MOST_THREADS
from crail.mount.write_behind import WriteBehind
from crail.wire import limits
from crail.wire.arena import PAGE
from crail.wire.errors import describe

log = logging.getLogger(__name__)

_RENAME_NOREPLACE = 1
_USER = b"user."
_MAY_WRITE = 1
# The store counts no inodes. Some programs take 0 for a full disk.
_FREE_INODES = 1 << 32
# Programs meet these in the ordinary course of things. All other errors are logged, since only
# their number reaches the caller.
_ORDINARY = {
    *(errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR, errno.ENODATA),
    *(errno.ENAMETOOLONG, errno.EPERM, errno.EOPNOTSUPP, errno.EINVAL, errno.EILSEQ, errno.E2BIG),
    errno.EROFS,
}
_TRANSFERS = "read", "write", "flush", "fsync"


class Handlers:
    def __init__(self, filesystem: FileSystem, is_read_only: bool, is_shared: bool) -> None:
        self._fs, self._nodes, self._contents = filesystem, filesystem.nodes, filesystem.contents
        self._is_read_only = is_read_only
        self._replies = Replies(self._nodes, is_shared)
        self.write_behind = WriteBehind(self._nodes, self._contents)
        self._mapped_writes = MappedWrites(_answering("write", self._publish_and_answer))
        self._listings: dict[int, Listing] = {}
        self._handles = itertools.count(1)

    def table(self) -> dict[str, Callable[..., None]]:
        names = (name for name, takes in libfuse.HANDLERS.items() if takes is not None)
        return {name: _answering(name, getattr(self, name)) for name in names} | {"init": self.init}

    def init(self, _: int, connection: Any) -> None:
        settings = connection.contents
        # A node's pages are always its own version's, so a new time is no reason to drop them.
        settings.disable_capability(libfuse.Capability.AUTO_INVAL_DATA)
        # The kernel then clears the set-user-id bit itself.
        settings.disable_capability(libfuse.Capability.HANDLE_KILLPRIV)
        # Reads ahead must leave some threads for other calls.
        settings.max_background = MOST_THREADS * 3 // 4

    # Names

    def lookup(self, request: int, parent: int, name: bytes) -> None:
        caller, directory = self._allowed(request, parent, os.X_OK)
        node = self._fs.look_up(directory, _text(name, errno.ENOENT))
        self._replies.send_entry(request, node, caller)

    def forget(self, request: int, number: int, count: int) -> None:
        self._nodes.forget(number, count)
        libfuse.reply_nothing(request)

    def mkdir(self, request: int, parent: int, name: bytes, mode: int) -> None:
        caller, directory = self._allowed(request, parent, CHANGE_NAMES)
        node = self._fs.make_directory(directory, _text(name), stat.S_IFDIR | stat.S_IMODE(mode))
        self._replies.send_entry(request, node, caller)

    def mknod(self, request: int, parent: int, name: bytes, mode: int, _: int) -> None:
        caller, directory = self._allowed(request, parent, CHANGE_NAMES)
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise OSError(errno.EPERM, "the store keeps no devices")
        node = self._fs.make_special(directory, _text(name), mode)
        self._replies.send_entry(request, node, caller)

    def symlink(self, request: int, target: bytes, parent: int, name: bytes) -> None:
        caller, directory = self._allowed(request, parent, CHANGE_NAMES)
        node = self._fs.make_special(directory, _text(name), stat.S_IFLNK | 0o777, target)
        self._replies.send_entry(request, node, caller)

    def readlink(self, request: int, number: int) -> None:
        libfuse.reply_link(request, self._fs.read_link(self._nodes[number]))

    def link(self, request: int, *_: object) -> None:
        raise OSError(errno.EPERM, "the store keeps no hard links")

    def unlink(self, request: int, parent: int, name: bytes) -> None:
        self._fs.remove(self._allowed(request, parent, CHANGE_NAMES)[1], _text(name))
        reply_error(request, 0)

    rmdir = unlink

    def rename(
        self, request: int, parent: int, name: bytes, new_parent: int, new_name: bytes, flags: int
    ) -> None:
        if flags & ~_RENAME_NOREPLACE:
            raise OSError(errno.EINVAL, "names cannot be exchanged")
        old, new = (self._allowed(request, each, CHANGE_NAMES)[1] for each in (parent, new_parent))
        self._fs.rename(old, _text(name), new, _text(new_name), may_replace=not flags)
        reply_error(request, 0)

    def opendir(self, request: int, number: int, file: Any) -> None:
        listing = Listing(self._allowed(request, number, os.R_OK)[1], self._fs.list_page)
        file.contents.fh = handle = next(self._handles)
        self._listings[handle] = listing
        if libfuse.reply_open(request, file):
            del self._listings[handle]

    def readdir(self, request: int, _: int, room: int, position: int, file: Any) -> None:
        self._replies.send_listing(request, self._listings[file.contents.fh], position, room, None)

    def readdirplus(self, request: int, _: int, room: int, position: int, file: Any) -> None:
        listing, caller = self._listings[file.contents.fh], _caller(request)
        self._replies.send_listing(request, listing, position, room, caller)

    def releasedir(self, request: int, _: int, file: Any) -> None:
        del self._listings[file.contents.fh]
        reply_error(request, 0)

    # Contents

    def create(self, request: int, parent: int, name: bytes, mode: int, file: Any) -> None:
        (caller, directory), info = self._allowed(request, parent, CHANGE_NAMES), file.contents
        node = self._fs.create(directory, _text(name), mode, info.flags, caller.pid)
        info.fh, reply = _MAY_WRITE, self._replies.entry(node, caller)
        if libfuse.reply_create(request, ctypes.addressof(reply), file):
            self._contents.release(node, may_write=True)
            self._nodes.forget(node.number, 1)

    def open(self, request: int, number: int, file: Any) -> None:
        info = file.contents
        rights = permissions.rights_to_open(info.flags)
        caller, node = self._allowed(request, number, rights)
        may_write = bool(rights & os.W_OK)
        info.keep_cache = self._contents.open(node, info.flags, may_write, caller.pid)
        info.fh, info.noflush = _MAY_WRITE if may_write else 0, not may_write
        if libfuse.reply_open(request, file):
            self._contents.release(node, may_write)

    def read(self, request: int, number: int, size: int, offset: int, _: int) -> None:
        scratch = self._replies.scratch
        size = self._contents.read(self._nodes[number], offset, scratch.take(size))
        libfuse.reply_bytes(request, scratch.address, size)

    def write(self, request: int, number: int, at: int, size: int, offset: int, file: Any) -> None:
        info, data = file.contents, libfuse.view_of(at, size)
        if info.writepage:
            self._write_mapped(request, self._nodes[number], offset, data)
            return
        appends = bool(info.flags & os.O_APPEND)
        self._contents.write(self._nodes[number], offset, data, appends, _caller(request).pid)
        libfuse.reply_written(request, size)
        self.write_behind.after_write(number)

    def flush(self, request: int, number: int, file: Any) -> None:
        if file.contents.fh == _MAY_WRITE:
            self._contents.flush(self._nodes[number], _caller(request).pid)
        reply_error(request, 0)

    def fsync(self, request: int, number: int, *_: object) -> None:
        self._contents.sync(self._nodes[number], goes_on=True)
        reply_error(request, 0)

    def release(self, request: int, number: int, file: Any) -> None:
        self._contents.release(self._nodes[number], file.contents.fh == _MAY_WRITE)
        reply_error(request, 0)

    # Metadata

    def getattr(self, request: int, number: int, _: int) -> None:
        self._fs.refresh(node := self._nodes[number])
        self._replies.send_stat(request, node, _caller(request))

    def setattr(self, request: int, number: int, given: Any, fields: int, file: int | None) -> None:
        is_cut_by_name = fields & libfuse.SET_SIZE and not file
        caller, node = self._allowed(request, number, os.W_OK if is_cut_by_name else 0)
        self._require_writable(node)
        new, is_cut = given.contents, fields & libfuse.SET_SIZE
        if is_cut:
            self._contents.truncate(node, new.st_size, bool(file), caller.pid)
        # A truncation has set the times already.
        if not is_cut or fields & libfuse.SET_MODE:
            self._fs.change_metadata(node, lambda old: _changed(old, new, fields, caller))
        self._replies.send_stat(request, node, caller)

    def access(self, request: int, number: int, rights: int) -> None:
        self._fs.refresh(self._nodes[number])
        self._allowed(request, number, rights)
        reply_error(request, 0)

    def getxattr(self, request: int, number: int, name: bytes, room: int) -> None:
        if not name.startswith(_USER):
            reply_error(request, errno.EOPNOTSUPP)
            if name == b"security.capability":
                self.write_behind.before_write(number)
            return
        self._fs.refresh(node := self._allowed(request, number, os.R_OK)[1])
        value = node.metadata.user.get(_text(name[len(_USER) :], errno.ENODATA))
        if value is None:
            raise OSError(errno.ENODATA, "no such attribute")
        self._replies.send_value(request, value, room)

    def listxattr(self, request: int, number: int, room: int) -> None:
        self._fs.refresh(node := self._nodes[number])
        names = (_USER + key.encode() for key in node.metadata.user if "\0" not in key)
        listed = b"".join(name + b"\0" for name in names if len(name) <= limits.NAME_BYTES)
        self._replies.send_value(request, listed, room)

    def setxattr(
        self, request: int, number: int, name: bytes, at: int, size: int, flags: int
    ) -> None:
        self._set_attribute(request, number, name, ctypes.string_at(at, size), flags)

    def removexattr(self, request: int, number: int, name: bytes) -> None:
        self._set_attribute(request, number, name, None, os.XATTR_REPLACE)

    def statfs(self, request: int, _: int) -> None:
        space, reply = self._fs.space(), libfuse.StatVfs()
        reply.f_bsize = reply.f_frsize = PAGE
        reply.f_blocks = space.total // PAGE
        reply.f_bfree = reply.f_bavail = space.free // PAGE
        reply.f_files, reply.f_ffree = space.files + _FREE_INODES, _FREE_INODES
        reply.f_namemax = limits.NAME_BYTES
        libfuse.reply_statfs(request, ctypes.addressof(reply))

    def _write_mapped(self, request: int, node: Node, offset: int, data: memoryview) -> None:
        size, expects_close = len(data), self._contents.expects_close(node)
        if not expects_close:
            self._mapped_writes.answer_earlier(node)
        # The kernel writes a mapping's pages on no thread's behalf.
        self._contents.write(node, offset, data, appends=False, pid=0)
        self.write_behind.after_write(node.number)
        if expects_close:
            libfuse.reply_written(request, size)
        else:
            self._mapped_writes.hold(request, node, size)

    def _publish_and_answer(self, request: int, node: Node, size: int) -> None:
        self._contents.sync(node, goes_on=True)
        libfuse.reply_written(request, size)

    def _set_attribute(
        self, request: int, number: int, name: bytes, value: bytes | None, flags: int
    ) -> None:
        if not name.startswith(_USER):
            raise OSError(errno.EOPNOTSUPP, "only user attributes are kept")
        key = _text(name[len(_USER) :])
        if not key or key.startswith(RESERVED):
            raise OSError(errno.EPERM if key else errno.EINVAL, "that name cannot be used")

        def change(old: Metadata) -> Metadata:
            if flags & os.XATTR_CREATE and key in old.user:
                raise OSError(errno.EEXIST, "it has that attribute")
            if flags & os.XATTR_REPLACE and key not in old.user:
                raise OSError(errno.ENODATA, "no such attribute")
            return old.with_user_attribute(key, value, time.time_ns())

        self._fs.change_metadata(self._allowed(request, number, os.W_OK)[1], change)
        reply_error(request, 0)

    def _allowed(self, request: int, number: int, rights: int) -> tuple[Caller, Node]:
        caller, node = _caller(request), self._nodes[number]
        if rights & os.W_OK:
            self._require_writable(node)
        permissions.require(caller, node, rights)
        return caller, node

    def _require_writable(self, node: Node) -> None:
        """The store itself would refuse only at `close`, whose result a shell ignores."""
        if self._is_read_only or node.metadata.is_read_only:
            raise OSError(errno.EROFS, "it is read-only")


def _answering(name: str, handler: Callable[..., None]) -> Callable[..., None]:
    """A request that got no answer would hold its caller for ever."""

    def answer(request: int, *arguments: Any) -> None:
        try:
            handler(request, *arguments)
        except OSError as error:
            reply_error(request, _reported(name, error))
        except BaseException:
            log.exception("%s failed", name)
            reply_error(request, errno.EIO)

    return answer


def _reported(name: str, error: OSError) -> int:
    code = error.errno or errno.EIO
    is_retried = code == errno.ESTALE and name not in _TRANSFERS
    # A refused token names no file.
    is_denied = code == errno.EACCES and error.filename is not None
    if name in _TRANSFERS or not (code in _ORDINARY or is_retried or is_denied):
        log.warning("%s: %s", name, describe(error))
    # The kernel or the C library would take these for something else.
    return errno.EIO if code in (errno.ENOSYS, errno.EINTR, errno.EAGAIN, errno.ENOTCONN) else code


def _caller(request: int) -> Caller:
    """It is valid only until the request is answered."""
    caller: Caller = libfuse.caller_of(request).contents
    return caller


def _text(name: bytes, if_not_utf8: int = errno.EILSEQ) -> str:
    if len(name) > limits.NAME_BYTES:
        raise OSError(errno.ENAMETOOLONG, "the name is too long")
    try:
        return name.decode()
    except UnicodeDecodeError:
        raise OSError(if_not_utf8, "names in the store are UTF-8") from None


def _changed(old: Metadata, given: Any, fields: int, caller: Caller) -> Metadata:
    uid = given.st_uid if fields & libfuse.SET_UID else None
    gid = given.st_gid if fields & libfuse.SET_GID else None
    new = permissions.with_owner(old, caller, uid, gid)._replace(ctime=time.time_ns())
    if fields & libfuse.SET_MODE:
        new = new._replace(mode=stat.S_IFMT(old.mode) | stat.S_IMODE(given.st_mode))
    if fields & libfuse.SET_ATIME:
        new = new._replace(atime=_nanoseconds(given.st_atimespec))
    if fields & libfuse.SET_MTIME:
        new = new._replace(mtime=_nanoseconds(given.st_mtimespec))
    return new


def _nanoseconds(given: Any) -> int:
    return int(given.tv_sec * 1_000_000_000 + given.tv_nsec)
