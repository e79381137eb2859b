#!/usr/bin/env python3
"""Compare two HDF5 files strictly. Exit 0: equal; 1: they differ; 2: one is unreadable.

Not compared: addresses, times, format version, user block, compact versus contiguous
layout, which chunks are allocated, compound padding bytes and NaN payloads.
Soft and external links are compared as text and never followed.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5l, h5o, h5r, h5s, h5t, h5z

Facts = dict[str, Any]
NUMBER = ("order", "precision", "offset", "pad")
TYPE_PROPERTIES = {
    h5t.TypeIntegerID: (*NUMBER, "sign"),
    h5t.TypeFloatID: (*NUMBER, "fields", "ebias", "norm", "inpad"),
    h5t.TypeBitfieldID: ("order",),
    h5t.TypeStringID: ("cset", "strpad"),
    h5t.TypeOpaqueID: ("tag",),
    h5t.TypeArrayID: ("array_dims",),
}


class Elements(NamedTuple):
    """Fixed-size values as bytes, so that 0.0 and -0.0 differ and NaN equals NaN."""

    dtype: np.dtype[Any]
    data: bytes


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def type_facts(kind: h5t.TypeID) -> Facts:
    """Spell a type out in full: H5Tequal ignores member order and vlen string encoding."""
    facts: Facts = {"class": type(kind).__name__, "size": kind.get_size()}
    for name in TYPE_PROPERTIES.get(type(kind), ()):
        facts[name] = getattr(kind, f"get_{name}")()
    if isinstance(kind, h5t.TypeStringID):
        facts["variable"] = kind.is_variable_str()
    elif isinstance(kind, h5t.TypeReferenceID):
        facts["region"] = kind == h5t.STD_REF_DSETREG
    elif isinstance(kind, h5t.TypeCompoundID):
        facts["members"] = [
            {
                "name": kind.get_member_name(i),
                "offset": kind.get_member_offset(i),
                "type": type_facts(kind.get_member_type(i)),
            }
            for i in range(kind.get_nmembers())
        ]
    elif isinstance(kind, h5t.TypeEnumID):
        facts["members"] = {
            text(kind.get_member_name(i)): kind.get_member_value(i)
            for i in range(kind.get_nmembers())
        }
    if isinstance(kind, (h5t.TypeEnumID, h5t.TypeArrayID, h5t.TypeVlenID)):
        facts["base"] = type_facts(kind.get_super())
    return facts


def filter_facts(code: int, flags: int, settings: tuple[int, ...]) -> Facts:
    if code == h5z.FILTER_SCALEOFFSET:  # the rest is derived and partly uninitialised
        settings = settings[:2]
    return {"id": code, "flags": flags, "settings": settings}


def mapping_facts(dataset: h5py.Dataset) -> list[Any]:
    def selected(space: h5s.SpaceID) -> Any:
        if space.get_select_type() == h5s.SEL_ALL:
            return "all"
        if space.is_regular_hyperslab():
            return space.get_regular_hyperslab()
        return space.get_select_hyper_blocklist().tolist()

    return [
        (selected(v), file, name, selected(s)) for v, file, name, s in dataset.virtual_sources()
    ]


class Survey:
    """The facts of one file, keyed by each object's first path, breadth first by name."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.paths: dict[int, str] = {}
        self.found: list[tuple[str, Any]] = []
        self.links: dict[str, Facts] = {}
        self.path(file["/"].id, "/")
        for path, item in self.found:
            if isinstance(item, h5py.h5g.GroupID):
                self.links[path] = self.group(path, item)
        self.facts = {path: self.describe(path, item) for path, item in self.found}

    def path(self, item: Any, new: str | None = None) -> str:
        """Name an object; one not seen before joins the end of the survey."""
        address = h5o.get_info(item).addr
        if address not in self.paths:
            self.paths[address] = new or f"<unlinked {len(self.paths)}>"
            self.found.append((self.paths[address], item))
        return self.paths[address]

    def group(self, path: str, group: h5py.h5g.GroupID) -> Facts:
        infos = {name: group.links.get_info(name) for name in sorted(group)}
        facts: Facts = {"link order": None}
        if group.get_create_plist().get_link_creation_order():
            facts["link order"] = sorted(infos, key=lambda name: infos[name].corder)
        for name, info in infos.items():
            if info.type == h5l.TYPE_HARD:
                link = "hard", self.path(h5o.open(group, name), f"{path.rstrip('/')}/{text(name)}")
            else:
                kind = "soft" if info.type == h5l.TYPE_SOFT else "external"
                link = kind, group.links.get_val(name)
            facts[f"link {text(name)!r}"] = link
        return facts

    def describe(self, path: str, item: Any) -> Facts:
        owner: h5py.HLObject
        if isinstance(item, h5d.DatasetID):
            owner = h5py.Dataset(item)
            plist = item.get_create_plist()
            state = plist.fill_value_defined()
            fill = owner.fillvalue if state == h5d.FILL_VALUE_USER_DEFINED else None
            facts = self.array(item, owner, ()) | {
                "kind": "dataset",
                "chunks": owner.chunks,
                "filters": [
                    filter_facts(*plist.get_filter(i)[:3]) for i in range(plist.get_nfilters())
                ],
                "mappings": owner.is_virtual and mapping_facts(owner),
                "fill state": state,
                "fill": self.value(fill),
            }
        elif isinstance(item, h5t.TypeID):
            owner, facts = h5py.Datatype(item), {"kind": "datatype", "type": type_facts(item)}
        else:
            owner = h5py.Group(item)
            facts = {"kind": "group"} | (self.links.get(path) or self.group(path, item))
        names: list[bytes] = []
        h5a.iterate(item, names.append)
        facts["attribute order"] = None
        if item.get_create_plist().get_attr_creation_order():
            facts["attribute order"] = sorted(names, key=lambda n: h5a.get_info(item, n).corder)
        for name in sorted(names):
            facts[f"attribute {text(name)!r}"] = self.array(h5a.open(item, name), owner.attrs, name)
        return facts

    def array(self, item: Any, source: Any, key: Any) -> Facts:
        """Describe a dataset or an attribute, whose values are `source[key]`."""
        kind, space = item.get_type(), item.get_space()
        facts: Facts = {
            "type": type_facts(kind),
            "shape": space.shape,
            "maxshape": space.get_simple_extent_dims(True),
            "committed type": self.path(kind) if kind.committed() else None,
        }
        if space.shape is None or 0 in space.shape:
            return facts
        if not isinstance(kind, (h5t.TypeOpaqueID, h5t.TypeBitfieldID)):
            return facts | {"values": self.value(source[key])}
        raw = np.zeros(space.shape, f"V{kind.get_size()}")
        item.read(*([h5s.ALL] * 2 if isinstance(item, h5d.DatasetID) else []), raw, mtype=kind)
        return facts | {"values": self.value(raw)}

    def value(self, value: Any) -> Any:
        if isinstance(value, h5py.Reference):
            return self.reference(value)
        if not isinstance(value, (np.ndarray, np.generic)):
            return value
        array: Any = np.asarray(value)
        if array.dtype.names:
            return {name: self.value(array[name]) for name in array.dtype.names}
        if array.dtype.hasobject:
            return [self.value(element) for element in array.flat]
        if array.dtype.kind == "c":
            return {"real": self.value(array.real), "imag": self.value(array.imag)}
        if array.dtype.kind == "f":
            if array.itemsize > 8:  # long doubles carry padding bytes
                return [repr(element) for element in array.flat]
            array = np.where(np.isnan(array), array.dtype.type("nan"), array)
        return Elements(array.dtype, array.tobytes())

    def reference(self, reference: h5py.Reference) -> Any:
        if not reference:
            return None
        try:
            target = self.path(h5r.dereference(reference, self.file.id))
        except (KeyError, ValueError):
            return "<dangling>"
        if not isinstance(reference, h5py.RegionReference):
            return target
        space = h5r.get_region(reference, self.file.id)
        kind = space.get_select_type()
        if kind == h5s.SEL_POINTS:
            return target, "points", space.get_select_elem_pointlist().tolist()
        if kind == h5s.SEL_HYPERSLABS:
            return target, "blocks", sorted(space.get_select_hyper_blocklist().tolist())
        return target, "all" if kind == h5s.SEL_ALL else "none"


