"""The fsspec file system's changes, written once for its two interfaces."""

import errno
import posixpath
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import stringify_path

from crail.integrations.names import is_several
from crail.integrations.reading import ReadOperations
from crail.integrations.zarr_ttl import move_ttl_to_stores
from crail.wire.errors import path_error
from crail.wire.paths import join

POLICY = "tier", "replication", "ttl"


class FileSystemOperations(ReadOperations):
    async def policy_for(self, path: str, policy: dict[str, Any]) -> dict[str, Any]:
        is_in_zarr = policy["ttl"] and await move_ttl_to_stores(self._client, [path], policy["ttl"])
        return policy | {"ttl": None} if is_in_zarr else policy

    async def put_many(self, values: Mapping[Any, Any], policy: dict[str, Any]) -> None:
        files, ttl = {self._path(path): value for path, value in values.items()}, policy["ttl"]
        if ttl and (in_zarr := await move_ttl_to_stores(self._client, files, ttl)):
            parts = {path: files.pop(path) for path in in_zarr}
            without_ttl: dict[str, Any] = policy | {"ttl": None}
            await self._client.put_many(parts, **without_ttl)
        await self._client.put_many(files, **policy)

    async def mkdir(self, /, path: str, create_parents: bool = True, **options: Any) -> None:
        path = self._path(path)
        if await self.exists(path):
            raise path_error(errno.EEXIST, path)
        if not create_parents:
            await self._client.stat(self._names._parent(path))
        await self._client.mkdir(path, **{name: options.get(name) for name in POLICY})

    async def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if exist_ok:
            await self._client.mkdir(self._path(path))
        else:
            await self.mkdir(path)

    async def rmdir(self, path: str) -> None:
        if await self.isfile(path):
            raise path_error(errno.ENOTDIR, path)
        await self.rm_file(path)

    async def rm_file(self, /, path: str, **_: Any) -> None:
        await self._client.remove(self._path(path))

    async def rm(
        self, /, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        path = list(path) if is_several(path) else [path]
        found = await self._expand(path)
        if maxdepth is not None and recursive:
            # As in fsspec's version, a pattern's matches count as the first level.
            given = set(self._names._strip_protocol(path))
            depths = [(each, maxdepth if each in given else maxdepth - 1) for each in found]
            found += [p for each, n in depths if n for p in await self.find(each, n, withdirs=True)]
        for each in sorted(set(map(self._path, found)), reverse=True):
            await self._client.remove(each, recursive and maxdepth is None)

    async def mv(
        self,
        /,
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
            moves = await self._moves(path1, path2)
        for old, new in moves:
            await self._client.rename(old, new, replace)

    async def _moves(self, source: Any, target: str) -> list[tuple[str, str]]:
        olds, new = list(map(self._path, await self._expand(source))), self._path(target)
        if olds == [new]:
            return []
        is_one = not is_several(source) and olds == [self._path(source)]
        if is_one and not stringify_path(target).endswith("/") and not await self.isdir(new):
            return [(olds[0], new)]
        if len(olds) > 1 and not is_several(source):
            return _moves_of_matches(olds, new)
        news = [join(new, posixpath.basename(old)) for old in olds]
        if len(set(news)) < len(news):
            raise ValueError(f"two of the files to move into {new} have the same name")
        return sorted(zip(olds, news, strict=True), reverse=True)


def _moves_of_matches(matches: list[str], target: str) -> list[tuple[str, str]]:
    """As in fsspec's `copy`, matches keep their paths relative to their common directory."""
    shared = posixpath.commonpath(matches)
    below = {path: PurePosixPath(path).relative_to(shared) for path in matches if path != shared}
    moving = set(below.values())
    outermost = (path for path, name in below.items() if moving.isdisjoint(name.parents))
    return [(path, join(target, str(below[path]))) for path in outermost]
