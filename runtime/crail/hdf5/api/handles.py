"""Handles of open objects, which users see as the `id` of a group, dataset or datatype."""

from typing import Any, NoReturn

import numpy as np

from crail.hdf5.api.arrays.workspace import ArraySpec
from crail.hdf5.api.session import ContainerSession
from crail.hdf5.api.values import codecs, layouts, typeids
from crail.hdf5.api.virtual.arrays import VirtualArray
from crail.hdf5.iod.records import Properties
from crail.hdf5.iod.regions import Shape


class ObjectID:
    """An open object. Of h5py's low-level API, it offers only the calls that describe it."""

    __slots__ = ("__weakref__", "oid", "properties", "session", "virtual")

    def __init__(self, session: ContainerSession, oid: bytes, properties: Properties) -> None:
        self.session = session
        self.oid = oid
        self.properties = properties
        self.virtual: VirtualArray | None = None
        if properties.layout and properties.layout.virtual:
            self.virtual = VirtualArray(session, ArraySpec(oid, properties))

    @classmethod
    def open(cls, session: ContainerSession, oid: bytes) -> "ObjectID":
        """In a writable session each object has one handle, which keeps it while it has no link."""
        properties = session.workspace.pending.header(oid).properties
        if not session.writable:
            return cls(session, oid, properties)
        fresh = cls(session, oid, properties)
        handle: ObjectID = session.handles.setdefault(oid, fresh)
        handle.properties, handle.virtual = properties, fresh.virtual
        return handle

    @property
    def valid(self) -> bool:
        return not self.session.closed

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
        return typeids.build(codecs.for_description(self.properties.type).kind)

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
            (self.session.container, self.oid) == (other.session.container, other.oid)
        )

    def __hash__(self) -> int:
        return hash(self.oid)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        raise Unsupported(f"id.{name} is part of h5py's low-level API, which is not supported")


class Unsupported(NotImplementedError, AttributeError):
    """h5py has this name and `crail.h5` does not. As an AttributeError, it lets `hasattr` work."""


def open_object(session: ContainerSession, oid: bytes, path: bytes | None = None) -> Any:
    """Returns a `Group`, `Dataset` or `Datatype`, whichever the object is."""
    handle = ObjectID.open(session, oid)
    return getattr(session.classes, handle.properties.kind)(handle, path)


def type_for(dtype: Any, session: ContainerSession) -> tuple[codecs.Codec, bytes | None]:
    """Returns the codec for a `dtype` argument, and the id of the committed datatype to share.

    The id is None unless the argument is a committed datatype of the same container.
    """
    handle = getattr(dtype, "id", None)
    if isinstance(handle, ObjectID) and handle.properties.kind == "datatype":
        shared = handle.session.container == session.container
        return codecs.for_description(handle.properties.type), handle.oid if shared else None
    if hasattr(dtype, "get_class"):  # One of h5py's low-level types.
        return codecs.for_tid(dtype), None
    return codecs.for_dtype(np.dtype(dtype)), None
