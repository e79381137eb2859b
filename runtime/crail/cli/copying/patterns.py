"""Expands the patterns of `--glob`, by a shell's rules, in any backend."""

import contextlib
import errno
import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence

from crail.cli.copying.backend import Backend, Entry, Kind, Operand, join, last_name
from crail.cli.copying.walk import Walker
from crail.cli.failures import PathErrors
from crail.wire.errors import path_error

_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")
_BRACKETS = re.compile(r"\[([!^]?)(.[^]]*\])", re.DOTALL)

# It is asked about each link that a pattern would pass through, and says whether to follow it.
LinkPolicy = Callable[[str], bool]


def is_pattern(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def pattern_root(pattern: str) -> str:
    """Returns the directory that comes before the first wildcard, with its final slash."""
    plain = _WILDCARD.split(pattern, maxsplit=1)[0]
    return plain[: plain.rfind("/") + 1]


def find_matches(
    backend: Backend, pattern: str, text: str, follows: LinkPolicy = lambda link: False
) -> list[tuple[str, Entry]]:
    """Returns the matching paths in order, or raises if there is none. `text` is what was typed."""
    root = pattern_root(pattern)
    parts = [
        _for_fnmatch(each) for each in pattern[len(root) :].split("/") if each not in ("", ".")
    ]
    takes_files = not text.endswith(("/", "/."))
    found: dict[tuple[str, Kind], Entry] = {}
    if backend.is_directory(root or "."):
        for path, entry in _search(backend, root, parts, follows):
            is_link = entry.kind is Kind.LINK
            is_directory = entry.kind is Kind.DIRECTORY
            if takes_files or is_directory or (is_link and backend.is_directory(path)):
                found[path, entry.kind] = entry
    if not found:
        raise path_error(errno.ENOENT, text, "nothing matches the pattern")
    return sorted(((path, entry) for (path, _), entry in found.items()), key=lambda each: each[0])


def expand(pattern: Operand, walker: Walker, errors: PathErrors) -> list[Operand]:
    """Returns the sources that a SRC stands for. Links are judged as within the pattern's root."""
    if not is_pattern(pattern.path):
        return [pattern]
    backend, root = pattern.backend, pattern_root(pattern.path) or "."

    def operand(path: str, entry: Entry) -> Operand:
        name = last_name(path) if pattern.name else ""  # `*/.` stands for what each match holds.
        listed = entry if entry.kind is Kind.FILE else None
        return Operand(path, backend, path, name, f"{pattern.address}::{path}", root, listed)

    def admits(path: str, entry: Entry) -> bool:
        with errors.catch():
            return walker.admits_match(operand(path, entry), entry)
        return False

    def follows(link: str) -> bool:
        with errors.catch():
            return backend.is_directory(link) and admits(link, Entry(Kind.LINK))
        return False

    with errors.catch():
        matches = find_matches(backend, pattern.path, pattern.text, follows)
        return [operand(path, entry) for path, entry in matches if admits(path, entry)]
    return []


def _search(
    backend: Backend, root: str, parts: Sequence[str], follows: LinkPolicy
) -> Iterator[tuple[str, Entry]]:
    """Lists each directory once, with the indexes of all the parts that could match in it."""
    pending = [(root, {0})]
    while pending:
        directory, indexes = pending.pop()
        # `**` may also stand for no directory at all.
        for index, part in enumerate(parts[:-1]):
            if part == "**" and index in indexes:
                indexes.add(index + 1)
        for name, entry in _entries(backend, directory or "."):
            path = join(directory, name)
            # A refused key has no place in the tree, so it matches if its first name does.
            matched = {each for each in indexes if _matches(name.partition("/")[0], parts[each])}
            if len(parts) - 1 in matched or (
                matched and entry.kind is Kind.REFUSED and "/" in name
            ):
                yield path, entry
            below = {each + 1 for each in matched if parts[each] != "**"} - {len(parts)}
            if entry.kind is Kind.DIRECTORY:
                below |= {each for each in matched if parts[each] == "**"}
            elif not (below and entry.kind is Kind.LINK and follows(path)):
                continue
            if below:
                pending.append((path, below))


def _entries(backend: Backend, directory: str) -> Iterator[tuple[str, Entry]]:
    """A directory that has gone since it was seen must not cost the matches in all the others."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        yield from backend.scandir(directory)


def _for_fnmatch(part: str) -> str:
    """To a shell `[^a]` is anything but `a`, whereas `fnmatch` would match `a` by it."""
    return _BRACKETS.sub(lambda found: f"[!{found[2]}" if found[1] else found[0], part)


def _matches(name: str, part: str) -> bool:
    return (part.startswith(".") or not name.startswith(".")) and fnmatch.fnmatchcase(name, part)
