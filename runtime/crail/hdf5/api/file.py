"""An open container."""

import contextlib
import operator
import os
import warnings
from typing import Any, Self

import pydantic

from crail.client.blocking.client import Client
from crail.client.internal import default_client
from crail.hdf5.api import creation
from crail.hdf5.api.dataset import Dataset
from crail.hdf5.api.group import Group
from crail.hdf5.api.handles import ObjectID
from crail.hdf5.api.objects import Datatype
from crail.hdf5.api.pinning import PinnedVersion
from crail.hdf5.api.session import ContainerSession, ObjectClasses
from crail.hdf5.container.calls import JoinRequest, OpenMode
from crail.hdf5.container.head import PEERS
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.records import ROOT, USER_BLOCKS
from crail.net.interrupts import came_from_signal
from crail.wire import limits
from crail.wire.calls import validator
from crail.wire.errors import describe
from crail.wire.paths import PathLike

_MODES: dict[str, OpenMode] = {
    "r": "read",
    "r+": "write",
    "a": "write or create",
    "w": "replace",
    "w-": "create",
    "x": "create",
}
# Prefixes of the options that tune how libhdf5 lays out, caches or locks a file. Those options are
# accepted and ignored.
_IGNORED_OPTIONS = (
    "track_times",
    "libver",
    "locking",
    "rdcc_",
    "fs_",
    "page_",
    "min_",
    "alignment_",
    "meta_",
)
_USER_BLOCK_BYTES = 64 << 20


