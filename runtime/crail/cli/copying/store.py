"""The backend for the store."""

import contextlib
import errno
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO, cast

from crail import Client, Stat
from crail.cli.copying.backend import (
    Backend,
    Entry,
    Kind,
    join,
    not_copied,
    read_chunks,
    staging_name,
)
from crail.client.internal import session_of
from crail.wire import cluster as calls
from crail.wire.containers import HEAD
from crail.wire.errors import path_error
from crail.wire.paths import names_of


@dataclass(frozen=True)
class StoreBackend(Backend):
    fs: Client
    policy: dict[str, Any] = field(default_factory=dict, compare=False)
    _containers: set[str] = field(default_factory=set, compare=False, init=False)

    def is_same_cluster(self, other: "StoreBackend") -> bool:
        """One cluster may have several addresses, so only its id can tell."""
        return self.fs is other.fs or self._cluster_id == other._cluster_id

    def stat(self, path: str) -> Entry | None:
        (stat,) = self.fs.stat_many([path])
        return None if stat is None else _entry(stat)

    def scandir(self, path: str) -> Iterable[tuple[str, Entry]]:
        return ((name, _entry(stat)) for name, stat in self.fs.scandir(path))

    def read(self, path: str) -> Iterator[bytes]:
        with self.fs.open(path) as file:
            yield from read_chunks(file)

    def read_many(self, paths: Sequence[str]) -> list[bytes]:
        found = self.fs.get_many(paths)
        if None in found:
            raise path_error(errno.ENOENT, paths[found.index(None)])
        return [data or b"" for data in found]

    @contextlib.contextmanager
    def read_seekable(self, path: str, advance: Callable[[int], None]) -> Iterator[BinaryIO]:
        with self.fs.open(path) as file:
            yield cast(BinaryIO, file)

    def check_name(self, path: str) -> None:
        names_of(path)

    def write(self, path: str, chunks: Iterable[bytes], size: int | None = None) -> None:
        with self.fs.open(path, "wb", **self._policy_for(path)) as file:
            for chunk in chunks:
                file.write(chunk)

    def write_many(self, files: Mapping[str, bytes]) -> None:
        if self._containers and self.policy.get("ttl"):
            super().write_many(files)
        else:
            self.fs.put_many(files, **self.policy)

    def apply_options(self, path: str) -> None:
        given = {name: value for name, value in self._policy_for(path).items() if value is not None}
        self.fs.configure(path, ttl=given.pop("ttl", None), **given)

    def expect_container(self, path: str) -> None:
        self._containers.add(path)
        if self.fs.exists(join(path, HEAD)):
            try:
                from crail.hdf5.container.copying import prepare_to_overwrite
            except ImportError as error:
                raise not_copied(path, f"a container is there already, and {error}") from None
            prepare_to_overwrite(self.fs, path)

    def finish_container(self, path: str) -> None:
        if ttl := self.policy.get("ttl"):
            self.fs.configure(path, ttl=ttl)

    def mkdir(self, path: str) -> None:
        self.fs.mkdir(path)

    def remove(self, entries: Mapping[str, Entry]) -> None:
        for path, entry in entries.items():
            with contextlib.suppress(FileNotFoundError):
                self.fs.remove(path, recursive=entry.kind is Kind.DIRECTORY)

    # The marker is an attribute, so that no job takes it for one of the directory's files.

    def mkdir_marked(self, path: str, marker: str, note: bytes) -> None:
        parent, name = posixpath.split(path)
        staging = join(parent, staging_name(name))
        try:
            self.fs.mkdir(staging)
            self.fs.set_attrs(staging, {marker: note})
            self.fs.rename(staging, path)
        except OSError as error:
            if isinstance(error, TimeoutError | ConnectionError):
                raise
            with contextlib.suppress(OSError):
                self.fs.remove(staging)
            if not self.is_directory(path):  # Another copy may have made it meanwhile.
                error.filename = error.filename and path
                raise

    def read_marker(self, path: str, marker: str) -> bytes | None:
        return self.fs.attrs(path).get(marker)

    def remove_marker(self, path: str, marker: str) -> None:
        self.fs.set_attrs(path, {marker: None})

    def _policy_for(self, path: str) -> dict[str, Any]:
        """A container's files get no ttl, which would take it apart. It gets one as a whole."""
        folder = posixpath.dirname(path)
        is_part = not self._containers.isdisjoint((folder, posixpath.dirname(folder)))
        return self.policy | {"ttl": None} if is_part else self.policy

    @cached_property
    def _cluster_id(self) -> str:
        return session_of(self.fs).ask("/", calls.status).cluster_id


def _entry(stat: Stat) -> Entry:
    return Entry(Kind.DIRECTORY) if stat.is_dir else Entry(Kind.FILE, stat.size)
