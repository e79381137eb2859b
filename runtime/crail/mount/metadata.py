"""What `stat` and `getxattr` show of a file, and how that is kept in its attrs."""

import errno
import re
import stat
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from crail.wire import limits
from crail.wire.attrs import TIMES
from crail.wire.errors import path_error
from crail.wire.records import AttrChanges, Entry

# The attrs that begin so are the mount's own. All others are user attributes.
RESERVED = "posix."
_MODE, _UID, _GID = "posix.mode", "posix.uid", "posix.gid"
_FILE, _DIRECTORY = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755
_KINDS_OF_FILE = stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK
# More than the mount's own attrs ever take.
_RESERVED_BYTES = 160
_NO_ATTRS: Mapping[str, bytes] = MappingProxyType({})
# Any client may write attrs, so one that does not match counts as absent.
_OCTAL = re.compile(rb"[0-7]{1,6}")
_ID = re.compile(rb"[0-9]{1,10}")
_TIMES = re.compile(rb"(-?[0-9]{1,28}) (-?[0-9]{1,28}) (-?[0-9]{1,28})")


class Metadata(NamedTuple):
    """Times are in nanoseconds. With no `uid` or `gid`, a file shows those of whoever asks."""

    mode: int
    atime: int
    mtime: int
    ctime: int
    uid: int | None = None
    gid: int | None = None
    user: Mapping[str, bytes] = _NO_ATTRS
    is_read_only: bool = False

    @classmethod
    def of(cls, entry: Entry) -> "Metadata":
        attrs, mode = entry.attrs, _DIRECTORY if entry.is_dir else _FILE
        atime = mtime = ctime = int(entry.mtime * 1e9)
        if not attrs:
            return cls(mode, atime, mtime, ctime, is_read_only=entry.is_read_only)
        if _OCTAL.fullmatch(text := attrs.get(_MODE, b"")):
            kinds = (stat.S_IFDIR,) if entry.is_dir else _KINDS_OF_FILE
            if (given := int(text, 8)) <= 0xFFFF and stat.S_IFMT(given) in kinds:
                mode = given
        if times := _TIMES.fullmatch(attrs.get(TIMES, b"")):
            atime, mtime, ctime = map(int, times.groups())
        user = {key: value for key, value in attrs.items() if not key.startswith(RESERVED)}
        uid, gid = _id(attrs.get(_UID)), _id(attrs.get(_GID))
        return cls(mode, atime, mtime, ctime, uid, gid, user or _NO_ATTRS, entry.is_read_only)

    def changes_from(self, old: "Metadata | None", with_times: bool = True) -> AttrChanges:
        """What makes a file's attrs these, if they are `old` or it has none."""
        before, after = old._attrs() if old else {}, self._attrs()
        changes: dict[str, bytes | None] = dict.fromkeys(before.keys() - after.keys())
        changes |= {key: value for key, value in after.items() if before.get(key) != value}
        # Another client may have left no room for the times, which must not stop a write.
        if with_times and _leaves_room(self.user):
            changes[TIMES] = b"%d %d %d" % (self.atime, self.mtime, self.ctime)
        return tuple(changes.items())

    def with_user_attribute(self, key: str, value: bytes | None, now: int) -> "Metadata":
        """A `value` of None removes it."""
        user = {name: kept for name, kept in self.user.items() if name != key}
        if value is not None:
            user[key] = value
            if not _leaves_room(user):
                raise path_error(errno.E2BIG, key)
        return self._replace(user=user, ctime=now)

    def _attrs(self) -> dict[str, bytes]:
        attrs = dict(self.user)
        if self.mode not in (_FILE, _DIRECTORY):
            attrs[_MODE] = b"%o" % self.mode
        for key, id in (_UID, self.uid), (_GID, self.gid):
            if id is not None:
                attrs[key] = b"%d" % id
        return attrs


def _id(text: bytes | None) -> int | None:
    return int(text) if text and _ID.fullmatch(text) and int(text) < 0xFFFFFFFF else None


def _leaves_room(user: Mapping[str, bytes]) -> bool:
    size = sum([len(key.encode()) + len(value) for key, value in user.items()])
    return size <= limits.ATTRS_BYTES - _RESERVED_BYTES