class File(Group):
    """A container, with the API of h5py.File.

    It reads one version plus its own writes, which are committed by `flush`, `close` or the end of
    a `transaction`. `version` opens an earlier one for reading, by its number or its snapshot's
    name. `client` defaults to the cluster that `crail.connect()` would reach.
    """

    driver = "crail"
    libver = ("earliest", "latest")

    def __init__(
        self,
        name: PathLike | bytes | ObjectID,
        mode: str = "r",
        *,
        client: Client | None = None,
        version: int | str | None = None,
        track_order: bool | None = None,
        userblock_size: int | None = None,
        swmr: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(name, ObjectID):
            session = name.session
        else:
            _check_arguments(name, mode, version, userblock_size, options)
            if swmr and mode != "r":
                remedy = "a writer sets swmr_mode = True once it has made its datasets"
                warnings.warn(f"swmr=True is for mode 'r'; {remedy}", stacklevel=2)
            wanted = version if version is None or isinstance(version, str) else int(version)
            session = ContainerSession(
                client or default_client(), os.fsdecode(name), _MODES[mode], _CLASSES, wanted
            )
            session.swmr = bool(swmr) and mode == "r"
            # A container's id is that of the session which created it.
            created = session.container == session.id
            if created or mode == "w":
                order = creation.tracking(track_order)
                if order or userblock_size:
                    root = ops.SetUpRoot(ROOT, order, order, bytes(userblock_size or 0))
                    session.workspace.apply(root)
                try:
                    session.flush(replace=not created)
                except BaseException:
                    # Do not commit: that would give the old contents the new root's properties.
                    session.close(commit=False)
                    raise
        with session.lock:
            super().__init__(ObjectID.open(session, ROOT), b"/")

    @property
    def filename(self) -> str:
        return self._session.path

    @property
    def mode(self) -> str:
        return "r+" if self._session.writable else "r"

    @property
    def version(self) -> int:
        """The number of the version that this file reads."""
        return self._session.version.number

    @property
    def swmr_mode(self) -> bool:
        """Any file can be read while it is written. Setting this commits, for readers to begin."""
        return self._session.swmr

    @swmr_mode.setter
    def swmr_mode(self, is_on: bool) -> None:
        if not is_on:
            raise ValueError("SWMR mode cannot be switched off; it ends when the file is closed")
        self._session.writable_workspace()
        self._session.flush()
        self._session.swmr = True

    @property
    def userblock_size(self) -> int:
        with self._session.lock:
            return len(self._session.workspace.pending.get(USER_BLOCKS, ROOT) or b"")

    def flush(self) -> None:
        """Commits this file's changes as one version, or raises ConflictError and drops them."""
        self._session.flush()

    def refresh(self) -> None:
        """Commits this file's changes, and moves on to the newest version."""
        self._session.refresh()

    def close(self) -> None:
        self._session.close()

    def transaction(
        self,
        name: str | None = None,
        *,
        peers: int = 1,
        rank: int | None = None,
        timeout: float = 600,
    ) -> contextlib.AbstractContextManager[None]:
        """Commits the changes made inside it as one version, or none of them.

        With `peers`, that many writers enter it by the same name, each with its own `rank`, and
        leaving it waits for all of them, for up to `timeout` seconds from the first entry.
        """
        if name is None and peers == 1 and not rank:
            return self._session.transaction(None)
        if name is None or (rank is None and peers != 1):
            raise ValueError("a shared transaction needs a name, and each peer's rank")
        peers, rank = operator.index(peers), operator.index(rank or 0)
        if not 0 <= rank < peers <= PEERS:
            raise ValueError(f"rank {rank} of {peers}: ranks count from 0, for up to {PEERS} peers")
        try:
            shared = _check_join_request((_checked_label(name), peers, rank, float(timeout)))
        except pydantic.ValidationError as error:
            raise ValueError(f"bad timeout {timeout!r}: {describe(error)}") from None
        return self._session.transaction(shared)

    def snapshot(self, name: str) -> None:
        """Commits this file's changes, and keeps the version under a name."""
        self._session.snapshot(_checked_label(name))

    def remove_snapshot(self, name: str) -> None:
        self._session.remove_snapshot(_checked_label(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        if came_from_signal(error):
            self._session.close_unless_stuck()
        else:
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (PinnedVersion.of(self._session),)

    def __repr__(self) -> str:
        if not self:
            return "<Closed HDF5 file>"
        return f'<HDF5 file "{self.filename}" (mode {self.mode}, version {self.version})>'


def file_of(session: ContainerSession) -> File:
    return File(ObjectID.open(session, ROOT))


def _reopen(pinned: PinnedVersion) -> File:
    return file_of(pinned.new_session())


_CLASSES = ObjectClasses(File, Group, Dataset, Datatype)
_check_join_request = validator(JoinRequest)


def _check_arguments(
    name: object, mode: str, version: object, userblock_size: int | None, options: dict[str, Any]
) -> None:
    if not isinstance(name, str | bytes | os.PathLike):
        raise NotImplementedError("a container is opened by its path, not from a file object")
    if mode not in _MODES:
        raise ValueError(f"the mode is one of {', '.join(_MODES)}, not {mode!r}")
    if version is not None:
        if mode != "r":
            raise ValueError("a version can be opened for reading only")
        if isinstance(version, str):
            _checked_label(version)
        elif not 0 <= operator.index(version) < 1 << 63:  # type: ignore[arg-type]
            raise ValueError(f"a version's number is from 0 to 2**63 - 1, not {version}")
    size = userblock_size or 0
    if size and (not 512 <= size <= _USER_BLOCK_BYTES or size & (size - 1)):
        raise ValueError(f"a user block's size is a power of two, from 512 to {_USER_BLOCK_BYTES}")
    if options.pop("driver", None) is not None:
        raise NotImplementedError("libhdf5's drivers are not supported")
    if unknown := [option for option in options if not option.startswith(_IGNORED_OPTIONS)]:
        raise TypeError(f"File takes no option {unknown[0]!r}")


def _checked_label(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a snapshot's or transaction's name is a str, not {type(name).__name__}")
    if not 0 < len(name) <= limits.LABEL_LENGTH:
        raise ValueError(f"a name has 1 to {limits.LABEL_LENGTH} characters")
    return name
