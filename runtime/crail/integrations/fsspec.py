"""The `crail://` protocol for fsspec, and so for pandas, pyarrow, zarr, Dask and the rest."""

import contextlib
import errno
import io
import os
import posixpath
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from glob import has_magic
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.utils import stringify_path

from crail.client.buffers import Buffer
from crail.client.client import connect
from crail.client.settings import resolve
from crail.integrations.files import InputFile, OutputFile
from crail.integrations.urls import split_url
from crail.wire.errors import path_error
from crail.wire.paths import join, normalize
from crail.wire.records import Stat

__all__ = ["CrailFileSystem"]

Info = dict[str, Any]
Bound = int | None


class _Defaults:
    """Part of the key of fsspec's instance cache, so that a new CRAIL_URL gets a new instance."""

    def __get__(self, *_: object) -> tuple[object, ...]:
        with contextlib.suppress(OSError, ValueError):
            return tuple(resolve(None, None, None, None, 1))
        return tuple(os.environ.get(f"CRAIL_{name}") for name in ("TOKEN", "TRANSPORT", "LOCATION"))


class CrailFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Takes the options of `crail.connect`, and `tier`, `replication` and `ttl` for its writes."""

    protocol = "crail"
    root_marker = "/"
    _defaults = _Defaults()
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
        super().__init__(**options)
        self.client = connect(url, token, transport, location, timeout)
        self._prefix = self.client.url if url else "crail://"
        self._policy: dict[str, Any] = {"tier": tier, "replication": replication, "ttl": ttl}

    # Names

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return normalize(split_url(stringify_path(path))[1] or "/")

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        url, _ = split_url(path)
        return {"url": url} if url else {}

    def unstrip_protocol(self, name: str) -> str:
        return f"{self._prefix}{self._strip_protocol(name)}"

    # Looking. fsspec's own versions of these take an unreachable cluster for a missing file.

    def info(self, path: str, **_: Any) -> Info:
        path = self._strip_protocol(path)
        return _info(path, self.client.stat(path))

    def exists(self, path: str, **_: Any) -> bool:
        return self._stat(path) is not None

    def isdir(self, path: str) -> bool:
        return (stat := self._stat(path)) is not None and stat.is_dir

    def isfile(self, path: str) -> bool:
        return (stat := self._stat(path)) is not None and not stat.is_dir

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def sizes(self, paths: list[str]) -> list[int]:
        paths = self._strip_protocol(list(paths))
        stats = self.client.stat_many(paths)
        return [(stat or self.client.stat(p)).size for p, stat in zip(paths, stats, strict=True)]

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            found = [_info(join(path, name), stat) for name, stat in self.client._scan(path)]
        except NotADirectoryError:
            found = [self.info(path)]
        return found if detail else [info["name"] for info in found]

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> list[str] | dict[str, Info]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        path = self._strip_protocol(path)
        top = self._stat(path)
        found = [] if top is None else [(path, top)]
        if top is not None and top.is_dir:
            found += self._below(path, maxdepth)
        wanted = sorted(entry for entry in found if withdirs or not entry[1].is_dir)
        return {p: _info(p, stat) for p, stat in wanted} if detail else [p for p, _ in wanted]

    def du(
        self,
        path: str,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **_: Any,
    ) -> int | dict[str, int]:
        found: Any = self.find(path, maxdepth, withdirs, detail=True)
        sizes: dict[str, int] = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    # Reading

    def cat_file(self, path: str, start: Bound = None, end: Bound = None, **_: Any) -> bytes:
        path = self._strip_protocol(path)
        if not start and end is None:
            return self.client.get(path)
        with self.client.open(path) as file:
            span = range(file.size)[start:end]
            return file.pread(len(span), span.start)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> bytes | dict[str, bytes | OSError]:
        paths = self._expand(path, recursive)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], **options)
        found: dict[str, bytes | OSError] = {}
        for each, value in zip(paths, self._get_many(paths, options), strict=True):
            try:
                found[each] = self.cat_file(each, **options) if value is None else value
            except OSError as error:
                if on_error == "raise":
                    raise
                if on_error == "return":
                    found[each] = error
        return found

    def cat_ranges(
        self,
        paths: list[str],
        starts: list[Bound] | Bound,
        ends: list[Bound] | Bound,
        max_gap: int | None = None,
        on_error: str = "return",
        **_: Any,
    ) -> list[bytes | OSError]:
        """Opens each file once, and reads all its ranges together."""
        if not isinstance(paths, list):
            raise TypeError("pass a list of paths, not one path")
        bounds = (
            each if isinstance(each, list) else [each] * len(paths) for each in (starts, ends)
        )
        by_file: dict[str, dict[int, slice]] = defaultdict(dict)
        for index, (path, start, end) in enumerate(zip(paths, *bounds, strict=True)):
            by_file[self._strip_protocol(path)][index] = slice(start, end)
        results: dict[int, bytes | OSError] = {}
        for path, ranges in by_file.items():
            try:
                results.update(zip(ranges, self._read(path, list(ranges.values())), strict=True))
            except OSError as error:
                if on_error != "return":
                    raise
                results.update(dict.fromkeys(ranges, error))
        return [results[index] for index in range(len(paths))]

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
        if "b" not in mode or "r" in mode or compression is None:
            return super().open(path, mode, block_size, cache_options, compression, **options)
        # fsspec would hand out the codec's file, and closing that leaves the one beneath it open.
        codec = get_compression(self._strip_protocol(path), compression)
        file = super().open(path, mode, **options)
        if codec is not None:
            file.compress_with(compr[codec])
        return file

    def _open(
        self, path: str, mode: Any = "rb", autocommit: bool = True, **options: Any
    ) -> InputFile | OutputFile:
        if mode == "rb":
            return InputFile(self, path)
        # The store decides again at `close`, but fsspec's callers expect to be told now.
        if mode == "xb" and self.exists(path):
            raise path_error(errno.EEXIST, path)
        return OutputFile(self.client.open(path, mode, **self._policy_with(options)), autocommit)

    def pipe_file(self, path: str, value: Buffer, mode: str = "overwrite", **options: Any) -> None:
        if self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb", **options) as file:
                file.write(value)
        else:
            replaces = 0 if mode == "create" else None
            policy = self._policy_with(options)
            self.client.put(self._strip_protocol(path), value, replaces=replaces, **policy)

    def pipe(self, path: Any, value: Buffer = None, **options: Any) -> None:
        if not isinstance(path, Mapping):
            self.pipe_file(path, value, **options)
        elif self._intrans or options.get("mode") == "create":
            super().pipe(dict(path), **options)
        else:
            files = {self._strip_protocol(each): data for each, data in path.items()}
            self.client.put_many(files, **self._policy_with(options))

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        if self.isdir(path1):
            self.makedirs(path2, exist_ok=True)
            return
        with self.open(path1) as reader, self.open(path2, "wb", **options) as writer:
            shutil.copyfileobj(reader, writer, self.blocksize)

    # Changing names

    def mkdir(self, path: str, create_parents: bool = True, **options: Any) -> None:
        path = self._strip_protocol(path)
        if self.exists(path):
            raise path_error(errno.EEXIST, path)
        if not create_parents:
            self.client.stat(self._parent(path))
        self.client.mkdir(path, **{name: options.get(name) for name in self._policy})

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if exist_ok:
            self.client.mkdir(self._strip_protocol(path))
        else:
            self.mkdir(path)

    def rmdir(self, path: str) -> None:
        if self.isfile(path):
            raise path_error(errno.ENOTDIR, path)
        self.rm_file(path)

    def rm_file(self, path: str) -> None:
        self.client.remove(self._strip_protocol(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if maxdepth is not None:
            super().rm(path, recursive, maxdepth)
            return
        for each in sorted(self._expand(path), reverse=True):
            self.client.remove(each, recursive)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """A file, a directory or each match of a pattern moves by one atomic rename."""
        if isinstance(path1, list) and isinstance(path2, list):
            moves = list(zip(self._strip_protocol(path1), self._strip_protocol(path2), strict=True))
        elif maxdepth is not None:
            super().mv(path1, path2, recursive, maxdepth, **options)
            return
        else:
            moves = self._moves(path1, path2)
        for old, new in moves:
            self.client.rename(old, new)

    def _moves(self, source: Any, target: str) -> list[tuple[str, str]]:
        olds, new = self._expand(source), self._strip_protocol(target)
        if olds == [new]:
            return []
        is_one = olds == [self._strip_protocol(source)]
        if is_one and not stringify_path(target).endswith("/") and not self.isdir(new):
            return [(olds[0], new)]
        news = [join(new, posixpath.basename(old)) for old in olds]
        if len(set(news)) < len(news):
            raise ValueError(f"two of the files to move into {new} have the same name")
        return sorted(zip(olds, news, strict=True), reverse=True)

    def _stat(self, path: str) -> Stat | None:
        return self.client.stat_many([self._strip_protocol(path)])[0]

    def _below(self, path: str, depth: int | None) -> Iterator[tuple[str, Stat]]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # Removed meanwhile.
            for name, stat in self.client._scan(path):
                yield (child := join(path, name)), stat
                if stat.is_dir and depth != 1:
                    yield from self._below(child, depth and depth - 1)

    def _expand(self, path: Any, files_below: bool = False) -> list[str]:
        """What paths and patterns stand for. A name that exists is never taken for a pattern."""
        found: list[str] = []
        for each in self._strip_protocol(path if isinstance(path, list) else [path]):
            found += self.glob(each) if has_magic(each) and not self.exists(each) else [each]
        if files_below:
            found = [file for each in found for file in self.find(each)]
        if not found and path != []:
            raise path_error(errno.ENOENT, str(path))
        return list(dict.fromkeys(found))

    def _get_many(self, paths: list[str], options: dict[str, Any]) -> list[bytes | None]:
        """None stands for a file to read alone, which gives it its own error."""
        if options.get("start") is None and options.get("end") is None:
            try:
                return self.client.get_many(paths)
            except OSError as error:
                if error.errno not in (errno.EISDIR, errno.EIO):
                    raise
        return [None] * len(paths)

    def _read(self, path: str, ranges: list[slice]) -> list[bytes]:
        with self.client.open(path) as file:
            spans = [range(file.size)[each] for each in ranges]
            holders = [io.BytesIO(bytes(len(span))) for span in spans]
            file.read_ranges(
                (span.start, holder.getbuffer())
                for span, holder in zip(spans, holders, strict=True)
            )
        return [holder.getvalue() for holder in holders]

    def _policy_with(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: options.get(name, default) for name, default in self._policy.items()}


def _info(path: str, stat: Stat) -> Info:
    return {
        "name": path,
        "size": stat.size,
        "type": "directory" if stat.is_dir else "file",
        "mtime": stat.mtime,
        "id": stat.id,
        "replication": stat.replication,
    }
