"""Works out and makes the changes by which `sync` turns its target into a copy of its source."""

import errno
import sys
from collections.abc import Iterator

from crail.cli.copying.backend import Entry, Kind, Operand, join
from crail.cli.copying.compare import differing, list_target
from crail.cli.copying.operands import check_apart
from crail.cli.copying.plan import marker_of
from crail.cli.copying.transfer import Transfer, leave_out
from crail.cli.copying.walk import Tree, Walker, find_source
from crail.cli.failures import PathErrors
from crail.cli.output import counted
from crail.wire.errors import path_error


def list_source(source: Operand, target: Operand, walker: Walker) -> Tree:
    entry, top = find_source(source, recursive=True), target.path
    found = target.backend.stat(top)
    for operand, kind in (source, entry.kind), (target, found and found.kind):
        if kind is Kind.SPECIAL:
            cause = "a pipe or device cannot be compared; use `crail cp`"
            raise path_error(errno.EINVAL, operand.text, cause)
    ends_with_slash = target.text.endswith("/")
    if found and found.kind is Kind.FILE:
        if entry.kind is Kind.DIRECTORY or ends_with_slash:
            raise path_error(errno.ENOTDIR, target.text)
    elif entry.kind is Kind.FILE and (found or ends_with_slash):
        top = join(top, source.name)
    check_apart(source, target.backend, top)
    return walker.walk(source, entry, top)


class Mirror:
    """The changes, which are all worked out before any is made."""

    def __init__(
        self,
        tree: Tree,
        target: Operand,
        delete: bool,
        transfer: Transfer,
        errors: PathErrors,
        quiet: bool,
    ) -> None:
        self._tree = tree
        self._target = target
        self._backend = backend = target.backend
        self._transfer = transfer
        self._errors = errors
        self._quiet = quiet
        present, refused = list_target(backend, tree, errors)
        self._existed = tree.top in present
        # What is missing from a listing that had errors may be in the source all the same.
        may_remove = delete and tree.is_whole and bool(tree.directories)
        self._withheld = delete and not tree.is_whole
        self._in_the_way = _in_the_way(tree, present)
        if not may_remove:
            self._refuse_clashes("remove it" if delete else "remove it, or use --delete")
        for path in self._in_the_way:
            del present[path]
        # A refused key may have the very path of a directory, and then goes alone. But if it has a
        # file's path, the copy will have taken its place.
        files = {*(copy.target for copy in tree.files), *tree.skipped_links}
        surplus = [_without(present, {*files, *tree.directories}), _without(refused, files)]
        self._surplus = surplus if may_remove else []
        self._directories = [path for path in tree.directories if path not in present]
        tree.files = differing(tree.files, backend, present, transfer, quiet)

    def describe(self) -> Iterator[tuple[str, str]]:
        yield from (("remove", path) for path in self._in_the_way)
        if self._backend.keeps_empty_directories:
            yield from (("mkdir", path) for path in self._directories)
        yield from (("copy", copy.target) for copy in self._tree.files)
        yield from (("remove", path) for entries in self._surplus for path in entries)

    def apply(self) -> None:
        tree, backend = self._tree, self._backend
        backend.remove(self._in_the_way)
        if tree.top != self._target.path:
            backend.mkdir(self._target.path)
        self._transfer.make_directories(tree, self._directories)
        self._transfer.copy(tree.files, self._quiet)
        # Removal comes last, so that a file that was renamed is never missing under both names.
        if self._errors.count:
            self._withheld |= any(self._surplus)
            return
        for entries in self._surplus:
            backend.remove(entries)
        # This has finished whatever `cp` had begun.
        marker = marker_of(tree.source)
        if self._existed and tree.directories and backend.read_marker(tree.top, marker):
            backend.remove_marker(tree.top, marker)
        removed = len(self._in_the_way) + sum(map(len, self._surplus))
        if removed and not self._quiet and sys.stderr.isatty():
            sys.stderr.write(f"Removed {counted(removed, 'path')}\n")

    def report_withheld(self) -> None:
        if self._withheld:
            sys.stderr.write("Note: --delete was not carried out, because of the errors above\n")

    def _refuse_clashes(self, remedy: str) -> None:
        for path, entry in self._in_the_way.items():
            with self._errors.catch():
                cause = f"a {entry.kind.value} is in the way; {remedy}"
                raise path_error(errno.EEXIST, path, cause)
        if self._in_the_way:
            leave_out(self._tree, set(self._in_the_way))
        self._in_the_way = {}


def _without(entries: dict[str, Entry], paths: set[str]) -> dict[str, Entry]:
    return {path: entry for path, entry in entries.items() if path not in paths}


def _in_the_way(tree: Tree, present: dict[str, Entry]) -> dict[str, Entry]:
    """Returns the directories that are where a file belongs, and the reverse."""
    wanted = [(path, True) for path in tree.directories]
    wanted += ((copy.target, False) for copy in tree.files)
    return {
        path: present[path]
        for path, is_directory in wanted
        if path in present and (present[path].kind is Kind.DIRECTORY) != is_directory
    }
