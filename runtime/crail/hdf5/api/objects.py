"""What groups, datasets and committed datatypes have in common."""

import posixpath
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from crail.hdf5.api import codecs, layouts, references, typeids
from crail.hdf5.api.session import Session
from crail.hdf5.iod.records import ROOT, Kind, Properties
from crail.hdf5.iod.regions import Shape

if TYPE_CHECKING:
    from crail.hdf5.api.attributes import AttributeManager
    from crail.hdf5.api.file import File, Pinned
    from crail.hdf5.api.group import Group


class ObjectID:
    """An open object. It answers the few low-level calls that only describe it."""

    __slots__ = ("__weakref__", "oid", "properties", "session")

    def __init__(self, session: Session, oid: bytes, properties: Properties) -> None:
        self.session = session
        self.oid = oid
        self.properties = properties

    @classmethod
    def open(cls, session: Session, oid: bytes) -> "ObjectID":
        properties = session.workspace.draft.pad(oid).properties
        if not session.writable:
            return cls(session, oid, properties)
        handle: ObjectID = session.handles.setdefault(oid, cls(session, oid, properties))
        handle.properties = properties
        return handle

    @property
    def valid(self) -> bool:
        return not self.session.closed

    @property
    def shape(self) -> Shape | None:
        with self.session.lock:
            return self.session.workspace.draft.shape(self.oid)

    @property
    def dtype(self) -> np.dtype[Any]:
        return codecs.described(self.properties.type).dtype

    def get_type(self) -> Any:
        return typeids.build(codecs.described(self.properties.type).kind)

    def get_space(self) -> Any:
        layout = self.properties.layout
        return layouts.to_space(self.shape, layout.maxshape if layout else None)

    def get_create_plist(self) -> Any:
        return layouts.to_plist(self.properties)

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
    """A name that h5py has and we lack. `hasattr` still works."""


class Object:
    _kind: ClassVar[Kind]
    _classes: ClassVar[dict[str, type["Object"]]] = {}

    def __init_subclass__(cls) -> None:
        Object._classes.setdefault(cls._kind, cls)

    def __init__(self, bind: ObjectID, _path: bytes | None = None) -> None:
        if not isinstance(bind, ObjectID) or bind.properties.kind != self._kind:
            raise ValueError(f"{bind!r} is not the id of a {self._kind}")
        self.id = bind
        self._session = bind.session
        self._oid = bind.oid
        self._path = _path

    @property
    def name(self) -> Any:
        """The path by which it was opened or, if that has gone, another. None if it has none."""
        if self._session.closed:
            return None
        with self._session.lock:
            view = self._session.workspace.draft
            try:
                current = self._path is not None and view.resolve(ROOT, self._path) == self._oid
            except KeyError:
                current = False
            if not current:
                pad = view.find(self._oid)
                self._path = view.path_of(self._oid) if pad and pad.links else None
        return None if self._path is None else to_text(self._path)

    @property
    def file(self) -> "File":
        from crail.hdf5.api.file import File

        return File(self.id)

    @property
    def parent(self) -> "Group":
        if (name := self.name) is None:
            raise ValueError("an anonymous object has no parent")
        parent: Group = self.file[posixpath.dirname(name)]
        return parent

    @property
    def attrs(self) -> "AttributeManager":
        from crail.hdf5.api.attributes import AttributeManager

        return AttributeManager(self)

    @property
    def ref(self) -> references.Reference:
        return references.from_cell(references.make_cell(self._oid), region=False)

    def __bool__(self) -> bool:
        return not self._session.closed

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Object) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._oid)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.file._pinned(), self._oid, self._path)


class Datatype(Object):
    """A committed datatype. Datasets and attributes share it when it is passed as their dtype."""

    _kind = "datatype"

    @property
    def dtype(self) -> np.dtype[Any]:
        if not self:
            raise ValueError(f"{self._session.path} is closed")
        return self.id.dtype

    def __repr__(self) -> str:
        if not self:
            return "<Closed HDF5 named type>"
        return f"<HDF5 named type {short_name(self)} (dtype {self.dtype.str})>"


def open_object(session: Session, oid: bytes, path: bytes | None = None) -> Any:
    handle = ObjectID.open(session, oid)
    return Object._classes[handle.properties.kind](handle, path)


def type_for(dtype: Any, session: Session) -> tuple[codecs.Codec, bytes | None]:
    """The codec for what was passed as a dtype, and the committed type that is to be shared."""
    if isinstance(dtype, Datatype):
        shared = dtype._session.container == session.container
        return codecs.described(dtype.id.properties.type), dtype._oid if shared else None
    if hasattr(dtype, "get_class"):
        return codecs.for_tid(dtype), None
    return codecs.for_dtype(np.dtype(dtype)), None


def to_bytes(name: object) -> bytes:
    if isinstance(name, str):
        return name.encode()
    if isinstance(name, bytes):
        return bytes(name)
    raise TypeError(f"a name is a str or bytes, not {type(name).__name__}")


def to_text(name: bytes) -> str | bytes:
    """As in h5py, a name that is not UTF-8 stays bytes."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name


def short_name(item: Object) -> str:
    name = item.name
    return "(anonymous)" if name is None else f'"{posixpath.basename(name)}"'


def _reopen(pinned: "Pinned", oid: bytes, path: bytes | None) -> Any:
    return open_object(pinned.shared()._session, oid, path)
