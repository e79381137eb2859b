"""Copies an HDF5 container as one whole version.

Only its head ever changes, and that names the other files. So the head is read first and written
last, and a copy that fails leaves the target's old version, or none. In the store, the version is
kept from collection meanwhile, and the files that it does not need are left out.
"""

import errno
from collections.abc import Iterator
from dataclasses import dataclass, field

from crail import Client
from crail.cli.copying.backend import Backend, Entry, Kind, join, not_copied
from crail.cli.copying.store import StoreBackend
from crail.cli.failures import is_fatal
from crail.wire.containers import HEAD, MAGIC, NODES
from crail.wire.errors import describe, path_error

Listing = list[tuple[str, Entry]]


@dataclass
class Container:
    """A container in a source. `listings` are to be used in place of its directories' own."""

    target: str
    head_backend: Backend
    listings: dict[str, Listing] = field(default_factory=dict)


def find_container(backend: Backend, path: str, listing: Listing, target: str) -> Container | None:
    kinds = {name: entry.kind for name, entry in listing if name in (HEAD, NODES)}
    if kinds.get(HEAD) is not Kind.FILE:
        return None
    if not isinstance(backend, StoreBackend):
        # An archive's files cannot be read out of turn, so here the names must do.
        return Container(target, backend) if kinds.get(NODES) is Kind.DIRECTORY else None
    with backend.fs.open(join(path, HEAD)) as file:
        # The head is replaced at each commit, and a large one may be gone before it is read.
        is_container = kinds.get(NODES) is Kind.DIRECTORY or file.pread(len(MAGIC), 0) == MAGIC
        head_id = file.id
    if not is_container:
        return None
    try:
        return _kept_version(backend, path, target)
    except (ImportError, OSError) as error:
        if isinstance(error, OSError) and is_fatal(error) and error.errno != errno.ENOTSUP:
            raise
        if getattr(error, "errno", None) == errno.EINVAL:
            return None  # It only has a container's names.
        head = _UnchangedHead(backend.fs, head_id, describe(error))
        return Container(target, head, {path: list(backend.scandir(path))})


def check_not_container(backend: Backend, path: str) -> None:
    """A container that went inside another would be hidden, and the other's old data be read."""
    head = backend.stat(join(path, HEAD))
    if head and head.kind is Kind.FILE and backend.is_directory(join(path, NODES)):
        cause = "an HDF5 container is here already; `crail sync` replaces it"
        raise path_error(errno.EEXIST, path, cause)


def _kept_version(backend: StoreBackend, path: str, target: str) -> Container:
    from crail.hdf5.container.copying import keep_for_copying

    version = keep_for_copying(backend.fs, path)
    top = dict(backend.scandir(path)) | {HEAD: Entry(Kind.FILE, len(version.head))}
    listings = {path: list(top.items())}
    for folder, needed in version.needed.items():
        found = backend.scandir(join(path, folder)) if folder in top else ()
        kept = {name: entry for name, entry in found if not version.is_surplus(folder, name)}
        if missing := needed - kept.keys():
            raise path_error(errno.ENOENT, f"{path}/{folder}/{missing.pop()}")
        listings[join(path, folder)] = list(kept.items())
    return Container(target, _KeptHead(version.head), listings)


class _KeptHead(Backend):
    def __init__(self, head: bytes) -> None:
        self._head = head

    def read(self, path: str) -> Iterator[bytes]:
        yield self._head


class _UnchangedHead(Backend):
    """For a container whose version cannot be kept. Its copy is whole if nothing was committed."""

    def __init__(self, fs: Client, id: int, why_not_kept: str) -> None:
        self._fs, self._id, self._why_not_kept = fs, id, why_not_kept

    def read(self, path: str) -> Iterator[bytes]:
        with self._fs.open(path) as file:
            if file.id != self._id:
                cause = "the container changed meanwhile, and its version could not be kept"
                raise not_copied(path, f"{cause}: {self._why_not_kept}")
            yield file.read()
