"""Works out which files go where, and makes the directories that they go into."""

import errno
import posixpath
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import click

from crail.cli.copying.backend import Backend, Entry, Kind, Operand
from crail.cli.failures import PathErrors
from crail.wire.errors import path_error


class Copy(NamedTuple):
    backend: Backend
    source: str
    target: str
    size: int | None


class _Directory(NamedTuple):
    source: str
    target: str
    ancestors: tuple[Hashable, ...]  # The identities of this directory and of those above it.


class Plan:
    def __init__(
        self, target: Operand, recursive: bool, skip_links: bool, errors: PathErrors
    ) -> None:
        self.target = target
        self.files: list[Copy] = []
        self.links = 0
        self._recursive = recursive
        self._skip_links = skip_links
        self._errors = errors
        self._source_of: dict[str, Operand] = {}

    @property
    def size(self) -> int | None:
        if any(copy.size is None for copy in self.files):
            return None
        return sum(copy.size or 0 for copy in self.files)

    def add(self, sources: Sequence[Operand]) -> None:
        target = self.target
        found = target.backend.stat(target.path)
        is_directory = found is not None and found.kind is Kind.DIRECTORY
        ends_with_slash = target.text.endswith("/")
        if found is not None and not is_directory and ends_with_slash:
            raise path_error(errno.ENOTDIR, target.text)
        if len(sources) > 1 and not (is_directory or ends_with_slash):
            raise click.UsageError(f"{target.text} is not a directory, which several sources need")
        for source in sources:
            with self._errors.catch():
                entry = source.backend.stat(source.path)
                if entry is None:
                    raise path_error(errno.ENOENT, source.text)
                is_tree = entry.kind is Kind.DIRECTORY
                if is_tree and not self._recursive:
                    raise path_error(errno.EISDIR, source.text, "Is a directory; copy it with -r")
                if is_tree and found is not None and not is_directory:
                    raise path_error(
                        errno.ENOTDIR, target.text, "a directory cannot be copied here"
                    )
                # As with cp, `cp -r a new/` makes `new` the copy.
                inside = is_directory or (ends_with_slash and (len(sources) > 1 or not is_tree))
                self._add_source(source, entry, inside)

    def _add_source(self, source: Operand, entry: Entry, inside: bool) -> None:
        backend, path = self.target.backend, self.target.path
        if inside and source.text == "-":
            raise ValueError(f"standard input has no name; name a file in {self.target.text}")
        if inside and source.name:
            backend.mkdir(path)
            path = posixpath.join(path, source.name)
        backend.check_name(path)
        if source.backend == backend and f"{path}/".startswith(source.path.rstrip("/") + "/"):
            raise path_error(errno.EINVAL, source.text, "it cannot be copied onto or into itself")
        if entry.kind is Kind.DIRECTORY:
            self._add_tree(source, _Directory(source.path, path, (entry.identity,)))
        else:
            # A pipe or device is refused inside a tree, but read to its end if it is a SRC itself.
            self._add_file(source, source.path, path, entry.size)

    def _add_tree(self, operand: Operand, top: _Directory) -> None:
        pending = [top]
        while pending:
            directory = pending.pop()
            with self._errors.catch():
                self.target.backend.mkdir(directory.target)
                for name, entry in operand.backend.scandir(directory.source):
                    with self._errors.catch():
                        if below := self._add_child(operand, directory, name, entry):
                            pending.append(below)

    def _add_child(
        self, operand: Operand, parent: _Directory, name: str, entry: Entry | None
    ) -> _Directory | None:
        source, target = posixpath.join(parent.source, name), posixpath.join(parent.target, name)
        if name in ("", ".", ".."):
            raise _not_copied(source, "its name would lead out of the target")
        if entry is None:
            if self._skip_links:
                self.links += 1
                return None
            if (entry := operand.backend.stat(source)) is None:
                raise _not_copied(source, "a broken symbolic link")
            if entry.identity is not None and entry.identity in parent.ancestors:
                raise _not_copied(source, "a symbolic link that makes a cycle")
            self.links += 1
        elif entry.identity is not None and entry.identity in parent.ancestors:
            raise _not_copied(source, "a directory that lies inside itself, in a cycle")
        if entry.kind is Kind.SPECIAL:
            raise _not_copied(source, "a special file, such as a socket, pipe or device")
        if not _is_utf8(name):
            raise _not_copied(source, "its name is not UTF-8, which names in the store must be")
        self.target.backend.check_name(target)
        if entry.kind is Kind.DIRECTORY:
            return _Directory(source, target, (*parent.ancestors, entry.identity))
        self._add_file(operand, source, target, entry.size)
        return None

    def _add_file(self, operand: Operand, source: str, target: str, size: int | None) -> None:
        if (earlier := self._source_of.setdefault(target, operand)) is not operand:
            raise _not_copied(source, f"{target} comes from {earlier.text} already")
        self.files.append(Copy(operand.backend, source, target, size))


def _not_copied(path: str, why: str) -> OSError:
    return path_error(errno.EINVAL, path, f"not copied: {why}")


def _is_utf8(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)
