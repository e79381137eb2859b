"""Keeps versions from collection without storing anything, so that a full store can be read.

A session is recorded in the head, which takes room. A pin is only a name that its client holds in
the NameNode's memory, and that spells out what to keep. The collector asks for those names after
it has read the head.

The newest version may be gone by the time its name is held. So a pin first keeps everything, then
reads the head, and then narrows. The NameNode is slow to forget a name, so each has a step's
number, and only a pin's latest step counts.
"""

import errno
import secrets
from typing import NamedTuple

import xxhash

from crail.client.internal import session_of
from crail.hdf5.container.directory import ContainerDirectory
from crail.hdf5.container.head import Head, Version
from crail.hdf5.container.leases import SessionLeases
from crail.hdf5.container.tree import EMPTY
from crail.wire import namenode
from crail.wire.errors import path_error
from crail.wire.framing import decode, encode


class Kept(NamedTuple):
    """A version, and the root of a tree of snapshots, which keeps their versions too."""

    version: Version
    snapshots: bytes


class Pin:
    def __init__(self, directory: ContainerDirectory) -> None:
        self._directory = directory
        self._prefix = f"{_group_of(directory)}:{secrets.token_hex(8)}"
        self._step = 0
        self._leases = SessionLeases()
        self._kept: Kept | None = None

    def keep_all(self) -> None:
        """Stops all collection in the container, even of files that no version needs yet."""
        self._hold(b"")

    def take(
        self, wanted: int | str | None = None, with_snapshots: bool = False
    ) -> tuple[Head, Version]:
        """Finds a version and keeps it. If that fails, the one that was kept before still is."""
        try:
            self.keep_all()
            _, head = self._directory.read_head()
            version = find_version(self._directory, head, wanted)
            self._kept = Kept(version, head.snapshots if with_snapshots else EMPTY)
            return head, version
        finally:
            if self._kept is None:
                self.release()
            else:
                self._hold(encode(self._kept))

    def release(self) -> None:
        self._leases.held.clear()

    def _hold(self, packed: bytes) -> None:
        self._step += 1
        name = f"{self._prefix}:{self._step}:{packed.hex()}"
        try:
            self._leases.hold(session_of(self._directory.client), name)
        finally:
            self._leases.held &= {name}


def pinned(directory: ContainerDirectory) -> set[Kept | None]:
    """What the container's pins keep. None stands for everything."""
    ask = session_of(directory.client).ask
    names = ask(directory.path, namenode.session_group, _group_of(directory))
    steps = sorted((int(step), pin, kept) for _, pin, step, kept in (n.split(":") for n in names))
    latest = {pin: kept for _, pin, kept in steps}
    return {_parse(kept) if kept else None for kept in latest.values()}


def find_version(directory: ContainerDirectory, head: Head, wanted: int | str | None) -> Version:
    """Returns a kept version by its number or its snapshot's name, or else the newest."""
    if wanted is None:
        return head.newest
    if isinstance(wanted, int) and not 0 <= wanted <= head.newest.number:
        cause = f"no version {wanted}; the newest is {head.newest.number}"
        raise path_error(errno.ENOENT, directory.path, cause)
    found = next((version for version in head.open_versions() if version.number == wanted), None)
    if found := found or directory.find_snapshot(head, wanted):
        return found
    if isinstance(wanted, str):
        raise path_error(errno.ENOENT, directory.path, f"no snapshot named {wanted!r}")
    for kept in pinned(directory):
        if kept and kept.version.number == wanted:
            return kept.version
    cause = f"version {wanted} has been collected; snapshot() keeps a version"
    raise path_error(errno.ESTALE, directory.path, cause)


def _group_of(directory: ContainerDirectory) -> str:
    return xxhash.xxh3_128_hexdigest(directory.path.encode())


def _parse(kept: str) -> Kept:
    version, snapshots = decode(bytes.fromhex(kept))
    return Kept(Version(*version), snapshots)
