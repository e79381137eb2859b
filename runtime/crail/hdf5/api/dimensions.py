"""Dimension scales and labels. They are kept in the attributes that HDF5's specification names."""

from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from crail.hdf5.api.attributes import setting
from crail.hdf5.api.names import to_bytes, to_text
from crail.hdf5.api.objects import Object
from crail.hdf5.api.values import cells, typeids
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod import types

_SCALES, _REFERENCES, _LABELS = "DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS"
_CLASS = b"DIMENSION_SCALE"
_REFERENCE_DTYPE = np.dtype([("dataset", h5py.ref_dtype), ("dimension", "<u4")], align=True)


class Dimension:
    def __init__(self, dataset: Object, rank: int, axis: int) -> None:
        self._dataset = dataset
        self._rank = rank
        self._axis = axis

    @property
    def label(self) -> Any:
        labels = self._dataset.attrs.get(_LABELS)
        return "" if labels is None else _text(labels[self._axis])

    @label.setter
    def label(self, label: str | bytes) -> None:
        labels = [to_bytes(dimension.label) for dimension in Dimensions(self._dataset, self._rank)]
        labels[self._axis] = to_bytes(label)
        self._dataset.attrs[_LABELS] = labels

    def attach_scale(self, scale: Object) -> None:
        dataset = self._dataset
        if scale.id.session.identity != dataset.id.session.identity:
            raise ValueError("a scale must be in its dataset's container")
        if scale == dataset or is_scale(dataset) or _SCALES in scale.attrs:
            raise RuntimeError("a dimension scale cannot have scales of its own")
        with dataset.id.session.lock:
            scales = self._all_scales()
            if scale.ref not in scales[self._axis]:
                making = [] if is_scale(scale) else making_scale(scale, "")
                scales[self._axis].append(scale.ref)
                users = [*_attached_to(scale), (dataset.ref, self._axis)]
                dataset.id.session.apply_all([*making, *self._storing(scales, scale, users)])

    def detach_scale(self, scale: Object) -> None:
        with self._dataset.id.session.lock:
            scales = self._all_scales()
            if scale.ref not in scales[self._axis]:
                raise RuntimeError(f"{scale.name!r} is not a scale of dimension {self._axis}")
            scales[self._axis].remove(scale.ref)
            own = self._dataset.ref, self._axis
            users = [user for user in _attached_to(scale) if user != own]
            self._dataset.id.session.apply_all(self._storing(scales, scale, users))

    def values(self) -> list[Any]:
        file = self._dataset.file
        return [file[reference] for reference in self._all_scales()[self._axis]]

    def items(self) -> list[tuple[Any, Any]]:
        return [(_text(scale.attrs.get("NAME", b"")), scale) for scale in self.values()]

    def keys(self) -> list[Any]:
        return [name for name, _ in self.items()]

    def __getitem__(self, item: int | str) -> Any:
        if isinstance(item, int):
            return self.values()[item]
        named = dict(reversed(self.items()))
        return named[to_text(to_bytes(item))]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._all_scales()[self._axis])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dimension) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._dataset, self._axis))

    def __repr__(self) -> str:
        if not self._dataset:
            return "<Dimension of closed HDF5 dataset>"
        return f'<"{self.label}" dimension {self._axis} of HDF5 dataset {self._dataset.name!r}>'

    def _all_scales(self) -> list[list[Any]]:
        return [list(own) for own in self._dataset.attrs.get(_SCALES, [()] * self._rank)]

    def _storing(
        self, scales: list[list[Any]], scale: Object, users: list[Any]
    ) -> Iterator[ops.Operation]:
        lists = cells.objects([cells.objects(own) for own in scales])
        for owner, name, value, is_needed in (
            (self._dataset, _SCALES, lists.view(h5py.vlen_dtype(h5py.ref_dtype)), any(scales)),
            (scale, _REFERENCES, np.array(users, _REFERENCE_DTYPE), bool(users)),
        ):
            if is_needed:
                yield setting(owner.id, name, value)
            elif name in owner.attrs:
                yield ops.RemoveAttribute(owner.id.oid, to_bytes(name))


class Dimensions(Sequence[Dimension]):
    def __init__(self, dataset: Object, rank: int) -> None:
        self._dataset = dataset
        self._rank = rank

    def __getitem__(self, axis: Any) -> Any:
        return Dimension(self._dataset, self._rank, range(len(self))[axis])

    def __len__(self) -> int:
        return self._rank

    def __repr__(self) -> str:
        if not self._dataset:
            return "<Dimensions of closed HDF5 dataset>"
        return f"<Dimensions of HDF5 dataset {self._dataset.name!r}>"


def is_scale(dataset: Object) -> bool:
    found = dataset.attrs.get("CLASS")
    return isinstance(found, bytes) and found == _CLASS


def making_scale(dataset: Object, name: str | bytes) -> list[ops.Operation]:
    """Returns the operations that turn a dataset into a scale."""
    operations: list[ops.Operation] = []
    for key, text in ("CLASS", _CLASS), ("NAME", to_bytes(name)):
        terminated = typeids.build(types.String(len(text) + 1, utf8=False, pad=0))
        operations.append(setting(dataset.id, key, text, dtype=terminated))
    return operations


def _attached_to(scale: Object) -> list[Any]:
    return [(reference, int(axis)) for reference, axis in scale.attrs.get(_REFERENCES, ())]


def _text(value: str | bytes) -> Any:
    return value if isinstance(value, str) else to_text(bytes(value))
