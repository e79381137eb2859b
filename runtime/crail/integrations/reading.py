"""The read-only half of the fsspec file system: paths, listings and reads.

fsspec could derive most of these methods from `ls` and `open`. They are overridden for two reasons.
Its versions make a call for each file, where the client can batch. They also swallow errors, so an
unreachable cluster would look like a missing file.
"""

import contextlib
import errno
import glob
import os
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from crail import Client, Stat
from crail.client.internal import get_ranges, walk_to_depth
from crail.integrations.urls import (
    FilePath,
    expand_ipv6,
    parse_file_path,
    require_cluster,
    top_directory,
)
from crail.wire.addresses import SCHEME
from crail.wire.errors import describe, path_error
from crail.wire.paths import join

Info = dict[str, Any]
Bound = int | None


class ReadingFileSystem(AbstractFileSystem):  # type: ignore[misc]
    protocol = "crail"
    root_marker = "/"

    def __init__(
        self, client: Client, url_was_given: bool, /, top: str | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._client = client
        self._host = expand_ipv6(client.url).removeprefix(SCHEME)
        self._url_was_given = url_was_given
        # fsspec also calls `_strip_protocol` on the class, where the cluster is unknown. On an
        # instance it must refuse the URLs of other clusters as well.
        self._strip_protocol = self._checked_name  # type: ignore[method-assign]
        if top is not None:
            self._require_top(top)

    # Paths and URLs

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if is_several(path):
            return [cls._strip_protocol(each) for each in path]
        return str(parse_file_path(stringify_path(path)))

    @classmethod
    def _parent(cls, path: Any) -> str:
        parsed = parse_file_path(stringify_path(path))
        return parsed.name_of(posixpath.dirname(parsed.path))

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        if top := top_directory(path):
            return {"top": top}
        host = parse_file_path(path).host
        return {"url": SCHEME + host} if host else {}

    def unstrip_protocol(self, name: str) -> str:
        parsed = self._parse(name)
        return SCHEME + (self._host if parsed.host or self._url_was_given else "") + parsed.path

    def _checked_name(self, path: Any) -> Any:
        if is_several(path):
            return [self._checked_name(each) for each in path]
        return str(self._parse(path))

    def _parse(self, path: Any) -> FilePath:
        parsed = parse_file_path(text := stringify_path(path))
        if parsed.host not in ("", self._host):
            require_cluster(SCHEME + str(parsed), self._client.url)
        if top := top_directory(text):
            self._require_top(top)
        return parsed

    def _path(self, path: Any) -> str:
        """The path within the store, as the client takes it."""
        return self._parse(path).path

    def _require_top(self, name: str) -> None:
        """`crail://dir/file` is a path only if `/dir` exists. Else a host may lack its port."""
        if not self._client.exists(f"/{name}"):
            raise ValueError(
                f"crail://{name} names neither a cluster nor anything in this one's root; write "
                f"crail:///{name} for a path, or crail://HOST:PORT/path to name a cluster"
            )

    # Metadata and listings

    def info(self, path: str, **_: Any) -> Info:
        parsed = self._parse(path)
        return _info(str(parsed), self._client.stat(parsed.path))

    def exists(self, path: str, **_: Any) -> bool:
        return self._client.exists(self._path(path))

    def isdir(self, path: str) -> bool:
        return (stat := self._stat(path)) is not None and stat.is_dir

    def isfile(self, path: str) -> bool:
        return (stat := self._stat(path)) is not None and not stat.is_dir

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def sizes(self, paths: list[str]) -> list[int]:
        paths = list(map(self._path, paths))
        stats = self._client.stat_many(paths)
        return [(stat or self._client.stat(p)).size for p, stat in zip(paths, stats, strict=True)]

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        top = self._parse(path)
        try:
            entries = self._client.scandir(top.path)
            found = [_info(top.name_of(join(top.path, name)), stat) for name, stat in entries]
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
        parsed = self._parse(path)
        top = self._stat(path := parsed.path)
        found = [] if top is None else [(path, top)]
        if top is not None and top.is_dir:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # Removed meanwhile.
                found += walk_to_depth(self._client, path, maxdepth)
        wanted = sorted((parsed.name_of(p), s) for p, s in found if withdirs or not s.is_dir)
        return {p: _info(p, stat) for p, stat in wanted} if detail else [p for p, _ in wanted]

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        """Keeps the host out of the pattern, since an IPv6 address has brackets."""
        parsed, end = self._parse(path), "/" if stringify_path(path).endswith("/") else ""
        found = super().glob(parsed.path.rstrip("/") + end or "/", maxdepth, **options)
        if not isinstance(found, dict):
            return list(map(parsed.name_of, found))
        return {(name := parsed.name_of(p)): info | {"name": name} for p, info in found.items()}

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
                return self._client.usage(self._path(path)).size
            except (FileNotFoundError, NotADirectoryError):
                return 0  # fsspec's own `du` finds no files there, and does not raise.
        found: Any = self.find(path, maxdepth, withdirs, detail=True)
        sizes: dict[str, int] = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    # Reading

    def cat_file(self, path: str, start: Bound = None, end: Bound = None, **_: Any) -> bytes:
        path = self._path(path)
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
        start, end = options.get("start"), options.get("end")
        if start or end is not None:
            values = self.cat_ranges(paths, start, end, on_error="return")
        else:
            values = self._get_many(list(map(self._path, paths)), on_error)
        found = dict(zip(paths, values, strict=True))
        return found if on_error == "return" else _without_errors(found, on_error)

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
            by_file[self._path(path)][index] = slice(start, end)
        results: dict[int, bytes | OSError] = {}
        wanted = {path: list(ranges.values()) for path, ranges in by_file.items()}
        for ranges, read in zip(by_file.values(), get_ranges(self._client, wanted), strict=True):
            if not isinstance(read, OSError):
                results.update(zip(ranges, read, strict=True))
            elif on_error == "return":
                results.update(dict.fromkeys(ranges, read))
            else:
                raise read
        return [results[index] for index in range(len(paths))]

    def _stat(self, path: str) -> Stat | None:
        return self._client.stat_many([self._path(path)])[0]

    def _is_pattern(self, path: str) -> bool:
        """Libraries pass literal names, so brackets alone make none, nor does one that exists."""
        return ("*" in path or "?" in path) and not self.exists(path)

    def _expand(self, path: Any, files_below: bool = False) -> list[str]:
        found: list[str] = []
        for each in (given := self._strip_protocol(path if is_several(path) else [path])):
            found += self._matches(each) if self._is_pattern(each) else [each]
        if files_below:
            found = [file for each in found for file in self.find(each)]
        if given and not found:
            raise path_error(errno.ENOENT, str(path))
        return list(dict.fromkeys(found))

    def _matches(self, pattern: str) -> list[str]:
        """Like `glob`, but a directory before the first `*` or `?` is literal if it exists."""
        parsed = self._parse(pattern)
        directory = re.split(r"[*?]", parsed.path)[0].rpartition("/")[0]
        literal = (
            glob.escape(directory) if "[" in directory and self.isdir(directory) else directory
        )
        found: list[str] = self.glob(parsed.name_of(literal + parsed.path[len(directory) :]))
        return found

    def _get_many(self, paths: list[str], on_error: str) -> list[bytes | OSError]:
        get_many = self._client.get_many
        values = get_many(paths) if on_error == "raise" else get_many(paths, on_error="return")
        both = zip(paths, values, strict=True)
        return [path_error(errno.ENOENT, path) if value is None else value for path, value in both]


def _without_errors(found: dict[str, bytes | OSError], on_error: str) -> dict[str, bytes | OSError]:
    errors = [value for value in found.values() if isinstance(value, OSError)]
    if errors and on_error == "raise":
        raise errors[0]
    # The caller has asked not to see errors, but must not take a lost file for a missing one.
    if lost := [error for error in errors if error.errno not in (errno.ENOENT, errno.EISDIR)]:
        message = f"cat omits {len(lost)} files that exist but cannot be read: {describe(lost[0])}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return {path: value for path, value in found.items() if not isinstance(value, OSError)}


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
