"""fsspec's asynchronous interface, on `crail.aio`. zarr uses this."""

import asyncio
import errno
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Self

from fsspec.asyn import AsyncFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import isfilelike

from crail import aio
from crail.client.internal import Buffer, run
from crail.integrations.files import open_mode, replaced_id
from crail.integrations.literal_names import copy_operands, looks_like_pattern
from crail.integrations.operations import FileSystemOperations
from crail.integrations.reading import errors_of_walk, with_host
from crail.wire.errors import path_error


def _awaited(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(method)
    async def call(self: "AsyncMethods", /, *args: Any, **kwargs: Any) -> Any:
        return await method(self._awaited_operations, *args, **kwargs)

    return call


async def _together(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    tasks = list(map(asyncio.ensure_future, steps))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _operands(
    source_fs: Any, source: Any, target_fs: Any, target: Any, recursive: bool, maxdepth: int | None
) -> tuple[Any, Any]:
    if not looks_like_pattern(source):
        return source, target
    arguments = source_fs, source, target_fs, target, recursive, maxdepth
    return await asyncio.to_thread(copy_operands, *arguments)


class AsyncMethods(AsyncFileSystem):  # type: ignore[misc]
    """To be mixed with the blocking file system, whose paths and options it uses."""

    # The blocking methods stay as they are, and do not go through a loop in another thread.
    mirror_sync_methods = False
    _aio: aio.Client

    @functools.cached_property
    def _awaited_operations(self) -> FileSystemOperations:
        return FileSystemOperations(self, self._aio, self._glob, _together)

    _info = _awaited(FileSystemOperations.info)
    _exists = _awaited(FileSystemOperations.exists)
    _isdir = _awaited(FileSystemOperations.isdir)
    _isfile = _awaited(FileSystemOperations.isfile)
    _modified = _awaited(FileSystemOperations.modified)
    _sizes = _awaited(FileSystemOperations.sizes)
    _ls = _awaited(FileSystemOperations.ls)
    _find = _awaited(FileSystemOperations.find)
    _du = _awaited(FileSystemOperations.du)
    _cat_file = _awaited(FileSystemOperations.cat_file)
    _cat = _awaited(FileSystemOperations.cat)
    _cat_ranges = _awaited(FileSystemOperations.cat_ranges)
    _mkdir = _awaited(FileSystemOperations.mkdir)
    _makedirs = _awaited(FileSystemOperations.makedirs)
    _rmdir = _awaited(FileSystemOperations.rmdir)
    _rm_file = _awaited(FileSystemOperations.rm_file)
    _rm = _awaited(FileSystemOperations.rm)
    _mv = _awaited(FileSystemOperations.mv)

    async def _mv_file(self, path1: str, path2: str) -> None:
        await self._aio.rename(self._path(path1), self._path(path2))

    async def _walk(
        self, path: str, maxdepth: int | None = None, *, on_error: Any = "omit", **options: Any
    ) -> AsyncIterator[Any]:
        async for step in super()._walk(
            path, maxdepth, on_error=errors_of_walk(on_error), **options
        ):
            yield step

    async def _glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        pattern = await self._awaited_operations.glob_pattern(path)
        return with_host(self._parse(path), await super()._glob(pattern, maxdepth, **options))

    async def _get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> Any:
        operands = await _operands(self, rpath, LocalFileSystem(), lpath, recursive, maxdepth)
        return await super()._get(*operands, recursive, callback, maxdepth, **options)

    async def _put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        batch_size: int | None = None,
        maxdepth: int | None = None,
        **options: Any,
    ) -> Any:
        operands = await _operands(LocalFileSystem(), lpath, self, rpath, recursive, maxdepth)
        return await super()._put(*operands, recursive, callback, batch_size, maxdepth, **options)

    async def _copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        on_error: str | None = None,
        maxdepth: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        operands = await _operands(self, path1, self, path2, recursive, maxdepth)
        return await super()._copy(*operands, recursive, on_error, maxdepth, batch_size, **options)

    async def _pipe_file(
        self, path: str, value: Buffer, mode: str = "overwrite", **options: Any
    ) -> None:
        if self._intrans:  # A transaction's files block, since its commit does.
            await asyncio.to_thread(self.pipe_file, path, value, mode, **options)
        else:
            path, replaces = self._path(path), replaced_id(mode)
            policy = await self._awaited_operations.policy_for(path, self._policy_with(options))
            await self._aio.put(path, value, replaces=replaces, **policy)

    async def _pipe(self, path: Any, value: Buffer = None, **options: Any) -> None:
        if not isinstance(path, Mapping):
            await self._pipe_file(path, value, **options)
        elif self._intrans or options.get("mode", "overwrite") != "overwrite":
            await super()._pipe(path, **options)
        else:
            await self._awaited_operations.put_many(path, self._policy_with(options))

    async def _cp_file(self, path1: str, path2: str, **options: Any) -> None:
        if await self._isdir(path1):
            await self._makedirs(path2, exist_ok=True)
            return
        async with await self.open_async(path1) as reader:
            await self._write_from(reader.read, path2, "wb", DEFAULT_CALLBACK, options)

    async def _put_file(
        self,
        lpath: Any,
        rpath: str,
        mode: str = "overwrite",
        callback: Any = DEFAULT_CALLBACK,
        **options: Any,
    ) -> None:
        if await asyncio.to_thread(os.path.isdir, lpath):
            await self._makedirs(rpath, exist_ok=True)
            return
        with await asyncio.to_thread(open, lpath, "rb") as reader:
            callback.set_size(os.fstat(reader.fileno()).st_size)
            read = functools.partial(asyncio.to_thread, reader.read)
            await self._write_from(read, rpath, open_mode(mode), callback, options)

    async def _get_file(
        self, rpath: str, lpath: Any, callback: Any = DEFAULT_CALLBACK, **_: Any
    ) -> None:
        if not isfilelike(lpath) and await self._isdir(rpath):
            await asyncio.to_thread(os.makedirs, lpath, exist_ok=True)
            return
        async with await self.open_async(rpath) as reader:
            callback.set_size(reader.size)
            disk = LocalFileSystem(auto_mkdir=True)
            writer = lpath if isfilelike(lpath) else await asyncio.to_thread(disk.open, lpath, "wb")
            try:
                while chunk := await reader.read(self.blocksize):
                    await asyncio.to_thread(writer.write, chunk)
                    callback.relative_update(len(chunk))
            finally:
                if writer is not lpath:
                    await asyncio.to_thread(writer.close)

    async def open_async(self, path: str, mode: Any = "rb", **options: Any) -> "AsyncStream":
        if "b" not in mode or options.get("compression"):
            raise ValueError("open_async gives plain bytes; for text, use crail.aio's `open`")
        path = self._path(path)
        # The store enforces "x" at `close`, but fsspec's callers expect the error from `open`.
        if "x" in mode and await self._exists(path):
            raise path_error(errno.EEXIST, path)
        policy = {}
        if "r" not in mode:
            policy = await self._awaited_operations.policy_for(path, self._policy_with(options))
        return AsyncStream(await self._aio.open(path, mode, **policy))

    async def _write_from(
        self,
        read: Callable[[int], Awaitable[bytes]],
        path: str,
        mode: str,
        callback: Any,
        options: dict[str, Any],
    ) -> None:
        async with await self.open_async(path, mode, **options) as writer:
            while chunk := await read(self.blocksize):
                callback.relative_update(await writer.write(chunk))


class AsyncStream:
    """A file of `crail.aio` whose `seek` and `tell` are not awaited, as fsspec's callers expect."""

    def __init__(self, file: Any) -> None:
        self.path = file.name
        self._file = file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position: int = run(self._file.seek(offset, whence))
        return position

    def tell(self) -> int:
        position: int = run(self._file.tell())
        return position

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._file.__aexit__(*exception)
