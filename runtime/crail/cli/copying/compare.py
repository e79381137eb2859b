"""Finds the files whose bytes differ from their target's.

Times are not consulted. The store does not keep a source's, clocks disagree, and tools restore
them, so a rule that trusted them would now and then pass over a file that has changed.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from crail.cli.copying.backend import Backend, Entry, Kind, join
from crail.cli.copying.progress import Progress, show_progress
from crail.cli.copying.transfer import Transfer
from crail.cli.copying.walk import Copy, Tree
from crail.cli.failures import PathErrors, is_fatal


def list_target(
    target: Backend, tree: Tree, errors: PathErrors
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Returns what the target has in the tree's directories: by path, and keys that make none."""
    top = target.stat(tree.top)
    present = {tree.top: top} if top else {}
    refused: dict[str, Entry] = {}
    for directory in tree.directories:
        if directory in present and present[directory].kind is Kind.DIRECTORY:
            with errors.catch():
                for name, entry in target.scandir(directory):
                    found = refused if entry.kind is Kind.REFUSED else present
                    found[join(directory, name)] = entry
    return present, refused


def differing(
    files: Sequence[Copy],
    target: Backend,
    present: Mapping[str, Entry],
    transfer: Transfer,
    quiet: bool,
) -> list[Copy]:
    """Returns all the files but those that are shown to be at the target, byte for byte."""
    candidates = [copy for copy in files if _may_be_same(copy.entry, present.get(copy.target))]
    same: set[str] = set()

    def compare(batch: list[Copy]) -> None:
        if len(batch) > 1:
            same.update(_compare_together(batch, target, progress))
            return
        (copy,) = batch
        with _unless_fatal():
            if _is_same(copy, target, present[copy.target], transfer, progress):
                same.add(copy.target)
        progress.advance(files=1)

    if candidates:
        with show_progress("Compared", [copy.entry.size for copy in candidates], quiet) as progress:
            transfer.for_each_batch(candidates, compare)
    return [copy for copy in files if copy.target not in same]


def _may_be_same(source: Entry, target: Entry | None) -> bool:
    if target is None or target.kind is not Kind.FILE:
        return False
    return source.size == target.size or None in (source.size, target.size)


def _is_same(
    copy: Copy, target: Backend, found: Entry, transfer: Transfer, progress: Progress
) -> bool:
    # A checksum spares the download of an object, for the price of reading the store's file.
    with _unless_fatal():
        if found.etag or copy.entry.etag:
            sides = [(copy.backend, copy.source, copy.entry), (target, copy.target, found)]
            (other, path, _), (bucket, key, entry) = sides if found.etag else sides[::-1]
            if bucket.has_checksum_of(key, entry, transfer.read(other, path, progress)):
                return True
    return _same_bytes(transfer.read(copy.backend, copy.source, progress), target.read(copy.target))


def _compare_together(batch: list[Copy], target: Backend, progress: Progress) -> Iterator[str]:
    """Yields the targets that are the same."""
    ours = _read_each(batch[0].backend, [copy.source for copy in batch])
    theirs = _read_each(target, [copy.target for copy in batch])
    for copy, data, found in zip(batch, ours, theirs, strict=True):
        progress.advance(len(data or b""), files=1)
        if data is not None and data == found:
            yield copy.target


def _read_each(backend: Backend, paths: list[str]) -> Sequence[bytes | None]:
    with _unless_fatal():
        return backend.read_many(paths)
    return [None] if len(paths) == 1 else [_read_each(backend, [path])[0] for path in paths]


def _same_bytes(ours: Iterable[bytes], theirs: Iterable[bytes]) -> bool:
    """Compares two streams, whose chunks may be cut differently, up to the first difference."""
    others, other = filter(None, theirs), b""
    for chunk in ours:
        while chunk:
            other = other or next(others, b"")
            length = min(len(chunk), len(other))
            if not length or chunk[:length] != other[:length]:
                return False
            chunk, other = chunk[length:], other[length:]
    return not other and next(others, None) is None


@contextlib.contextmanager
def _unless_fatal() -> Iterator[None]:
    """A file that cannot be read counts as different. Its copy then mends it, or says why not."""
    try:
        yield
    except (OSError, ValueError) as error:
        if is_fatal(error):
            raise
