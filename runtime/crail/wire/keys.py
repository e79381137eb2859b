"""Arranges flat keys, such as a bucket's or an archive's, as a tree of files and directories.

A bucket is not a tree. It may hold `a//b` or `a/../b`, which make no path, and both `a` and `a/b`,
which clash. Tidying such keys would let one object take another's place, and passing over them
would lose data in silence. So every key ends up as exactly one of three things: a file, a
directory's marker, or a refusal that says why. The order in which keys arrive makes no difference.
"""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from crail.wire.paths import names_of

T = TypeVar("T")

CLASH = "other files lie beneath its name, which cannot be both a file and a directory"
_DATA_IN_MARKER = "its name ends with a slash, but it holds data"


class Refusal(NamedTuple, Generic[T]):
    value: T
    reason: str


@dataclass
class KeyTree(Generic[T]):
    """One directory. Each key carries a value of the caller's, such as its size and ETag."""

    directories: dict[str, "KeyTree[T]"] = field(default_factory=dict)
    files: dict[str, T] = field(default_factory=dict)
    refused: dict[str, Refusal[T]] = field(default_factory=dict)
    """Keys that make no path, by the part that follows this directory's prefix."""
    _empty_files: set[str] = field(default_factory=set)

    def add(self, key: str, value: T, is_empty: bool) -> None:
        """Adds a key that is relative to this directory.

        An empty object that has a directory's name, with or without a final slash, is a marker.
        Tools write those to make a directory appear, and they hold nothing that could be lost.
        """
        directory = self
        *parents, last = names = key.split("/")
        for depth, name in enumerate(parents):
            if reason := _why_no_name(name):
                directory.refused["/".join(names[depth:])] = Refusal(value, reason)
                return
            directory = directory._enter(name)
        if is_empty and (not last or last in directory.directories):
            return
        if not last:
            reason = _DATA_IN_MARKER
        else:
            reason = CLASH if last in directory.directories else _why_no_name(last)
        if reason:
            directory.refused[last] = Refusal(value, reason)
            return
        directory.files[last] = value
        if is_empty:
            directory._empty_files.add(last)

    def find(self, path: str) -> "KeyTree[T] | None":
        """Returns the directory at a relative path. The empty path is this one."""
        directory = self
        for name in path.split("/") if path else ():
            if name not in directory.directories:
                return None
            directory = directory.directories[name]
        return directory

    def _enter(self, name: str) -> "KeyTree[T]":
        if name not in self.directories:
            self.directories[name] = KeyTree()
            # The directory wins a clash, since it may stand for any number of files.
            if name in self.files:
                value = self.files.pop(name)
                if name not in self._empty_files:
                    self.refused[name] = Refusal(value, CLASH)
        return self.directories[name]


def why_no_path(directory: str, key: str, size: int) -> str | None:
    """Why a key makes neither a file nor a marker in a directory of the store, clashes apart."""
    *parents, last = key.split("/")
    if reason := next(filter(None, map(_why_no_name, [*parents, last] if last else parents)), None):
        return reason
    if size and not last:
        return _DATA_IN_MARKER
    try:
        names_of(f"{directory}/{key}".removesuffix("/"))
    except OSError as error:
        return error.strerror
    except ValueError:
        return "its name holds a NUL character"
    return None


def _why_no_name(name: str) -> str | None:
    if not name:
        return "its name has a doubled slash, which no path can have"
    if name == "..":
        return "its name has `..` in it, which would lead out of the target"
    if name == ".":
        return "its name has `.` between slashes, which no path can have"
    return None
