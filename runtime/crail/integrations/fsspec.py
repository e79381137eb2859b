"""The `crail://` protocol for fsspec, and so for pandas, pyarrow, zarr, Dask and the rest."""

import contextlib
import errno
import os
import posixpath
import shutil
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.utils import stringify_path

from crail import connect
from crail.client.internal import Buffer
from crail.client.settings import resolve
from crail.integrations.files import InputFile, OutputFile
from crail.integrations.reading import ReadingFileSystem, is_several
from crail.wire.errors import path_error
from crail.wire.paths import join

__all__ = ["CrailFileSystem"]

_READABLE: dict[str, Any] = {"wb": "w+b", "xb": "x+b"}


class _ConnectionDefaults:
    """A class attribute that evaluates to the cluster and token that `crail.connect()` would use.

    fsspec caches file systems by their arguments and by `_extra_tokenize_attributes`. With this
    among them, a change of CRAIL_URL gives a new instance and not one for the old cluster.
    """

    def __get__(self, *_: object) -> tuple[object, ...]:
        with contextlib.suppress(OSError, ValueError):
            return tuple(resolve(None, None, None, None, 1))
        names = "URL", "TOKEN", "TOKEN_FILE", "TRANSPORT", "LOCATION"
        return tuple(os.environ.get(f"CRAIL_{name}") for name in names)


