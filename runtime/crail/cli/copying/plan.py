"""Decides where `cp` puts each source, and lets the same command finish a copy that did not.

`cp -r a b` makes `b` the copy if it is missing, and else copies into `b/a`. A second run after an
interruption would therefore nest the tree inside its own first half. So a directory that `cp` makes
has a marker, named after the source, until the copy is whole. The marker is kept at the target and
not on this machine, because a Job's next attempt runs in another pod.
"""

import errno
import json
from collections.abc import Sequence
from typing import Any

import click

from crail.cli.copying.backend import Entry, Kind, Operand, join, not_copied, short_hash
from crail.cli.copying.compare import differing, list_target
from crail.cli.copying.containers import check_not_container
from crail.cli.copying.operands import check_outside
from crail.cli.copying.transfer import Transfer
from crail.cli.copying.walk import Copy, Tree, Walker, find_source
from crail.cli.failures import PathErrors
from crail.wire.errors import path_error


def marker_of(source: Operand) -> str:
    return f".crail-unfinished-{short_hash(source.address)}"


class CopyPlan:
    def __init__(
        self, target: Operand, policy: dict[str, Any], walker: Walker, errors: PathErrors
    ) -> None:
        self._target = target
        self._backend = target.backend
        # Files that an earlier run wrote with other options must be written again.
        self._note = json.dumps(policy, sort_keys=True).encode()
        self._walker = walker
        self._errors = errors
        self._trees: list[Tree] = []
        self._source_of: dict[str, Operand] = {}

    def add(self, sources: Sequence[Operand], recursive: bool, several: bool) -> None:
        """Lists the sources. With `several`, each goes inside the target under its own name."""
        target = self._target
        ends_with_slash = target.text.endswith("/")
        if recursive or ends_with_slash:
            found = self._backend.stat(target.path)
            is_directory = found is not None and found.kind is Kind.DIRECTORY
            is_file = found is not None and not is_directory
        else:
            # It makes no difference here whether a file is there, and asking costs a request.
            is_directory, is_file = self._backend.is_directory(target.path), False
        if is_file and ends_with_slash:
            raise path_error(errno.ENOTDIR, target.text)
        if several and not (is_directory or ends_with_slash):
            raise click.UsageError(
                f"{target.text} is not a directory, which several sources or a pattern need; "
                "end it with a slash to make it"
            )
        for source in sources:
            with self._errors.catch():
                entry = find_source(source, recursive)
                if entry.kind is not Kind.DIRECTORY:
                    inside = is_directory or ends_with_slash
                elif is_file:
                    raise path_error(
                        errno.ENOTDIR, target.text, "a directory cannot be copied here"
                    )
                else:
                    # As with cp, `cp -r a new/` makes `new` the copy.
                    inside = several or (is_directory and not self._is_unfinished(source))
                self._add_source(source, entry, inside)

    def carry_out(self, transfer: Transfer, quiet: bool) -> None:
        marked: list[Tree] = []
        files: list[Copy] = []
        for tree in self._trees:
            was_whole, tree.is_whole = tree.is_whole, False
            with self._errors.catch():
                note = self._mark(tree) if tree.directories else None
                tree.is_whole = was_whole
                if note is not None:
                    marked.append(tree)
                    if note == self._note:
                        present, _ = list_target(self._backend, tree, self._errors)
                        tree.files = differing(tree.files, self._backend, present, transfer, quiet)
                transfer.make_directories(tree, tree.directories)
                files += tree.files
        try:
            transfer.copy(files, quiet)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not (is_full and self._finish_in_less_room(files, transfer.renewed(), quiet)):
                raise
        for tree in marked:
            if tree.is_whole and all(transfer.outcomes.get(copy.target) for copy in tree.files):
                with self._errors.catch():
                    self._backend.remove_marker(tree.top, marker_of(tree.source))

    def _finish_in_less_room(self, files: list[Copy], transfer: Transfer, quiet: bool) -> bool:
        """Goes on without the files that are there already. Returns False if none is.

        To replace a file takes room for both versions. So where no marker tells of an earlier
        run, the files that it copied could keep the same command from ever finishing.
        """
        rest = [copy for copy in files if copy.target not in transfer.outcomes]
        if any(copy.entry.kind is Kind.SPECIAL for copy in rest):  # A pipe cannot be read again.
            return False
        present: dict[str, Entry] = {}
        for tree in self._trees:
            present |= list_target(self._backend, tree, self._errors)[0]
        needed = differing(rest, self._backend, present, transfer, quiet)
        if len(needed) == len(rest):
            return False
        for target in {copy.target for copy in rest} - {copy.target for copy in needed}:
            self._backend.apply_options(target)
            transfer.outcomes[target] = True
        transfer.copy(needed, quiet)
        return True

    def _is_unfinished(self, source: Operand) -> bool:
        return self._backend.read_marker(self._target.path, marker_of(source)) is not None

    def _add_source(self, source: Operand, entry: Entry, inside: bool) -> None:
        path = self._target.path
        if inside and source.text == "-":
            raise ValueError(f"standard input has no name; name a file in {self._target.text}")
        if inside and source.name:
            path = join(path, source.name)
        check_outside(source, self._backend, path)
        if inside and not self._trees:
            self._backend.mkdir(self._target.path)
        tree = self._walker.walk(source, entry, path)
        if path != self._target.path and any(copy.container == path for copy in tree.files):
            check_not_container(self._backend, self._target.path)
        listed, tree.files = tree.files, []
        for copy in listed:
            with self._errors.catch():
                if (earlier := self._source_of.setdefault(copy.target, source)) is not source:
                    raise not_copied(
                        copy.source, f"{copy.target} comes from {earlier.text} already"
                    )
                tree.files.append(copy)
        self._trees.append(tree)

    def _mark(self, tree: Tree) -> bytes | None:
        """Makes the tree's top if it is missing. Returns its marker's note, or b"" if it is new."""
        if (found := self._backend.stat(tree.top)) is None:
            self._backend.mkdir_marked(tree.top, marker_of(tree.source), self._note)
            return b""
        if found.kind is not Kind.DIRECTORY:
            raise path_error(errno.ENOTDIR, tree.top, "a directory cannot be copied here")
        return self._backend.read_marker(tree.top, marker_of(tree.source))
