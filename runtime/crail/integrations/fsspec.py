"""The `crail://` protocol for fsspec, and so for pandas, pyarrow, zarr, Dask and the rest."""

import contextlib
import errno
import os
import posixpath
import re
import shutil
import threading
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import LocalFileSystem

from crail import Client, aio, connect
from crail.client.internal import Buffer, blocking, operations_of, run
from crail.client.settings import resolve
from crail.integrations.asynchronous import AsyncMethods
from crail.integrations.files import InputFile, OutputFile, open_mode, replaced_id
from crail.integrations.literal_names import copy_operands
from crail.integrations.names import UrlFileSystem
from crail.integrations.operations import FileSystemOperations
from crail.integrations.reading import Bound, Info, errors_of_walk, info_of, with_host
from crail.wire.errors import path_error

__all__ = ["CrailFileSystem"]

_READABLE: dict[str, Any] = {"wb": "w+b", "xb": "x+b"}
_TORCH_SHARD = re.compile(r"(__[0-9]+)_[0-9]+\.distcp")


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


class _CurrentThread:
    """Gives each thread an instance, and so transactions, of its own.

    fsspec does that by itself only for a class that is not `async_impl`.
    """

    def __get__(self, *_: object) -> int:
        return threading.get_ident()


async def _in_turn(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    return [await step for step in steps]


class CrailFileSystem(UrlFileSystem):
    """Takes the options of `crail.connect`, and `tier`, `replication` and `ttl` for its writes."""

    _defaults = _ConnectionDefaults()
    _thread = _CurrentThread()
    _extra_tokenize_attributes = ("_defaults", "_thread")
    # zarr passes `asynchronous=True` only to a class that says this. An instance has its own value.
    async_impl = True

    def __new__(cls, *_: Any, asynchronous: bool = False, **__: Any) -> "CrailFileSystem":
        # fsspec and its users treat every instance of an `AsyncFileSystem` differently.
        is_ours = asynchronous and cls is CrailFileSystem
        return object.__new__(AsyncCrailFileSystem if is_ours else cls)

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
        self.async_impl = isinstance(self, AsyncMethods)
        client = self._connect(url, token, transport, location, timeout)
        super().__init__(client, bool(url), **options)
        self._operations = FileSystemOperations(
            self, operations_of(client), self._glob_at_once, _in_turn
        )
        self._policy: dict[str, Any] = {"tier": tier, "replication": replication, "ttl": ttl}

    def _connect(self, *arguments: Any) -> Client:
        return connect(*arguments)

    isdir = blocking(FileSystemOperations.isdir)
    isfile = blocking(FileSystemOperations.isfile)
    modified = blocking(FileSystemOperations.modified)
    sizes = blocking(FileSystemOperations.sizes)
    ls = blocking(FileSystemOperations.ls)
    find = blocking(FileSystemOperations.find)
    du = blocking(FileSystemOperations.du)
    cat = blocking(FileSystemOperations.cat)
    cat_ranges = blocking(FileSystemOperations.cat_ranges)
    mkdir = blocking(FileSystemOperations.mkdir)
    makedirs = blocking(FileSystemOperations.makedirs)
    rmdir = blocking(FileSystemOperations.rmdir)
    rm_file = blocking(FileSystemOperations.rm_file)
    rm = blocking(FileSystemOperations.rm)
    mv = blocking(FileSystemOperations.mv)

    # These three are written out, because entering a coroutine would slow them by a tenth.

    def info(self, path: str, **_: Any) -> Info:
        parsed = self._parse(path)
        return info_of(str(parsed), self._client.stat(parsed.path))

    def exists(self, path: str, **_: Any) -> bool:
        return self._client.exists(self._path(path))

    def cat_file(self, path: str, start: Bound = None, end: Bound = None, **_: Any) -> bytes:
        if not start and end is None:
            return self._client.get(self._path(path))
        return run(self._operations.cat_file(path, start, end))

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        **options: Any,
    ) -> Any:
        return super().walk(path, maxdepth, topdown, errors_of_walk(on_error), **options)

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        pattern = run(self._operations.glob_pattern(path))
        return with_host(self._parse(path), super().glob(pattern, maxdepth, **options))

    async def _glob_at_once(self, pattern: str) -> Any:
        return self.glob(pattern)

    # Copying

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        operands = copy_operands(self, rpath, LocalFileSystem(), lpath, recursive, maxdepth)
        super().get(*operands, recursive, callback, maxdepth, **options)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        operands = copy_operands(LocalFileSystem(), lpath, self, rpath, recursive, maxdepth)
        super().put(*operands, recursive, callback, maxdepth, **options)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        operands = copy_operands(self, path1, self, path2, recursive, maxdepth)
        super().copy(*operands, recursive, maxdepth, on_error, **options)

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
        if "w" in mode:
            self._protect_checkpoint(self._path(path))
        return self._open_any(path, mode, block_size, cache_options, compression, **options)

    def _open_any(
        self,
        path: str,
        mode: str,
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
        policy = {} if "r" in mode else self._policy_for(path, options)
        # HDF5 reads back what has left its caches, even from a file that was opened with "wb".
        writer = self._client.open(path, _READABLE.get(mode, mode), **policy)
        file = OutputFile(writer, mode if mode in _READABLE else writer.mode, autocommit)
        if "r" in mode and not autocommit:
            self.transaction.files.append(file)  # fsspec takes "r+b" for a read, and leaves it out.
        return file

    def pipe_file(self, path: str, value: Buffer, mode: str = "overwrite", **options: Any) -> None:
        if self._intrans:
            with self.open(path, open_mode(mode), **options) as file:
                file.write(value)
        else:
            path, replaces = self._path(path), replaced_id(mode)
            self._client.put(path, value, replaces=replaces, **self._policy_for(path, options))

    def pipe(self, path: Any, value: Buffer = None, **options: Any) -> None:
        if not isinstance(path, Mapping):
            self.pipe_file(path, value, **options)
        elif self._intrans or options.get("mode", "overwrite") != "overwrite":
            super().pipe(dict(path), **options)
        else:
            run(self._operations.put_many(path, self._policy_with(options)))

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
        with (
            open(lpath, "rb") as reader,
            self._open_any(rpath, open_mode(mode), **options) as writer,
        ):
            callback.set_size(os.fstat(reader.fileno()).st_size)
            while chunk := reader.read(self.blocksize):
                callback.relative_update(writer.write(chunk))

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        if self.isdir(path1):
            self.makedirs(path2, exist_ok=True)
            return
        with self.open(path1) as reader, self._open_any(path2, "wb", **options) as writer:
            shutil.copyfileobj(reader, writer, self.blocksize)

    def _policy_with(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: options.get(name, default) for name, default in self._policy.items()}

    def _policy_for(self, path: str, options: dict[str, Any]) -> dict[str, Any]:
        policy = self._policy_with(options)
        return run(self._operations.policy_for(path, policy)) if policy["ttl"] else policy

    def _protect_checkpoint(self, path: str) -> None:
        """PyTorch's own writer overwrites a checkpoint in place, and removes a file that fails."""
        directory, name = posixpath.split(path)
        if shard := _TORCH_SHARD.fullmatch(name):
            metadata = [posixpath.join(directory, f"{rank}.metadata") for rank in ("", shard[1])]
            if any(self._client.stat_many(metadata)):
                cause = "a checkpoint is here, and a save that failed half way would destroy it"
                remedy = "pass storage_writer=crail.torch.CheckpointWriter(path), or use a new path"
                raise path_error(errno.EEXIST, directory, f"{cause}; {remedy}")

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """fsspec leaves out only an option that is named `password`."""
        fields: dict[str, Any] = super().to_dict(include_password=include_password)
        if not include_password:
            names = "url", "token", "transport", "location", "timeout"
            fields |= dict(zip(names, fields["args"], strict=False), args=[])
            fields.pop("token", None)
        return fields


class AsyncCrailFileSystem(CrailFileSystem, AsyncMethods):
    """What `asynchronous=True` gives. It has the blocking methods too."""

    def _connect(self, *arguments: Any) -> Client:
        """It is made on the loop, so each of its two clients connects when it is first used."""
        self._aio = aio.Client(*arguments)
        return Client(*arguments)
