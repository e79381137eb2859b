"""Turns h5py's `VirtualLayout` into a dataset's properties, and describes its sources again."""

import contextlib
import os
import secrets
from typing import Any, NamedTuple

import h5py
from h5py import h5d, h5s, h5t

from crail.hdf5.api import creation
from crail.hdf5.api.objects import Object
from crail.hdf5.api.session import ContainerSession
from crail.hdf5.api.values import layouts, mappings
from crail.wire.paths import normalize


class VirtualSource(h5py.VirtualSource):  # type: ignore[misc]
    """h5py's class, which here also takes a dataset of a container."""

    def __init__(
        self,
        path_or_dataset: Any,
        name: str | None = None,
        shape: Any = None,
        dtype: Any = None,
        maxshape: Any = None,
    ) -> None:
        given: Any = path_or_dataset
        if not isinstance(path_or_dataset, Object):
            super().__init__(given, name, shape, dtype, maxshape)
        elif given._kind != "dataset" or given.name is None:
            raise TypeError(f"a source is a dataset that has a name, not {given!r}")
        elif any(argument is not None for argument in (name, shape, dtype, maxshape)):
            raise TypeError("a source that is given as a dataset takes no other argument")
        else:
            super().__init__(
                given.file.filename, given.name, given.shape, given.dtype, given.maxshape
            )


class VDSmap(NamedTuple):
    """One entry of `Dataset.virtual_sources`, as in h5py."""

    vspace: Any
    file_name: str
    dset_name: str
    src_space: Any


def plan(session: ContainerSession, given: Any, fillvalue: Any) -> creation.DatasetPlan:
    made = creation.plan(session, given.shape, given.dtype, None, {"fillvalue": fillvalue})
    limits = given.maxshape and tuple(h5s.UNLIMITED if n is None else n for n in given.maxshape)
    space = h5s.create_simple(made.shape, limits)
    # libhdf5 checks the mappings against the shape. It opens no source for that.
    with h5py.File(secrets.token_hex(8), "w", driver="core", backing_store=False) as scratch:
        h5d.create(scratch.id, None, h5t.STD_U8LE, space, dcpl=given.dcpl)
    found = [
        # As h5py does, name the own container ".", so that it can be renamed.
        each._replace(file=b".") if _names(each.file, session) else each
        for each in mappings.unpack(mappings.from_plist(given.dcpl))
    ]
    assert made.properties.layout
    layout = made.properties.layout._replace(
        maxshape=layouts.maxshape_of(space), virtual=mappings.pack(found)
    )
    return made._replace(properties=made.properties._replace(layout=layout))


def sources_of(packed: bytes) -> list[VDSmap]:
    if not packed:
        raise RuntimeError("this is not a virtual dataset")
    return [
        VDSmap(
            mappings.to_space(each.virtual),
            os.fsdecode(each.file),
            each.dataset.decode(errors="surrogateescape"),
            mappings.to_space(each.source),
        )
        for each in mappings.unpack(packed)
    ]


def _names(file: bytes, session: ContainerSession) -> bool:
    with contextlib.suppress(ValueError):
        return file.startswith(b"/") and normalize(os.fsdecode(file)) == session.path
    return False
