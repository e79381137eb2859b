"""Groups, with the API of h5py.Group."""

import contextlib
import os
import posixpath
from collections.abc import Callable, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from typing import Any

import h5py
import numpy as np

from crail.hdf5.api import creation, virtual_layouts
from crail.hdf5.api.copying import Copier, CopyOptions
from crail.hdf5.api.dataset import Dataset
from crail.hdf5.api.handles import open_object, type_for
from crail.hdf5.api.lowlevel import GroupID
from crail.hdf5.api.names import is_utf8, to_bytes, to_text
from crail.hdf5.api.objects import Object
from crail.hdf5.api.traversal import ObjectLocation, locate, make_parents, split
from crail.hdf5.api.values import references
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod.records import LINKS, ROOT, LinkRecord, Properties
from crail.hdf5.iod.view import names_in, quoted

Name = str | bytes


class _NameTaken(FileExistsError, ValueError):
    """For a name that exists h5py raises OSError or ValueError, depending on what is assigned."""


class Group(Object, MutableMapping[Any, Any]):
    _kind = "group"
    _id_class = GroupID

    def create_group(
        self, name: Name | None, track_order: bool | None = None, *, track_times: bool = False
    ) -> "Group":
        order = creation.tracking(track_order)
        return self._create_group(name, Properties("group", order, order, bool(track_times)))

    def require_group(self, name: Name) -> "Group":
        with self._session.lock:
            if name not in self:
                order = creation.tracking(None)
                return self._create_group(name, Properties("group", order, order), implicit=True)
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
            if name and b"/" in (path := to_bytes(name)):
                self.require_group(split(path)[0])
            dataset = self._create_dataset(name, plan)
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
            if name in self:
                raise _NameTaken(f"cannot create {quoted(to_bytes(name))}: the name already exists")
            if isinstance(value, np.dtype):
                codec, _ = type_for(value, self._session)
                self._create(name, Properties("datatype", type=codec.description))
            elif isinstance(value, Object):
                self._add_link(name, LinkRecord("hard", value._oid), within=value)
            elif isinstance(value, h5py.SoftLink):
                self._add_link(name, LinkRecord("soft", to_bytes(value.path)))
            elif isinstance(value, h5py.ExternalLink):
                file = os.fsencode(value.filename)
                self._add_link(name, LinkRecord("external", to_bytes(value.path), file))
            else:
                self._create_dataset(name, creation.plan(self._session, None, None, value, {}))

    def __delitem__(self, name: Name) -> None:
        parent, last, _ = self._link(name)
        if not parent.session.writable:
            raise KeyError(
                f"cannot delete {name!r}: {parent.session.path} is open for reading only"
            )
        with parent.session.lock:
            parent.session.writable_workspace().apply(ops.RemoveLink(parent.oid, last))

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

    def keys(self) -> "_Keys":
        return _Keys(self)

    def values(self) -> "_Values":
        return _Values(self)

    def items(self) -> "_Items":
        return _Items(self)

    def move(self, source: Name, dest: Name) -> None:
        if source == dest:
            return
        with self._session.lock:
            try:
                parent, last, link = self._link(source)
            except KeyError as error:
                raise ValueError(error.args[0]) from None
            if last == b".":
                raise ValueError(f"cannot move {source!r}, which names no link")
            if link.kind == "hard" and self._leads_through(dest, parent, last):
                raise ValueError(f"cannot move {source!r} into itself, to {dest!r}")
            self._add_link(dest, link, within=_open(parent))
            parent.session.writable_workspace().apply(ops.RemoveLink(parent.oid, last))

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
        with dest._session.lock:
            parent, last = make_parents(dest._location, path)
            start = ObjectLocation(original._session, original._oid, None)
            Copier(parent, last, options).copy(start)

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
        """Returns the group that holds a path's last link, that link's name, and the link."""
        parents, last = split(to_bytes(name))
        parent = self._location if parents == b"." else locate(self._location, parents)
        if last == b".":
            return parent, last, LinkRecord("hard", parent.oid)
        with parent.session.lock:
            link = parent.session.workspace.pending.link(parent.oid, last)
        if link is None:
            raise KeyError(f"{quoted(to_bytes(name))} does not exist")
        return parent, last, link

    def _leads_through(self, path: Name, group: ObjectLocation, name: bytes) -> bool:
        """Whether the route from the root to a path's parent follows the link `name` of `group`."""
        start = to_bytes(self.name or "/")
        here = ObjectLocation(self._session, ROOT, None)
        with contextlib.suppress(KeyError):
            for step in names_in(posixpath.join(start, to_bytes(path)))[:-1]:
                if (here.session, here.oid, step) == (group.session, group.oid, name):
                    return True
                here = locate(here, step)
        return False

    def _add_link(self, name: Name, link: LinkRecord, within: Object | None = None) -> None:
        parent, last = make_parents(self._location, to_bytes(name))
        origin = parent.session if within is None else within._session
        if origin.identity != parent.session.identity:
            raise OSError("a hard link cannot lead into another container; use h5py.ExternalLink")
        if not origin.writable and origin.version != parent.session.version:
            raise OSError("a hard link cannot lead into another version; use `copy`")
        with parent.session.lock:
            link = link._replace(utf8=is_utf8(last))
            parent.session.writable_workspace().apply(ops.AddLink(parent.oid, last, link))

    def _create_dataset(self, name: Name | None, plan: creation.DatasetPlan) -> Dataset:
        dataset: Dataset = self._create(name, plan.properties, plan.shape)
        if plan.values is not None:
            dataset._write_cells(dataset._select(()), plan.values)
        return dataset

    def _create_group(
        self, name: Name | None, properties: Properties, implicit: bool = False
    ) -> "Group":
        with self._session.lock:
            group: Group = self._create(name, properties, implicit=implicit)
            return group

    def _create(
        self, name: Name | None, properties: Properties, shape: Any = None, implicit: bool = False
    ) -> Any:
        if name is None:
            return open_object(
                self._session, self._session.create(self._oid, None, properties, shape)
            )
        order = properties.attribute_order if properties.kind == "group" else 0
        parent, last = make_parents(self._location, to_bytes(name), order)
        session = parent.session
        with session.lock:
            utf8 = is_utf8(last)
            oid = session.create(parent.oid, last, properties, shape, utf8=utf8, implicit=implicit)
            return open_object(session, oid, parent.child_path(last))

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


class _Keys(KeysView[Any]):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._group = group

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._group)

    def __repr__(self) -> str:
        return f"<KeysViewHDF5 {list(self)}>"


class _Values(ValuesView[Any]):
    """As in h5py, a link that leads nowhere gives None."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._group = group

    def __iter__(self) -> Iterator[Any]:
        return map(self._group.get, self._group)

    def __reversed__(self) -> Iterator[Any]:
        return map(self._group.get, reversed(self._group))

    def __contains__(self, value: object) -> bool:
        return any(value == own for own in self)


class _Items(ItemsView[Any, Any]):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._group = group

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((name, self._group.get(name)) for name in self._group)

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return ((name, self._group.get(name)) for name in reversed(self._group))

    def __contains__(self, item: Any) -> bool:
        name, value = item
        return name in self._group and bool(value == self._group.get(name))


def _open(location: ObjectLocation) -> Any:
    with location.session.lock:
        return open_object(*location)


def _link_object(link: LinkRecord) -> Any:
    if link.kind == "soft":
        return h5py.SoftLink(to_text(link.target))
    if link.kind == "external":
        return h5py.ExternalLink(os.fsdecode(link.file), to_text(link.target))
    return h5py.HardLink()
