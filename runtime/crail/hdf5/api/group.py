"""Groups, with the API of h5py.Group."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

import h5py
import numpy as np

from crail.hdf5.api import creation, linking, virtual_layouts
from crail.hdf5.api.copying import Copier, CopyOptions
from crail.hdf5.api.dataset import Dataset
from crail.hdf5.api.handles import open_object, type_for
from crail.hdf5.api.lowlevel import GroupID
from crail.hdf5.api.members import GroupItems, GroupKeys, GroupValues
from crail.hdf5.api.names import to_bytes, to_text
from crail.hdf5.api.objects import Object
from crail.hdf5.api.traversal import ObjectLocation, find_link, locate, split
from crail.hdf5.api.values import references
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.records import LINKS, LinkRecord, Properties, Tracking
from crail.hdf5.iod.view import quoted

T = TypeVar("T")
Name = str | bytes


class _NameTaken(FileExistsError, ValueError):
    """For a name that exists h5py raises OSError or ValueError, depending on what is assigned."""


class Group(Object, MutableMapping[Any, Any]):
    _kind = "group"
    _id_class = GroupID

    def create_group(
        self, name: Name | None, track_order: bool | None = None, *, track_times: bool = False
    ) -> "Group":
        return self._create_group(name, _new_group(track_order, track_times))

    def require_group(self, name: Name) -> "Group":
        with self._session.lock:
            if name not in self:
                return self._create_group(name, _new_group(None), implicit=True)
            found = self[name]
        if not isinstance(found, Group):
            raise TypeError(f"{name!r} exists, and is a {found._kind}")
        return found

    def create_dataset(
        self,
        name: Name | None,
        shape: Any = None,
        dtype: Any = None,
        data: Any = None,
        **options: Any,
    ) -> Dataset:
        """Takes h5py's options. Those that only tune libhdf5's caches have no effect."""
        with self._session.lock:
            plan = creation.plan(self._session, shape, dtype, data, options)
            dataset = self._create_dataset(name, plan, require_parent=True)
        dataset.id.set_virtual_prefix(options.get("virtual_prefix"))
        return dataset

    def require_dataset(
        self, name: Name, shape: Any, dtype: Any, exact: bool = False, **options: Any
    ) -> Dataset:
        with self._session.lock:
            if name not in self:
                return self.create_dataset(name, shape, dtype, **options)
            found = self[name]
        if not isinstance(found, Dataset):
            raise TypeError(f"{name!r} exists, and is a {found._kind}")
        shape = creation.as_shape(shape)
        if shape != found.shape and options.get("maxshape", False) != found.maxshape:
            raise TypeError(f"{name!r} has shape {found.shape} and maxshape {found.maxshape}")
        if not (dtype == found.dtype if exact else np.can_cast(dtype, found.dtype)):
            raise TypeError(f"{name!r} has dtype {found.dtype}, which does not suit {dtype}")
        found.id.set_virtual_prefix(options.get("virtual_prefix"))
        return found

    def create_dataset_like(self, name: Name, other: Any, **changes: Any) -> Dataset:
        return self.create_dataset(name, **creation.options_of(other) | changes)

    def create_virtual_dataset(
        self, name: Name | None, layout: Any, fillvalue: Any = None
    ) -> Dataset:
        with self._session.lock:
            plan = virtual_layouts.plan(self._session, layout, fillvalue)
            return self._create_dataset(name, plan)

    @contextlib.contextmanager
    def build_virtual_dataset(
        self, name: Name | None, shape: Any, dtype: Any, maxshape: Any = None, fillvalue: Any = None
    ) -> Iterator[Any]:
        layout = h5py.VirtualLayout(shape, dtype, maxshape)
        yield layout
        self.create_virtual_dataset(name, layout, fillvalue)

    def __getitem__(self, name: Any) -> Any:
        if not isinstance(name, h5py.Reference):
            return _open(self._locate(name))
        oid, _ = references.target_of(name)
        with self._session.lock:
            header = self._session.workspace.pending.find(oid)
            if header is None or not (header.links or oid in self._session.handles):
                raise KeyError("the reference's object has been deleted")
            return open_object(self._session, oid)

    def get(
        self,
        name: Any,
        default: Any = None,
        getclass: bool = False,
        getlink: bool = False,
        elink_mode: str | None = None,
        elink_locking: Any = None,
        elink_swmr: bool | None = None,
    ) -> Any:
        if elink_mode not in (None, "r", "r+" if self._session.writable else None):
            raise ValueError(f"cannot follow external links in mode {elink_mode!r} from this file")
        if (
            self._session.swmr
            and self._session.writable
            and (elink_mode == "r" or elink_swmr is False)
        ):
            raise ValueError("a writer in SWMR mode follows external links in that mode alone")
        try:
            if getlink:
                found = _link_object(self._link(name)[2])
            elif elink_mode:
                found = _open(locate(self._location, to_bytes(name), elink_mode == "r+"))
            else:
                found = self[name]
        except KeyError:
            return default
        if elink_swmr is not None and not getlink and found._session is not self._session:
            found._session.swmr = elink_swmr
        return type(found) if getclass else found

    def __setitem__(self, name: Name, value: Any) -> None:
        with self._session.lock:
            if (path := to_bytes(name)) in self:
                raise _NameTaken(f"cannot create {quoted(path)}: the name already exists")
            if isinstance(value, np.dtype):
                codec, _ = type_for(value, self._session)
                properties = Properties("datatype", type=codec.description)
                self._change_at(name, lambda parent, last: linking.create(parent, last, properties))
            elif isinstance(value, Object):
                linking.add_link(
                    self._location, path, LinkRecord("hard", value._oid), value._session
                )
            elif isinstance(value, h5py.SoftLink):
                linking.add_link(self._location, path, LinkRecord("soft", to_bytes(value.path)))
            elif isinstance(value, h5py.ExternalLink):
                link = LinkRecord("external", to_bytes(value.path), os.fsencode(value.filename))
                linking.add_link(self._location, path, link)
            else:
                self._create_dataset(name, creation.plan(self._session, None, None, value, {}))

    def __delitem__(self, name: Name) -> None:
        parent, last, _ = self._link(name)
        if not parent.session.writable:
            raise KeyError(
                f"cannot delete {name!r}: {parent.session.path} is open for reading only"
            )
        parent.session.apply(ops.RemoveLink(parent.oid, last))

    def __contains__(self, name: object) -> bool:
        try:
            return bool(self) and bool(self._link(name))
        except KeyError:
            return False

    def __len__(self) -> int:
        with self._session.lock:
            return self._session.workspace.pending.header(self._oid).members

    def __iter__(self) -> Iterator[Any]:
        with self._session.lock:
            view = self._session.workspace.pending
            tracked = view.header(self._oid).properties.link_order
            return map(to_text, view.names(LINKS, self._oid, tracked))

    def __reversed__(self) -> Iterator[Any]:
        return iter(list(self)[::-1])

    def keys(self) -> GroupKeys:
        return GroupKeys(self)

    def values(self) -> GroupValues:
        return GroupValues(self)

    def items(self) -> GroupItems:
        return GroupItems(self)

    def move(self, source: Name, dest: Name) -> None:
        if source == dest:
            return
        with self._session.lock:
            absolute = posixpath.join(to_bytes(self.name or "/"), to_bytes(dest))
            linking.move(self._location, to_bytes(source), to_bytes(dest), absolute)

    def copy(
        self,
        source: Any,
        dest: Any,
        name: Name | None = None,
        shallow: bool = False,
        expand_soft: bool = False,
        expand_external: bool = False,
        expand_refs: bool = False,
        without_attrs: bool = False,
    ) -> None:
        """Within one open file, the copy shares its stored values with the original."""
        if isinstance(source, h5py.HLObject) or isinstance(dest, h5py.HLObject):
            raise NotImplementedError(
                "to copy from or to an HDF5 file, use `crail h5 import|export`"
            )
        original = source if isinstance(source, Object) else self[source]
        if isinstance(dest, Group):
            path = split(to_bytes(original.name or ""))[1] if name is None else to_bytes(name)
        elif isinstance(dest, Object):
            raise TypeError("the destination is a path or a group")
        else:
            dest, path = self, to_bytes(dest)
        options = CopyOptions(shallow, expand_soft, expand_external, expand_refs, without_attrs)
        start = ObjectLocation(original._session, original._oid, None)
        with dest._session.lock:
            linking.change_at(
                dest._location, path, lambda parent, last: Copier(parent, last, options).copy(start)
            )

    def visit(self, func: Callable[[Any], Any]) -> Any:
        return self._visit(lambda path, _: func(path), every_link=False)

    def visititems(self, func: Callable[[Any, Any], Any]) -> Any:
        return self._visit(lambda path, _: func(path, self[path]), every_link=False)

    def visit_links(self, func: Callable[[Any], Any]) -> Any:
        return self._visit(lambda path, _: func(path), every_link=True)

    def visititems_links(self, func: Callable[[Any, Any], Any]) -> Any:
        return self._visit(lambda path, link: func(path, _link_object(link)), every_link=True)

    def __repr__(self) -> str:
        if not self:
            return "<Closed HDF5 group>"
        name = "(anonymous)" if self.name is None else f'"{self.name}"'
        return f"<HDF5 group {name} ({len(self)} members)>"

    def _ipython_key_completions_(self) -> list[Any]:
        return list(self)

    @property
    def _location(self) -> ObjectLocation:
        return ObjectLocation(self._session, self._oid, self._path)

    def _locate(self, name: object) -> ObjectLocation:
        if not (path := to_bytes(name)):
            raise KeyError("the name is empty")
        return locate(self._location, path)

    def _link(self, name: object) -> tuple[ObjectLocation, bytes, LinkRecord]:
        return find_link(self._location, to_bytes(name))

    def _change_at(
        self,
        name: Name | None,
        make: Callable[[ObjectLocation, bytes | None], T],
        attribute_order: Tracking = 0,
    ) -> T:
        with self._session.lock:
            if name is None:
                return self._session.change(lambda: make(self._location, None))
            return linking.change_at(self._location, to_bytes(name), make, attribute_order)

    def _create_group(
        self, name: Name | None, properties: Properties, implicit: bool = False
    ) -> "Group":
        def make(parent: ObjectLocation, last: bytes | None) -> Any:
            return open_object(*linking.create(parent, last, properties, implicit=implicit))

        group: Group = self._change_at(name, make, properties.attribute_order)
        return group

    def _create_dataset(
        self, name: Name | None, plan: creation.DatasetPlan, require_parent: bool = False
    ) -> Dataset:
        """With `require_parent`, the dataset's group is made or checked as by `require_group`."""

        def make(parent: ObjectLocation, last: bytes | None) -> Dataset:
            location = linking.create(parent, last, plan.properties, plan.shape)
            dataset: Dataset = open_object(*location)
            if plan.values is not None:
                parent.session.workspace.write(dataset._array, dataset._select(()), plan.values)
            return dataset

        if require_parent and name and b"/" in (path := to_bytes(name)):
            parents, own_name = split(path)
            if parents not in self:
                group = _new_group(None)

                def make_with_group(above: ObjectLocation, last: bytes | None) -> Dataset:
                    return make(linking.create(above, last, group, implicit=True), own_name)

                return self._change_at(parents, make_with_group, group.attribute_order)
            self.require_group(parents)
        return self._change_at(name, make)

    def _visit(self, func: Callable[[Any, LinkRecord], Any], every_link: bool) -> Any:
        with self._session.lock:
            links = self._session.workspace.pending.walk(self._oid)
            if self._session.writable:
                # List them first: `func` may commit, and then this version may be collected.
                links = iter(list(links))
        for path, link, new in links:
            if (new or every_link) and (result := func(to_text(path), link)) is not None:
                return result
        return None


def _new_group(track_order: bool | None, track_times: bool = False) -> Properties:
    order = creation.tracking(track_order)
    return Properties("group", order, order, bool(track_times))


def _open(location: ObjectLocation) -> Any:
    with location.session.lock:
        return open_object(*location)


def _link_object(link: LinkRecord) -> Any:
    if link.kind == "soft":
        return h5py.SoftLink(to_text(link.target))
    if link.kind == "external":
        return h5py.ExternalLink(os.fsdecode(link.file), to_text(link.target))
    return h5py.HardLink()
