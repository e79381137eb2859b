"""The read-only half of the fsspec file system: paths, listings and reads.

fsspec could derive most of these methods from `ls` and `open`. They are overridden for two reasons.
Its versions make a call for each file, where the client can batch. They also swallow errors, so an
unreachable cluster would look like a missing file.
"""

import contextlib
import errno
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from glob import has_magic
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from crail import Client, Stat
from crail.client.internal import read_ranges
from crail.integrations.urls import expand_ipv6, require_cluster, split_url
from crail.wire.errors import path_error
from crail.wire.paths import join, normalize

Info = dict[str, Any]
Bound = int | None


class ReadingFileSystem(AbstractFileSystem):  # type: ignore[misc]
    protocol = "crail"
    root_marker = "/"

    def __init__(self, client: Client, url_was_given: bool, /, **options: Any) -> None:
        super().__init__(**options)
        self._client = client
        self._prefix = expand_ipv6(client.url) if url_was_given else "crail://"
        # fsspec also calls `_strip_protocol` on the class, where the cluster is unknown. On an
        # instance it must refuse the URLs of other clusters as well.
        self._strip_protocol = self._checked_path  # type: ignore[method-assign]

    # Paths and URLs

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if is_several(path):
            return [cls._strip_protocol(each) for each in path]
        return normalize(split_url(stringify_path(path))[1] or "/")

    def _checked_path(self, path: Any) -> Any:
        if is_several(path):
            return [self._checked_path(each) for each in path]
        require_cluster(stringify_path(path), self._client.url)
        return type(self)._strip_protocol(path)

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        url, _ = split_url(path)
        return {"url": url} if url else {}

    def unstrip_protocol(self, name: str) -> str:
        return f"{self._prefix}{self._strip_protocol(name)}"

    # Metadata and listings

    def info(self, path: str, **_: Any) -> Info:
        path = self._strip_protocol(path)
        return _info(path, self._client.stat(path))

    def exists(self, path: str, **_: Any) -> bool:
        return self._client.exists(self._strip_protocol(path))

    def isdir(self, path: str) -> bool:
        return (stat := self._stat(path)) is not None and stat.is_dir

    def isfile(self, path: str) -> bool:
        return (stat := self._stat(path)) is not None and not stat.is_dir

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def sizes(self, paths: list[str]) -> list[int]:
        paths = self._strip_protocol(paths)
        stats = self._client.stat_many(paths)
        return [(stat or self._client.stat(p)).size for p, stat in zip(paths, stats, strict=True)]

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            found = [_info(join(path, name), stat) for name, stat in self._client.scandir(path)]
        except NotADirectoryError:
            found = [self.info(path)]
        return found if detail else [info["name"] for info in found]

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        **options: Any,
    ) -> Any:
        def omit_if_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        on_error = omit_if_missing if on_error == "omit" else on_error
        return super().walk(path, maxdepth, topdown, on_error, **options)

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
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # Removed meanwhile.
                found += self._client.walk(path) if maxdepth is None else self._walk(path, maxdepth)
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
        if total and maxdepth is None:
            try:
                return self._client.usage(self._strip_protocol(path)).size
            except (FileNotFoundError, NotADirectoryError):
                return 0  # fsspec's own `du` finds no files there, and does not raise.
        found: Any = self.find(path, maxdepth, withdirs, detail=True)
        sizes: dict[str, int] = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    # Reading

    def cat_file(self, path: str, start: Bound = None, end: Bound = None, **_: Any) -> bytes:
        path = self._strip_protocol(path)
        if not start and end is None:
            return self._client.get(path)
        with self._client.open(path) as file:
            span = range(file.size)[start:end]
            return file.pread(len(span), span.start)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> bytes | dict[str, bytes | OSError]:
        paths = self._expand(path, recursive)
        if not is_several(path) and paths == [self._strip_protocol(path)]:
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
        if not is_several(paths):
            raise TypeError("pass a list of paths, not one path")
        bounds: list[Any] = [b if is_several(b) else [b] * len(paths) for b in (starts, ends)]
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

    def _stat(self, path: str) -> Stat | None:
        return self._client.stat_many([self._strip_protocol(path)])[0]

    def _walk(self, path: str, depth: int) -> Iterator[tuple[str, Stat]]:
        """Like `Client.walk`, but it lists no directory that lies deeper than `depth`."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # Removed meanwhile.
            for name, stat in self._client.scandir(path):
                yield (child := join(path, name)), stat
                if stat.is_dir and depth > 1:
                    yield from self._walk(child, depth - 1)

    def _expand(self, path: Any, files_below: bool = False) -> list[str]:
        """Expands glob patterns. A path that exists is taken literally, even with `*` in it."""
        found: list[str] = []
        for each in (given := self._strip_protocol(path if is_several(path) else [path])):
            found += self.glob(each) if has_magic(each) and not self.exists(each) else [each]
        if files_below:
            found = [file for each in found for file in self.find(each)]
        if given and not found:
            raise path_error(errno.ENOENT, str(path))
        return list(dict.fromkeys(found))

    def _get_many(self, paths: list[str], options: dict[str, Any]) -> list[bytes | None]:
        """Reads files in one batch. The caller reads each None again alone, to get its error."""
        if options.get("start") is None and options.get("end") is None:
            try:
                return self._client.get_many(paths)
            except OSError as error:
                if error.errno not in (errno.EISDIR, errno.EIO):
                    raise
        return [None] * len(paths)

    def _read(self, path: str, ranges: list[slice]) -> list[bytes]:
        with self._client.open(path) as file:
            spans = [range(file.size)[each] for each in ranges]
            holders = [io.BytesIO(bytes(len(span))) for span in spans]
            pairs = zip(spans, holders, strict=True)
            read_ranges(file, ((span.start, holder.getbuffer()) for span, holder in pairs))
        return [holder.getvalue() for holder in holders]


def is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)


def _info(path: str, stat: Stat) -> Info:
    return {
        "name": path,
        "size": stat.size,
        "type": "directory" if stat.is_dir else "file",
        "mtime": stat.mtime,
        "id": stat.id,
        "replication": stat.replication,
    }
