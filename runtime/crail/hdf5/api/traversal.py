"""Follows paths. An external link may lead one from its container into another."""

import os
import posixpath
from typing import NamedTuple

from crail.hdf5.api.names import is_utf8
from crail.hdf5.api.session import ContainerSession
from crail.hdf5.iod.records import ROOT, Properties, Tracking
from crail.hdf5.iod.view import LINK_HOPS, ExternalPath, names_in, quoted


class ObjectLocation(NamedTuple):
    """An object, and the path by which it was reached, if that is known."""

    session: ContainerSession
    oid: bytes
    path: bytes | None

    def child_path(self, name: bytes) -> bytes | None:
        return None if self.path is None else self.path.rstrip(b"/") + b"/" + name


def locate(
    start: ObjectLocation, path: bytes, write_external: bool | None = None
) -> ObjectLocation:
    """Returns the object at a path, or raises KeyError if there is none."""
    session, oid, hops = start.session, start.oid, LINK_HOPS
    writable = session.writable if write_external is None else write_external
    while True:
        with session.lock:
            found = session.workspace.pending.resolve(oid, path, hops)
        if not isinstance(found, ExternalPath):
            break
        session, oid = _open_external(session, found.file, writable), ROOT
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


def make_parents(
    start: ObjectLocation, path: bytes, attribute_order: Tracking = 0
) -> tuple[ObjectLocation, bytes]:
    """Creates a path's missing groups, and returns the last of them and the path's last name.

    As in libhdf5, such a group tracks the creation order of its links if its parent does.
    """
    parents, last = split(path)
    location = ObjectLocation(start.session, ROOT, b"/") if parents.startswith(b"/") else start
    for name in names_in(parents):
        session = location.session
        with session.lock:
            view = session.workspace.pending
            if view.link(location.oid, name) is None:
                made = Properties(
                    "group", view.header(location.oid).properties.link_order, attribute_order
                )
                session.create(location.oid, name, made, utf8=is_utf8(name), implicit=True)
        try:
            location = locate(location, name)
        except KeyError as error:
            raise ValueError(f"cannot create {quoted(path)}: {error.args[0]}") from None
    return location, last


def _open_external(origin: ContainerSession, file: bytes, writable: bool) -> ContainerSession:
    """Opens the container that an external link names. It is closed together with `origin`.

    A relative name starts from the directory that holds `origin`.
    """
    path = posixpath.normpath(posixpath.join(posixpath.dirname(origin.path), os.fsdecode(file)))
    if path == origin.path:
        return origin
    session = origin.externals.get((path, writable))
    if session is None or session.closed:
        try:
            session = ContainerSession(
                origin.directory.client, path, "write" if writable else "read", origin.classes
            )
        except (FileNotFoundError, ValueError):
            raise KeyError(f"an external link leads to {path!r}, where no container is") from None
        origin.externals[path, writable] = session
    return session