class CrailFileSystem(ReadingFileSystem):
    """Takes the options of `crail.connect`, and `tier`, `replication` and `ttl` for its writes."""

    _defaults = _ConnectionDefaults()
    _extra_tokenize_attributes = ("_defaults",)

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        transport: str | None = None,
        location: str | None = None,
        timeout: float = 30,
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        **options: Any,
    ) -> None:
        if "target_protocol" in options:
            raise ValueError(
                "fsspec cuts a URL at '::', and crail:// can only be the last part of a chain; "
                "for a name with '::', pass its path to fsspec.filesystem('crail').open"
            )
        super().__init__(connect(url, token, transport, location, timeout), bool(url), **options)
        self._policy: dict[str, Any] = {"tier": tier, "replication": replication, "ttl": ttl}

    # Writing

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "+" in mode and get_compression(self._strip_protocol(path), compression):
            raise ValueError(f"a compressed file cannot be opened in the mode {mode!r}")
        if "b" not in mode or "r" in mode or compression is None:
            return super().open(path, mode, block_size, cache_options, compression, **options)
        # fsspec would return the codec's wrapper. Closing that does not close our file beneath it,
        # which would then never be published.
        codec = get_compression(self._strip_protocol(path), compression)
        file = super().open(path, mode, **options)
        if codec is not None:
            file.compress_with(compr[codec])
        return file

    def _open(
        self, path: str, mode: Any = "rb", autocommit: bool = True, **options: Any
    ) -> InputFile | OutputFile:
        path = self._path(path)
        if mode == "rb":
            return InputFile(self, path)
        # The store enforces "x" at `close`, but fsspec's callers expect the error from `open`.
        if "x" in mode and self.exists(path):
            raise path_error(errno.EEXIST, path)
        # A file that is changed in place keeps its own policy.
        policy = {} if "r" in mode else self._policy_with(options)
        # HDF5 reads back what has left its caches, even from a file that was opened with "wb".
        writer = self._client.open(path, _READABLE.get(mode, mode), **policy)
        file = OutputFile(writer, mode if mode in _READABLE else writer.mode, autocommit)
        if "r" in mode and not autocommit:
            self.transaction.files.append(file)  # fsspec takes "r+b" for a read, and leaves it out.
        return file

    def pipe_file(self, path: str, value: Buffer, mode: str = "overwrite", **options: Any) -> None:
        open_mode = _open_mode(mode)
        if self._intrans:
            with self.open(path, open_mode, **options) as file:
                file.write(value)
        else:
            replaces = 0 if open_mode == "xb" else None
            policy = self._policy_with(options)
            self._client.put(self._path(path), value, replaces=replaces, **policy)

    def pipe(self, path: Any, value: Buffer = None, **options: Any) -> None:
        if not isinstance(path, Mapping):
            self.pipe_file(path, value, **options)
        elif self._intrans or options.get("mode", "overwrite") != "overwrite":
            super().pipe(dict(path), **options)
        else:
            files = {self._path(each): data for each, data in path.items()}
            self._client.put_many(files, **self._policy_with(options))

    def put_file(
        self,
        lpath: Any,
        rpath: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        """Reads to the end of the file. fsspec's version loops for ever if the file has shrunk."""
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        with open(lpath, "rb") as reader, self.open(rpath, _open_mode(mode), **options) as writer:
            callback.set_size(os.fstat(reader.fileno()).st_size)
            while chunk := reader.read(self.blocksize):
                callback.relative_update(writer.write(chunk))

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        if self.isdir(path1):
            self.makedirs(path2, exist_ok=True)
            return
        with self.open(path1) as reader, self.open(path2, "wb", **options) as writer:
            shutil.copyfileobj(reader, writer, self.blocksize)

    # Directories, removal and renaming

    def mkdir(self, path: str, create_parents: bool = True, **options: Any) -> None:
        path = self._path(path)
        if self.exists(path):
            raise path_error(errno.EEXIST, path)
        if not create_parents:
            self._client.stat(self._parent(path))
        self._client.mkdir(path, **{name: options.get(name) for name in self._policy})

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if exist_ok:
            self._client.mkdir(self._path(path))
        else:
            self.mkdir(path)

    def rmdir(self, path: str) -> None:
        if self.isfile(path):
            raise path_error(errno.ENOTDIR, path)
        self.rm_file(path)

    def rm_file(self, path: str) -> None:
        self._client.remove(self._path(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        path = list(path) if is_several(path) else [path]
        found = self._expand(path)
        if maxdepth is not None and recursive:
            # As in fsspec's version, a pattern's matches count as the first level.
            given = set(self._strip_protocol(path))
            depths = [(each, maxdepth if each in given else maxdepth - 1) for each in found]
            found += [p for each, n in depths if n for p in self.find(each, n, withdirs=True)]
        for each in sorted(set(map(self._path, found)), reverse=True):
            self._client.remove(each, recursive and maxdepth is None)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        replace: bool = False,
        **_: Any,
    ) -> None:
        """A file, a directory or each match of a pattern moves by one atomic rename.

        With `replace`, `path1` takes the place of `path2`, and does not move into it.
        """
        # fsspec's version would copy down to that depth, and then remove what lies deeper too.
        if maxdepth is not None:
            raise ValueError("mv moves a directory whole, so it takes no maxdepth")
        if is_several(path1) and is_several(path2):
            moves = list(zip(map(self._path, path1), map(self._path, path2), strict=True))
        elif replace:
            if is_several(path1) or is_several(path2):
                raise ValueError("with replace=True, give one new path for each old one")
            moves = [(self._path(path1), self._path(path2))]
        else:
            moves = self._moves(path1, path2)
        for old, new in moves:
            self._client.rename(old, new, replace)

    def _moves(self, source: Any, target: str) -> list[tuple[str, str]]:
        olds, new = list(map(self._path, self._expand(source))), self._path(target)
        if olds == [new]:
            return []
        is_one = not is_several(source) and olds == [self._path(source)]
        if is_one and not stringify_path(target).endswith("/") and not self.isdir(new):
            return [(olds[0], new)]
        if len(olds) > 1 and not is_several(source):
            return _moves_of_matches(olds, new)
        news = [join(new, posixpath.basename(old)) for old in olds]
        if len(set(news)) < len(news):
            raise ValueError(f"two of the files to move into {new} have the same name")
        return sorted(zip(olds, news, strict=True), reverse=True)

    def _policy_with(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: options.get(name, default) for name, default in self._policy.items()}


def _open_mode(mode: str) -> str:
    if mode not in ("overwrite", "create"):
        raise ValueError(f"the mode is 'overwrite' or 'create', not {mode!r}")
    return "xb" if mode == "create" else "wb"


def _moves_of_matches(matches: list[str], target: str) -> list[tuple[str, str]]:
    """As in fsspec's `copy`, matches keep their paths relative to their common directory."""
    shared = posixpath.commonpath(matches)
    below = {path: PurePosixPath(path).relative_to(shared) for path in matches if path != shared}
    moving = set(below.values())
    outermost = (path for path, name in below.items() if moving.isdisjoint(name.parents))
    return [(path, join(target, str(below[path]))) for path in outermost]
