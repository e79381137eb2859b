"""Follows paths. An external link may lead one from its container into another."""

import contextlib
import errno
import functools
import os
import posixpath
from collections.abc import Callable
from typing import NamedTuple

from crail.hdf5.api.session import ContainerSession
from crail.hdf5.container.calls import OpenMode
from crail.hdf5.iod.records import ROOT, LinkRecord
from crail.hdf5.iod.view import LINK_HOPS, ExternalPath, names_in, quoted
from crail.wire.errors import describe
from crail.wire.paths import names_of, normalize

# libhdf5's variables. Each lists directories, here of the store, in which to look for a file.
LINK_PREFIX, VIRTUAL_PREFIX = "HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX"
_ORIGIN = "${ORIGIN}"

# It takes the container that names a file, that name, and the variable that says where to look.
Finder = Callable[[ContainerSession, bytes, str], ContainerSession | None]


class ObjectLocation(NamedTuple):
    """An object, and the path by which it was reached, if that is known."""

    session: ContainerSession
    oid: bytes
    path: bytes | None

    def link(self, name: bytes) -> LinkRecord | None:
        with self.session.lock:
            return self.session.workspace.pending.link(self.oid, name)

    def child_path(self, name: bytes) -> bytes | None:
        return None if self.path is None else self.path.rstrip(b"/") + b"/" + name


def locate(
    start: ObjectLocation, path: bytes, write_external: bool | None = None
) -> ObjectLocation:
    """Returns the object at a path, or raises KeyError if there is none."""
    writable = start.session.writable if write_external is None else write_external
    return follow(start, path, functools.partial(_find_container, writable=writable))


def follow(start: ObjectLocation, path: bytes, find: Finder) -> ObjectLocation:
    """As `locate`, with `find` to open the container of each external link on the way."""
    session, oid, hops = start.session, start.oid, LINK_HOPS
    while True:
        with session.lock:
            found = session.workspace.pending.resolve(oid, path, hops)
        if not isinstance(found, ExternalPath):
            break
        session, oid = _open_external(session, found.file, find), ROOT
        path, hops = b"/" + found.path, found.hops
    names = b"/".join(names_in(path))
    if path.startswith(b"/"):
        return ObjectLocation(session, found, b"/" + names)
    return ObjectLocation(session, found, start.child_path(names) if names else start.path)


def split(path: bytes) -> tuple[bytes, bytes]:
    """Splits a path into its parent and its last name. The name is b"." if the path has none."""
    if b"/" not in path:
        return b".", path
    *parents, name = names_in(path) or [b"."]
    return (b"/" if path.startswith(b"/") else b"./") + b"/".join(parents), name


def find_link(start: ObjectLocation, path: bytes) -> tuple[ObjectLocation, bytes, LinkRecord]:
    """Returns the group that holds a path's last link, that link's name, and the link."""
    parents, last = split(path)
    parent = start if parents == b"." else locate(start, parents)
    if last == b".":
        return parent, last, LinkRecord("hard", parent.oid)
    if (link := parent.link(last)) is None:
        raise KeyError(f"{quoted(path)} does not exist")
    return parent, last, link


def find_source(
    origin: ContainerSession, file: bytes, variable: str, prefix: str = "", *, writing: bool
) -> ContainerSession | None:
    """Returns the session through which a virtual dataset reaches a container.

    As in libhdf5, it shows what this process has written there, flushed or not. Reading does not
    make this process a writer of that container.
    """
    reader = _find_container(origin, file, variable, prefix, writable=None)
    if reader is None or reader is origin:
        return reader
    # A write that must be dropped with its transaction cannot be left with another file.
    if not (writing and origin.is_in_transaction):
        own = origin.externals.get((reader.path, True))
        writers = [each for each in reader.local_writers() if writing or each.has_changes]
        if writers:
            return max(writers, key=lambda each: (each.has_changes, each is own))
    return _find_container(origin, file, variable, prefix, writable=True) if writing else reader


def _find_container(
    origin: ContainerSession, file: bytes, variable: str, prefix: str = "", *, writable: bool | None
) -> ContainerSession | None:
    """Opens the container that a link or a mapping names. It is closed together with `origin`.

    Returns None if nothing has that name, and raises if what has it is no container. As in
    libhdf5, it shows what this process has committed there. `writable=None` is for reading too.
    """
    paths = _places_to_look(origin.path, os.fsdecode(file), variable, prefix)
    for path in paths:
        if (known := origin.externals.get((path, writable))) and not known.closed:
            if not known.is_behind_this_process:
                return known
            if writable:
                # A refresh would commit its changes before their time.
                if not (known.has_changes or origin.is_in_transaction):
                    known.refresh()
                return known
            # Another thread may be reading it. It closes once nothing refers to it.
            origin.externals.pop((path, writable), None)
    if paths[:1] == [origin.path]:
        return origin
    client, refusal = origin.directory.client, None
    for path, stat in zip(paths, client.stat_many(paths), strict=True):
        if path == origin.path:
            return origin
        try:
            if stat is not None:
                mode: OpenMode = "write" if writable else "read"
                session = ContainerSession(client, path, mode, origin.classes)
                session.swmr = origin.swmr
                origin.externals[path, writable] = session
                return session
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
            refusal = refusal or (error if error.errno == errno.EINVAL else None)
    if refusal:
        raise refusal
    return None


def _places_to_look(origin: str, name: str, variable: str, last_prefix: str = "") -> list[str]:
    """Lists paths in libhdf5's order. The store's root takes the place of the working directory."""
    beside, places = posixpath.dirname(origin), []
    if name.startswith("/"):
        places, name = [name], posixpath.basename(name)
    for prefix in filter(None, [*os.environ.get(variable, "").split(":"), last_prefix]):
        if variable == VIRTUAL_PREFIX and prefix.startswith(_ORIGIN):
            prefix = f"{beside}/{prefix.removeprefix(_ORIGIN)}"
        places.append(f"/{prefix}/{name}")
    paths = []
    for place in *places, f"{beside}/{name}", f"/{name}":
        with contextlib.suppress(OSError, ValueError):  # No container can have such a path.
            # As on a disk, /.. is the root.
            if names_of(path := normalize(posixpath.normpath(place))):
                paths.append(path)
    return list(dict.fromkeys(paths))


def _open_external(origin: ContainerSession, file: bytes, find: Finder) -> ContainerSession:
    try:
        session = find(origin, file, LINK_PREFIX)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise KeyError(f"an external link leads to {describe(error)}") from error
    if session is None:
        paths = ", ".join(map(repr, _places_to_look(origin.path, os.fsdecode(file), LINK_PREFIX)))
        raise KeyError(f"an external link leads to {quoted(file)}; no container is at {paths}")
    return session
