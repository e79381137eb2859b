"""Lists what one SRC holds and where each part of it goes, and names what cannot be copied."""

import errno
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import click

from crail.cli.copying.backend import Backend, Entry, Kind, Operand, is_within, join, not_copied
from crail.cli.copying.containers import Container, Listing, find_container
from crail.cli.failures import PathErrors
from crail.cli.output import counted
from crail.wire.containers import HEAD
from crail.wire.errors import path_error
from crail.wire.keys import CLASH


class Links(Enum):
    """Which symbolic links are followed."""

    INSIDE = "inside"
    ALL = "all"
    NONE = "none"

    @classmethod
    def from_options(cls, follow_links: bool, skip_links: bool) -> "Links":
        if follow_links and skip_links:
            raise click.UsageError("-L follows links and --skip-links leaves them out; give one")
        return cls.ALL if follow_links else cls.NONE if skip_links else cls.INSIDE


class Copy(NamedTuple):
    backend: Backend
    source: str
    target: str
    entry: Entry
    container: str = ""
    """The target of the HDF5 container that it is a part of, if any."""

    @property
    def is_head(self) -> bool:
        return bool(self.container) and self.target == join(self.container, HEAD)


@dataclass
class Tree:
    """One SRC, in terms of its target's paths. A single file is a tree with no directories."""

    source: Operand
    top: str
    directories: list[str] = field(default_factory=list)  # Each comes after its parent.
    files: list[Copy] = field(default_factory=list)
    skipped_links: set[str] = field(default_factory=set)
    is_whole: bool = True  # False once any part of it has failed.

    def leave_out_heads(self, containers: set[str]) -> None:
        """For containers that lack a part. Without its head, no reader takes one for whole."""
        if containers:
            self.files = [c for c in self.files if not (c.container in containers and c.is_head)]


class _Directory(NamedTuple):
    source: str
    target: str
    ancestors: tuple[Hashable, ...]  # The identities of this directory and of those above it.
    container: Container | None = None


def find_source(source: Operand, recursive: bool) -> Entry:
    if (entry := source.listed or source.backend.stat(source.path)) is None:
        raise path_error(errno.ENOENT, source.text)
    if entry.kind is Kind.DIRECTORY and not recursive:
        entry = source.backend.hidden_file(source.path)
        if entry is None:
            raise path_error(errno.EISDIR, source.text, "Is a directory; copy it with -r")
    if entry.kind is Kind.REFUSED or (entry.reason and recursive):
        raise not_copied(source.text, entry.reason)
    return entry


class Walker:
    def __init__(self, target: Backend, links: Links, errors: PathErrors) -> None:
        self._target = target
        self._links = links
        self._errors = errors
        self._links_met = 0

    def walk(self, source: Operand, entry: Entry, top: str) -> Tree:
        self._target.check_name(top)
        tree = Tree(source, top)
        if entry.kind is not Kind.DIRECTORY:
            # A pipe or device is refused inside a tree, but read to its end if it is a SRC itself.
            tree.files.append(Copy(source.backend, source.path, top, entry))
            return tree
        errors_before = self._errors.count
        with self._errors.catch():
            if (hidden := source.backend.hidden_file(source.path)) and hidden.size != 0:
                raise not_copied(source.path, CLASH)
        pending, broken = [_Directory(source.path, top, (entry.identity,))], set[str]()
        while pending:
            directory = pending.pop()
            tree.directories.append(directory.target)
            errors_so_far = self._errors.count
            with self._errors.catch():
                directory, listing = self._list(source.backend, directory)
                for name, child in listing:
                    with self._errors.catch():
                        if below := self._add_child(tree, directory, name, child):
                            pending.append(below)
            if directory.container and self._errors.count > errors_so_far:
                broken.add(directory.container.target)
        tree.leave_out_heads(broken)
        tree.is_whole = self._errors.count == errors_before
        return tree

    def admits_match(self, match: Operand, entry: Entry) -> bool:
        """Applies the rules for a tree's entries to a pattern's match, which nobody named."""
        if entry.kind is Kind.LINK:
            if self._skips_link():
                return False
            entry = self._follow(match, match.path)
        _check_kind(match.path, entry)
        return True

    def report_links(self) -> None:
        if self._links_met:
            done = "left out" if self._links is Links.NONE else "followed"
            click.echo(f"Note: {done} {counted(self._links_met, 'symbolic link')}", err=True)

    def _list(self, backend: Backend, directory: _Directory) -> tuple[_Directory, Listing]:
        path, container = directory.source, directory.container
        if container and path in container.listings:
            return directory, container.listings.pop(path)
        listing = list(backend.scandir(path))
        if found := find_container(backend, path, listing, directory.target):
            self._target.expect_container(found.target)
            return directory._replace(container=found), found.listings.pop(path, listing)
        return directory, listing

    def _add_child(
        self, tree: Tree, parent: _Directory, name: str, entry: Entry
    ) -> _Directory | None:
        source, target = join(parent.source, name), join(parent.target, name)
        if entry.kind is Kind.LINK:
            if self._skips_link():
                tree.skipped_links.add(target)
                return None
            entry = self._follow(tree.source, source, parent.ancestors)
        elif entry.identity is not None and entry.identity in parent.ancestors:
            raise not_copied(source, "a directory that lies inside itself, in a cycle")
        _check_kind(source, entry)
        if name in ("", ".", ".."):
            raise not_copied(source, "its name would lead out of the target")
        if not _is_utf8(name):
            raise not_copied(source, "its name is not UTF-8, which names in the store must be")
        self._target.check_name(target)
        if entry.kind is Kind.DIRECTORY:
            return _Directory(source, target, (*parent.ancestors, entry.identity), parent.container)
        copy = Copy(tree.source.backend, source, target, entry)
        if container := parent.container:
            copy = copy._replace(container=container.target)
            copy = copy._replace(backend=container.head_backend) if copy.is_head else copy
        tree.files.append(copy)
        return None

    def _skips_link(self) -> bool:
        self._links_met += self._links is Links.NONE
        return self._links is Links.NONE

    def _follow(self, source: Operand, link: str, ancestors: tuple[Hashable, ...] = ()) -> Entry:
        backend = source.backend
        if (entry := backend.stat(link)) is None:
            raise not_copied(link, "a broken symbolic link")
        if entry.identity is not None and entry.identity in ancestors:
            raise not_copied(link, "a symbolic link that makes a cycle")
        # Every holder of the token can read the store, so a link must not leak what lies elsewhere.
        if self._links is Links.INSIDE:
            end, root = backend.resolve(link), backend.resolve(source.pattern_root or source.path)
            if end is None or root is None:
                raise not_copied(link, "a symbolic link that may leave the source; -L follows it")
            if not is_within(end, root):
                raise not_copied(
                    link, f"a symbolic link out of the source, to {end}; -L follows it"
                )
        self._links_met += 1
        return entry


def _check_kind(path: str, entry: Entry) -> None:
    if entry.kind is Kind.REFUSED:
        raise not_copied(path, entry.reason)
    if entry.kind is Kind.SPECIAL:
        raise not_copied(path, "a special file, such as a socket, pipe or device")


def _is_utf8(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)
