"""Handles of open objects, which users see as the `id` of a group, dataset or datatype."""

import functools
import os
from typing import Any, NoReturn, Self

import numpy as np
from h5py import h5i

from crail.hdf5.api.arrays.spec import ArraySpec
from crail.hdf5.api.session import ContainerSession
from crail.hdf5.api.values import codecs, layouts, typeids
from crail.hdf5.api.virtual.arrays import VirtualArray
from crail.hdf5.iod.records import Properties
from crail.hdf5.iod.regions import Shape
from crail.wire.paths import PathLike


class _InUse:
    """All of a writer's handles of an object share one, which keeps it while it has no link."""

    __slots__ = ("__weakref__",)


class ObjectID:
    """An open object. `lowlevel` adds what only a dataset's or a group's has."""

    __slots__ = (
        "__weakref__",
        "_in_use",
        "_is_closed",
        "oid",
        "properties",
        "session",
        "virtual",
        "virtual_prefix",
    )

    def __init__(
        self, session: ContainerSession, oid: bytes, properties: Properties, in_use: object = None
    ) -> None:
        self.session = session
        self.oid = oid
        self.properties = properties
        self.virtual: VirtualArray | None = None
        if properties.layout and properties.layout.virtual:
            self.virtual = VirtualArray(session, ArraySpec(oid, properties))
        self.virtual_prefix = b""
        self._in_use = in_use
        self._is_closed = False

    @classmethod
    def open(cls, session: ContainerSession, oid: bytes) -> Self:
        properties = session.workspace.pending.header(oid).properties
        in_use = session.handles.setdefault(oid, _InUse()) if session.writable else None
        return cls(session, oid, properties, in_use)

    @classmethod
    def of(cls, handle: "ObjectID") -> Self:
        if isinstance(handle, cls):
            return handle
        return cls(handle.session, handle.oid, handle.properties, handle._in_use)

    def set_virtual_prefix(self, prefix: PathLike | bytes | None) -> None:
        """Names a directory in which this handle also looks for a virtual dataset's sources."""
        self.virtual_prefix = os.fsencode(prefix or b"")
        if self.virtual:
            self.virtual.prefix = os.fsdecode(self.virtual_prefix)

    def close(self) -> None:
        """Lets go of this handle. The file, and other handles of the object, stay open."""
        self._in_use, self._is_closed = None, True

    _close = close

    @property
    def valid(self) -> bool:
        return not (self._is_closed or self.session.closed)

    @property
    def shape(self) -> Shape | None:
        with self.session.lock:
            if self.virtual:
                return self.virtual.shape()
            return self.session.workspace.pending.shape(self.oid)

    @property
    def dtype(self) -> np.dtype[Any]:
        return codecs.for_description(self.properties.type).dtype

    def get_type(self) -> Any:
        properties = self.properties
        is_committed = properties.kind == "datatype" or properties.committed is not None
        return type_object(properties.type, is_committed)

    def get_space(self) -> Any:
        layout = self.properties.layout
        return layouts.to_space(self.shape, layout.maxshape if layout else None)

    def get_create_plist(self) -> Any:
        return layouts.to_plist(self.properties)

    def flush(self) -> None:
        self.session.flush()

    def refresh(self) -> None:
        self.session.refresh()

    def __bool__(self) -> bool:
        return self.valid

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectID) and (
            (self.session.identity, self.oid) == (other.session.identity, other.oid)
        )

    def __hash__(self) -> int:
        return hash(self.oid)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name in ObjectID.__slots__:
            raise AttributeError(name)
        raise Unsupported(f"id.{name} is part of h5py's low-level API, which is not supported")


class Unsupported(NotImplementedError, AttributeError):
    """h5py has this name and `crail.h5` does not. As an AttributeError, it lets `hasattr` work."""


def open_object(session: ContainerSession, oid: bytes, path: bytes | None = None) -> Any:
    """Returns a `Group`, `Dataset` or `Datatype`, whichever the object is."""
    handle = ObjectID.open(session, oid)
    return getattr(session.classes, handle.properties.kind)(handle, path)


def type_object(description: bytes, is_committed: bool) -> Any:
    """Returns one of h5py's low-level types."""
    tid = typeids.build(codecs.for_description(description).kind)
    if not is_committed:
        return tid
    h5i.inc_ref(tid)
    base: Any = type(tid)
    return _committed_class(base)(tid.id)


@functools.cache
def _committed_class(base: Any) -> Any:
    """libhdf5 knows nothing of a type that is committed in a container, so this class tells."""

    class Committed(base):  # type: ignore[misc]
        def committed(self) -> bool:
            return True

        def __eq__(self, other: object) -> Any:
            if isinstance(other, ObjectID) and other.properties.kind == "datatype":
                other = other.get_type()
            return base.__eq__(self, other)

        def __ne__(self, other: object) -> bool:
            return not self == other

        def __hash__(self) -> int:
            return hash(self.dtype)

    return Committed


def type_for(dtype: Any, session: ContainerSession) -> tuple[codecs.Codec, bytes | None]:
    """Returns the codec for a `dtype` argument, and the id of the committed datatype to share.

    The id is None unless the argument is a committed datatype of the same container.
    """
    handle = getattr(dtype, "id", None)
    if isinstance(handle, ObjectID) and handle.properties.kind == "datatype":
        shared = handle.session.identity == session.identity
        return codecs.for_description(handle.properties.type), handle.oid if shared else None
    if hasattr(dtype, "get_class"):  # One of h5py's low-level types.
        return codecs.for_tid(dtype), None
    return codecs.for_dtype(np.dtype(dtype)), None