def differences(a: Any, b: Any, where: str = "") -> Iterator[str]:
    """Yield a line for each differing fact; in a sequence, only for the first element."""
    if a == b:
        return
    if isinstance(a, dict) and isinstance(b, dict):
        for key in sorted(a.keys() | b.keys()):
            if key in a and key in b:
                yield from differences(a[key], b[key], f"{where} {key}")
            else:
                yield f"{where} {key}: only in {'A' if key in a else 'B'}"
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        i = next(i for i in range(len(a)) if a[i] != b[i])
        yield from differences(a[i], b[i], f"{where}[{i}]")
    elif isinstance(a, Elements) and isinstance(b, Elements):
        x, y = np.frombuffer(a.data, a.dtype), np.frombuffer(b.data, b.dtype)
        if x.dtype == y.dtype and x.size == y.size:
            i = int(np.argmax(x.view("u1") != y.view("u1"))) // x.itemsize
            yield f"{where}[{i}]: {x[i]!r} != {y[i]!r}"
        else:
            yield f"{where}: {x.size} of {x.dtype} != {y.size} of {y.dtype}"
    else:
        yield f"{where}: {a!r:.120} != {b!r:.120}"


def compare(first: str, second: str) -> list[str]:
    with h5py.File(first, "r") as a, h5py.File(second, "r") as b:
        return [line.lstrip() for line in differences(Survey(a).facts, Survey(b).facts)]


def main(arguments: list[str]) -> int:
    if len(arguments) != 2:
        print("usage: h5same.py A.h5 B.h5", file=sys.stderr)
        return 2
    try:
        lines = compare(*arguments)
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        print(f"cannot compare: {error}", file=sys.stderr)
        return 2
    for line in lines:
        print(line.encode("utf-8", "backslashreplace").decode())
    return 1 if lines else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
