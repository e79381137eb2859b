"""Builds a new container in a hidden directory, and then renames it into place.

No one else uses it meanwhile. So it needs no ObjectServer, and its tree can be stored as it grows,
which bounds the memory that an import takes.
"""

import contextlib
import errno
import posixpath
import secrets
import sys
import time
from collections.abc import Sequence
from typing import Self

import xxhash

from crail.client.blocking.client import Client
from crail.hdf5.container.data import DataFiles
from crail.hdf5.container.directory import NODES, ContainerDirectory, NewNodes
from crail.hdf5.container.head import Head, Version
from crail.hdf5.container.tree import EMPTY, Change
from crail.net.interrupts import is_interrupt, run_unless_stuck
from crail.wire.errors import path_error
from crail.wire.paths import PathLike, join


class StagedVersion:
    """The first version, while it is built. That may happen in a child process."""

    def __init__(self, directory: ContainerDirectory, id: str) -> None:
        self._directory = directory
        self._changes = 0
        self.tree = directory.tree(EMPTY)
        # Larger files would add a third to the memory that an import takes.
        self.files = DataFiles(directory, id, may_grow=False)

    def update(self, changes: Sequence[Change], operations: int) -> None:
        nodes, superseded = NewNodes(self._directory, 0), list[bytes]()
        self.tree = self._directory.tree(self.tree.update(changes, nodes.save, superseded.append))
        nodes.write()
        self._directory.remove(NODES, (name.hex() for name in superseded))
        self._changes += operations

    def finish(self) -> tuple[bytes, int]:
        """Stores what is left, and returns the arguments for `StagedContainer.publish`."""
        self.files.upload()
        return self.tree.root, self._changes


class StagedContainer:
    """If its process is killed, the next import to the same path removes what it left."""

    def __init__(self, client: Client, path: PathLike) -> None:
        self._client = client
        self._target = ContainerDirectory(client, path).path
        self._id = secrets.token_hex(12)
        parent, name = posixpath.split(self._target)
        self._staging_root = join(parent, f".importing-{xxhash.xxh3_64_hexdigest(name.encode())}")
        self._directory = ContainerDirectory(client, f"{self._staging_root}/{self._id}")
        self._new_parents: list[str] = []

    def __enter__(self) -> Self:
        self._require_free_target()
        parent = posixpath.dirname(self._target)
        while self._client.stat_many([parent]) == [None]:
            self._new_parents.append(parent)
            parent = posixpath.dirname(parent)
        with contextlib.suppress(FileNotFoundError):
            self._client.remove(self._staging_root, recursive=True)
        # A rival import removes this file, and so makes the swap in `publish` fail.
        self._placeholder = self._client.put(self._directory.head_path, b"")
        return self

    def new_version(self) -> StagedVersion:
        return StagedVersion(self._directory, self._id)

    def __exit__(self, *_: object) -> None:
        if is_interrupt(sys.exception()):
            run_unless_stuck(self._clear_away)
        else:
            self._clear_away()

    def _clear_away(self) -> None:
        with contextlib.suppress(OSError):
            self._client.remove(self._directory.path, recursive=True)
        for emptied in self._staging_root, *self._new_parents:
            with contextlib.suppress(OSError):
                self._client.remove(emptied)

    def publish(self, root: bytes, changes: int) -> None:
        version = Version(1, root, 0, time.time())
        head = Head(self._id, 0, version, EMPTY, {}).with_version(version, changes, "import")
        self._require_free_target()
        try:
            self._directory.swap_head(head, replaces=self._placeholder)
            self._client.rename(self._directory.path, self._target)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ENOTEMPTY):
                raise
            cause = "another import or writer took this path meanwhile"
            raise path_error(errno.EEXIST, self._target, cause) from None

    def _require_free_target(self) -> None:
        (found,) = self._client.stat_many([self._target])
        if found and (not found.is_dir or self._client.listdir(self._target)):
            cause = "File exists; to replace it, remove it first with `crail rm -r`"
            raise path_error(errno.EEXIST, self._target, cause)
