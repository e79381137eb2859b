"""What groups, datasets and committed datatypes have in common."""

import posixpath
import secrets
from typing import Any, ClassVar

import numpy as np

from crail.hdf5.api.attributes import AttributeManager
from crail.hdf5.api.handles import ObjectID, open_object
from crail.hdf5.api.names import to_text
from crail.hdf5.api.pinning import PinnedVersion
from crail.hdf5.api.values import references
from crail.hdf5.iod.records import ROOT, Kind


class Object:
    """The base class of `Group`, `Dataset` and `Datatype`."""

    _kind: ClassVar[Kind]
    _id_class: ClassVar[type[ObjectID]] = ObjectID

    def __init__(self, bind: ObjectID, _path: bytes | None = None) -> None:
        if not isinstance(bind, ObjectID) or bind.properties.kind != self._kind:
            raise ValueError(f"{bind!r} is not the id of a {self._kind}")
        self.id = self._id_class.of(bind)
        self._session = bind.session
        self._oid = bind.oid
        self._path = _path

    @property
    def name(self) -> Any:
        """The path by which it was opened, or another if that one is gone, or else None."""
        if self._session.closed:
            return None
        with self._session.lock:
            view = self._session.workspace.pending
            try:
                current = self._path is not None and view.resolve(ROOT, self._path) == self._oid
            except KeyError:
                current = False
            if not current:
                header = view.find(self._oid)
                self._path = view.path_of(self._oid) if header and header.links else None
        return None if self._path is None else to_text(self._path)

    @property
    def file(self) -> Any:
        """The `File` that it belongs to."""
        return self._session.classes.file(self.id)

    @property
    def parent(self) -> Any:
        """The `Group` that holds the last link of its name."""
        if (name := self.name) is None:
            raise ValueError("an anonymous object has no parent")
        return self.file[posixpath.dirname(name)]

    @property
    def attrs(self) -> AttributeManager:
        return AttributeManager(self)

    @property
    def ref(self) -> references.Reference:
        return references.from_cell(references.make_cell(self._oid), region=False)

    def __bool__(self) -> bool:
        return self.id.valid

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Object) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._oid)

    def __dask_tokenize__(self) -> object:
        """Dask takes two objects with the same token to hold the same data.

        That is sure only for one version, read through one file: another file may be refreshed. A
        writer's data changes within a version, and links and virtual datasets lead out of it.
        """
        session = self._session
        if session.writable or getattr(self, "is_virtual", True):
            return secrets.token_hex(16)
        return session.id, session.version.number, self._oid

    def __reduce__(self) -> tuple[Any, ...]:
        pinned = PinnedVersion.of(self._session)
        if self.id.virtual:
            # This process may have written to its sources since the last pickle.
            pinned = pinned._replace(sharing=secrets.token_hex(16))
        return _reopen, (pinned, self._oid, self._path, self.id.virtual_prefix)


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


def short_name(item: Object) -> str:
    name = item.name
    return "(anonymous)" if name is None else f'"{posixpath.basename(name)}"'


def _reopen(pinned: PinnedVersion, oid: bytes, path: bytes | None, virtual_prefix: bytes) -> Any:
    item = open_object(pinned.shared_session(), oid, path)
    item.id.set_virtual_prefix(virtual_prefix)
    return item
