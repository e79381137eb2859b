"""Copies a file or tree whose own name looks like a pattern, such as `run[1]`.

fsspec's `get`, `put` and `copy` would take `run1` in its place. They expand nothing if they are
given two lists, so these are worked out here.
"""

import glob
import os
import posixpath
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path


def looks_like_pattern(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and glob.has_magic(stringify_path(path))


def copy_operands(
    source_fs: AbstractFileSystem,
    source: Any,
    target_fs: AbstractFileSystem,
    target: Any,
    recursive: bool,
    maxdepth: int | None,
) -> tuple[Any, Any]:
    """The source and target as they are or, if the source has such a name, a list of each."""
    is_one_each = looks_like_pattern(source) and isinstance(target, str | os.PathLike)
    if not is_one_each or not source_fs.exists(source):
        return source, target
    old, new = source_fs._strip_protocol(source), target_fs._strip_protocol(target)
    is_into = stringify_path(target).endswith("/") or target_fs.isdir(new)
    if is_into and not stringify_path(source).endswith("/"):
        new = posixpath.join(new, posixpath.basename(old))
    if source_fs.isfile(old):
        return [old], [new]
    olds = source_fs.find(old, maxdepth, withdirs=maxdepth is None) if recursive else []
    return olds, [new + path.removeprefix(old) for path in olds]
