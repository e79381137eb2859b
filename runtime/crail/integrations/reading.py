"""The fsspec file system's listings and reads, written once for its two interfaces.

fsspec could derive most of these from `ls` and `open`. They are written out for two reasons. Its
versions make a call for each file, where the client can batch. They also swallow errors, so an
unreachable cluster would look like a missing file.
"""

import contextlib
import errno
import glob
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from fsspec.utils import stringify_path

from crail import Stat
from crail.client.internal import Operations, Outages, get_range, get_ranges, walk_to_depth
from crail.integrations.names import UrlFileSystem, is_several
from crail.integrations.urls import FilePath
from crail.wire.errors import describe, path_error

Info = dict[str, Any]
Bound = int | None


class ReadOperations:
    """On the blocking client's operations, its coroutines never suspend.

    `glob` is the file system's own, and `gather` runs coroutines in turn or together.
    """

    def __init__(
        self,
        names: UrlFileSystem,
        client: Operations,
        glob: Callable[[str], Awaitable[Any]],
        gather: Callable[[Iterable[Awaitable[Any]]], Awaitable[list[Any]]],
    ) -> None:
        self._names, self._parse, self._path = names, names._parse, names._path
        self._client = client
        self._glob, self._gather = glob, gather

    # Metadata and listings

    async def info(self, path: str, **_: Any) -> Info:
        parsed = self._parse(path)
        return info_of(str(parsed), await self._client.stat(parsed.path))

    async def exists(self, path: str, **_: Any) -> bool:
        return await self._client.exists(self._path(path))

    async def isdir(self, path: str) -> bool:
        return (stat := await self._stat(path)) is not None and stat.is_dir

    async def isfile(self, path: str) -> bool:
        return (stat := await self._stat(path)) is not None and not stat.is_dir

    async def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp((await self.info(path))["mtime"], UTC)

    async def sizes(self, /, paths: list[str], **_: Any) -> list[int]:
        paths = list(map(self._path, paths))
        stats = await self._client.stat_many(paths)
        both = zip(paths, stats, strict=True)
        return [(stat or await self._client.stat(path)).size for path, stat in both]

    async def ls(self, /, path: str, detail: bool = True, **_: Any) -> list[Any]:
        top = self._parse(path)
        try:
            entries = await walk_to_depth(self._client, top.path, 1)
            found = [info_of(top.name_of(entry), stat) for entry, stat in entries]
        except NotADirectoryError:
            found = [await self.info(path)]
        return found if detail else [info["name"] for info in found]

    async def find(
        self,
        /,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> list[str] | dict[str, Info]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        parsed = self._parse(path)
        top = await self._stat(path := parsed.path)
        found = [] if top is None else [(path, top)]
        if top is not None and top.is_dir:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # Removed meanwhile.
                found += await walk_to_depth(self._client, path, maxdepth)
        wanted = sorted((parsed.name_of(p), s) for p, s in found if withdirs or not s.is_dir)
        return {p: info_of(p, stat) for p, stat in wanted} if detail else [p for p, _ in wanted]

    async def du(
        self,
        /,
        path: str,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **_: Any,
    ) -> int | dict[str, int]:
        if total and maxdepth is None:
            try:
                return (await self._client.usage(self._path(path))).size
            except (FileNotFoundError, NotADirectoryError):
                return 0  # fsspec's own `du` finds no files there, and does not raise.
        found: Any = await self.find(path, maxdepth, withdirs, detail=True)
        sizes: dict[str, int] = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    async def glob_pattern(self, given: Any) -> str:
        """For fsspec's `glob`. Brackets are escaped in the part that names something that exists.

        It lacks the host, whose brackets, in an IPv6 address, would be misread too.
        """
        literal = pattern = self._path(given)
        while "[" in literal and not await self._is_literal(literal):
            literal = literal.rpartition("/")[0]
        if "[" in literal:
            pattern = glob.escape(literal) + pattern.removeprefix(literal)
        return pattern.rstrip("/") + ("/" if stringify_path(given).endswith("/") else "") or "/"

    # Reading

    async def cat_file(self, path: str, start: Bound = None, end: Bound = None, **_: Any) -> bytes:
        path = self._path(path)
        if not start and end is None:
            return await self._client.get(path)
        return await get_range(self._client, path, slice(start, end))

    async def cat(
        self, /, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> bytes | dict[str, bytes | OSError]:
        paths = await self._expand(path, recursive)
        if not is_several(path) and paths == [self._names._strip_protocol(path)]:
            return await self.cat_file(paths[0], **options)
        start, end = options.get("start"), options.get("end")
        if start or end is not None:
            values = await self.cat_ranges(paths, start, end, on_error="return")
        else:
            values = await self._get_many(list(map(self._path, paths)), on_error)
        found = dict(zip(paths, values, strict=True))
        return found if on_error == "return" else _without_errors(found, on_error)

    async def cat_ranges(
        self,
        /,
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
        outages = Outages()

        async def read(path: str, ranges: dict[int, slice]) -> None:
            parts = await get_ranges(self._client, path, list(ranges.values()), outages)
            if not isinstance(parts, OSError):
                results.update(zip(ranges, parts, strict=True))
            elif on_error == "return":
                results.update(dict.fromkeys(ranges, parts))
            else:
                raise parts

        await self._gather(read(path, ranges) for path, ranges in by_file.items())
        return [results[index] for index in range(len(paths))]

    async def _stat(self, path: str) -> Stat | None:
        return (await self._client.stat_many([self._path(path)]))[0]

    async def _is_literal(self, path: str) -> bool:
        return "*" not in path and "?" not in path and await self.exists(path)

    async def _is_pattern(self, path: str) -> bool:
        """Libraries pass literal names, so brackets alone make none, nor does one that exists."""
        return ("*" in path or "?" in path) and not await self.exists(path)

    async def _expand(self, path: Any, files_below: bool = False) -> list[str]:
        found: list[str] = []
        for each in (given := self._names._strip_protocol(path if is_several(path) else [path])):
            found += await self._glob(each) if await self._is_pattern(each) else [each]
        if files_below:
            found = [file for each in found for file in await self.find(each)]
        if given and not found:
            raise path_error(errno.ENOENT, str(path))
        return list(dict.fromkeys(found))

    async def _get_many(self, paths: list[str], on_error: str) -> list[bytes | OSError]:
        get_many = self._client.get_many
        values = await (
            get_many(paths) if on_error == "raise" else get_many(paths, on_error="return")
        )
        both = zip(paths, values, strict=True)
        return [path_error(errno.ENOENT, path) if value is None else value for path, value in both]


def errors_of_walk(on_error: Any) -> Any:
    """To omit errors means to omit what is missing, and nothing else."""

    def omit_if_missing(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    return omit_if_missing if on_error == "omit" else on_error


def with_host(parsed: FilePath, found: list[str] | dict[str, Info]) -> Any:
    if not isinstance(found, dict):
        return list(map(parsed.name_of, found))
    return {(name := parsed.name_of(p)): info | {"name": name} for p, info in found.items()}


def _without_errors(found: dict[str, bytes | OSError], on_error: str) -> dict[str, bytes | OSError]:
    errors = [value for value in found.values() if isinstance(value, OSError)]
    if errors and on_error == "raise":
        raise errors[0]
    # The caller has asked not to see errors, but must not take a lost file for a missing one.
    if lost := [error for error in errors if error.errno not in (errno.ENOENT, errno.EISDIR)]:
        message = f"cat omits {len(lost)} files that exist but cannot be read: {describe(lost[0])}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    return {path: value for path, value in found.items() if not isinstance(value, OSError)}


def info_of(path: str, stat: Stat) -> Info:
    return {
        "name": path,
        "size": stat.size,
        "type": "directory" if stat.is_dir else "file",
        "mtime": stat.mtime,
        "id": stat.id,
        "replication": stat.replication,
    }
