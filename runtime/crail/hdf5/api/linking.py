"""Gives names to objects: creates them at a path, links them, and moves their links."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from crail.hdf5.api.names import is_utf8
from crail.hdf5.api.session import ContainerSession
from crail.hdf5.api.traversal import ObjectLocation, find_link, locate, split
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.records import ROOT, LinkRecord, Properties, Tracking
from crail.hdf5.iod.regions import Shape
from crail.hdf5.iod.view import names_in, quoted

T = TypeVar("T")


def change_at(
    start: ObjectLocation,
    path: bytes,
    make: Callable[[ObjectLocation, bytes], T],
    attribute_order: Tracking = 0,
) -> T:
    """As one change, creates a path's missing groups and calls `make` with its parent and name.

    As in libhdf5, such a group tracks the creation order of its links if its parent does.
    """
    parents, last = split(path)
    existing = ObjectLocation(start.session, ROOT, b"/") if parents.startswith(b"/") else start
    missing = deque(names_in(parents))
    while missing and existing.link(missing[0]):
        try:
            existing = locate(existing, missing.popleft())
        except KeyError as error:
            raise ValueError(f"cannot create {quoted(path)}: {error.args[0]}") from None

    def make_with_parents() -> T:
        parent = existing
        for name in missing:
            order = parent.session.workspace.pending.header(parent.oid).properties.link_order
            parent = create(
                parent, name, Properties("group", order, attribute_order), implicit=True
            )
        return make(parent, last)

    return existing.session.change(make_with_parents)


def create(
    parent: ObjectLocation,
    name: bytes | None,
    properties: Properties,
    shape: Shape | None = None,
    *,
    implicit: bool = False,
    known_as: bytes | None = None,
) -> ObjectLocation:
    """Creates an object, and links it if it has a name. Call it within a change."""
    session, workspace = parent.session, parent.session.workspace
    if name is None:
        oid = session.new_ids.anonymous(workspace.pending, parent.oid, known_as)
        workspace.apply(ops.Create(oid, properties, shape))
        return ObjectLocation(session, oid, None)
    workspace.pending.check_free(parent.oid, name)
    oid = session.new_ids.for_name(workspace.pending, parent.oid, name, properties.kind)
    workspace.apply(ops.Create(oid, properties, shape, implicit))
    _add(parent, name, LinkRecord("hard", oid))
    return ObjectLocation(session, oid, parent.child_path(name))


def add_link(
    start: ObjectLocation, path: bytes, link: LinkRecord, origin: ContainerSession | None = None
) -> None:
    """`origin` is the session in which a hard link's object was opened."""

    def make(parent: ObjectLocation, name: bytes) -> None:
        if origin and origin.identity != parent.session.identity:
            raise OSError("a hard link cannot lead into another container; use h5py.ExternalLink")
        if origin and not origin.writable and origin.version != parent.session.version:
            raise OSError("a hard link cannot lead into another version; use `copy`")
        _add(parent, name, link)

    change_at(start, path, make)


def move(start: ObjectLocation, source: bytes, dest: bytes, absolute_dest: bytes) -> None:
    try:
        old_parent, old_name, link = find_link(start, source)
    except KeyError as error:
        raise ValueError(error.args[0]) from None
    if old_name == b".":
        raise ValueError(f"cannot move {quoted(source)}, which names no link")
    if link.kind == "hard" and _leads_through(start.session, absolute_dest, old_parent, old_name):
        raise ValueError(f"cannot move {quoted(source)} into itself, to {quoted(dest)}")

    def make(parent: ObjectLocation, name: bytes) -> None:
        if parent.session is not old_parent.session:
            raise OSError(f"cannot move {quoted(source)} across an external link; use `copy`")
        _add(parent, name, link)
        parent.session.workspace.apply(ops.RemoveLink(old_parent.oid, old_name))

    change_at(start, dest, make)


def _add(parent: ObjectLocation, name: bytes, link: LinkRecord) -> None:
    named = LinkRecord(link.kind, link.target, link.file, is_utf8(name))
    parent.session.workspace.apply(ops.AddLink(parent.oid, name, named))


def _leads_through(
    session: ContainerSession, path: bytes, group: ObjectLocation, name: bytes
) -> bool:
    """Whether the route from the root to a path's parent follows the link `name` of `group`."""
    here = ObjectLocation(session, ROOT, None)
    with contextlib.suppress(KeyError):
        for step in names_in(path)[:-1]:
            if (here.session, here.oid, step) == (group.session, group.oid, name):
                return True
            here = locate(here, step)
    return False
