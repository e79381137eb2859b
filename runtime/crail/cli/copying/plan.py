"""Works out which files go where, and makes the directories that they go into."""

import errno
import posixpath
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import click

from crail.cli.copying.place import Entry, Kind, Place, Side
from crail.cli.failures import Problems
from crail.wire.errors import path_error


class Copy(NamedTuple):
    place: Place
    source: str
    target: str
    size: int | None


class _Directory(NamedTuple):
    source: str
    target: str
    lineage: tuple[Hashable, ...]


class Plan:
    def __init__(self, target: Side, recursive: bool, skip_links: bool, problems: Problems) -> None:
        self.target = target
        self.files: list[Copy] = []
        self.links = 0
        self._recursive = recursive
        self._skip_links = skip_links
        self._problems = problems
        self._taken: dict[str, Side] = {}

    @property
    def size(self) -> int | None:
        if any(copy.size is None for copy in self.files):
            return None
        return sum(copy.size or 0 for copy in self.files)

    def add(self, sources: Sequence[Side]) -> None:
        target = self.target
        found = target.place.look(target.path)
        is_directory = found is not None and found.kind is Kind.DIRECTORY
        ends_with_slash = target.typed.endswith("/")
        if found is not None and not is_directory and ends_with_slash:
            raise path_error(errno.ENOTDIR, target.typed)
        if len(sources) > 1 and not (is_directory or ends_with_slash):
            raise click.UsageError(f"{target.typed} is not a directory, which several sources need")
        for source in sources:
            with self._problems.noted():
                entry = source.place.look(source.path)
                if entry is None:
                    raise path_error(errno.ENOENT, source.typed)
                is_tree = entry.kind is Kind.DIRECTORY
                if is_tree and not self._recursive:
                    raise path_error(errno.EISDIR, source.typed, "Is a directory; copy it with -r")
                if is_tree and found is not None and not is_directory:
                    raise path_error(
                        errno.ENOTDIR, target.typed, "a directory cannot be copied here"
                    )
                # As with cp, `cp -r a new/` makes `new` the copy.
                inside = is_directory or (ends_with_slash and (len(sources) > 1 or not is_tree))
                self._add_source(source, entry, inside)

    def _add_source(self, source: Side, entry: Entry, inside: bool) -> None:
        place, path = self.target.place, self.target.path
        if inside and source.typed == "-":
            raise ValueError(f"standard input has no name; name a file in {self.target.typed}")
        if inside and source.name:
            place.mkdir(path)
            path = posixpath.join(path, source.name)
        place.check_name(path)
        if source.place == place and f"{path}/".startswith(source.path.rstrip("/") + "/"):
            raise path_error(errno.EINVAL, source.typed, "it cannot be copied onto or into itself")
        if entry.kind is Kind.DIRECTORY:
            self._add_tree(source, _Directory(source.path, path, (entry.identity,)))
        else:
            # A pipe or device that is asked for by name is read to its end.
            self._add_file(source, source.path, path, entry.size)

    def _add_tree(self, side: Side, top: _Directory) -> None:
        waiting = [top]
        while waiting:
            directory = waiting.pop()
            with self._problems.noted():
                self.target.place.mkdir(directory.target)
                for name, entry in side.place.children(directory.source):
                    with self._problems.noted():
                        if below := self._add_child(side, directory, name, entry):
                            waiting.append(below)

    def _add_child(
        self, side: Side, parent: _Directory, name: str, entry: Entry | None
    ) -> _Directory | None:
        source, target = posixpath.join(parent.source, name), posixpath.join(parent.target, name)
        if name in ("", ".", ".."):
            raise _left_out(source, "its name would lead out of the target")
        if entry is None:
            if self._skip_links:
                self.links += 1
                return None
            if (entry := side.place.look(source)) is None:
                raise _left_out(source, "a broken symbolic link")
            if entry.identity is not None and entry.identity in parent.lineage:
                raise _left_out(source, "a symbolic link that makes a cycle")
            self.links += 1
        elif entry.identity is not None and entry.identity in parent.lineage:
            raise _left_out(source, "a directory that lies inside itself, in a cycle")
        if entry.kind is Kind.SPECIAL:
            raise _left_out(source, "a special file, such as a socket, pipe or device")
        if not _is_utf8(name):
            raise _left_out(source, "its name is not UTF-8, which names in the store must be")
        self.target.place.check_name(target)
        if entry.kind is Kind.DIRECTORY:
            return _Directory(source, target, (*parent.lineage, entry.identity))
        self._add_file(side, source, target, entry.size)
        return None

    def _add_file(self, side: Side, source: str, target: str, size: int | None) -> None:
        if (earlier := self._taken.setdefault(target, side)) is not side:
            raise _left_out(source, f"{target} comes from {earlier.typed} already")
        self.files.append(Copy(side.place, source, target, size))


def _left_out(path: str, why: str) -> OSError:
    return path_error(errno.EINVAL, path, f"not copied: {why}")


def _is_utf8(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)
