"""Transactional HDF5 in the store, with h5py's high-level API.

from crail import h5

with h5.File("/sim/run.h5", "a") as f, f.transaction():
    f["step/0"] = [1.0, 2.0, 3.0]
"""

# This comes before h5py, because `crail.hdf5` says how to install the extra if it is missing.
from crail.hdf5.iod.conflicts import ConflictError  # isort: split

import h5py as _h5py
from h5py import (
    UNLIMITED,
    Empty,
    ExternalLink,
    HardLink,
    MultiBlockSlice,
    SoftLink,
    VirtualLayout,
    check_dtype,
    check_enum_dtype,
    check_opaque_dtype,
    check_ref_dtype,
    check_string_dtype,
    check_vlen_dtype,
    enum_dtype,
    get_config,
    opaque_dtype,
    ref_dtype,
    regionref_dtype,
    special_dtype,
    string_dtype,
    vlen_dtype,
)

from crail.hdf5.api.attributes import AttributeManager
from crail.hdf5.api.commits import TransactionAborted
from crail.hdf5.api.dataset import Dataset
from crail.hdf5.api.file import File
from crail.hdf5.api.group import Group
from crail.hdf5.api.handles import Unsupported as _Unsupported
from crail.hdf5.api.objects import Datatype
from crail.hdf5.api.values.references import Reference, RegionReference
from crail.hdf5.api.virtual_layouts import VirtualSource

__all__ = [
    "UNLIMITED",
    "AttributeManager",
    "ConflictError",
    "Dataset",
    "Datatype",
    "Empty",
    "ExternalLink",
    "File",
    "Group",
    "HardLink",
    "MultiBlockSlice",
    "Reference",
    "RegionReference",
    "SoftLink",
    "TransactionAborted",
    "VirtualLayout",
    "VirtualSource",
    "check_dtype",
    "check_enum_dtype",
    "check_opaque_dtype",
    "check_ref_dtype",
    "check_string_dtype",
    "check_vlen_dtype",
    "enum_dtype",
    "get_config",
    "opaque_dtype",
    "ref_dtype",
    "regionref_dtype",
    "special_dtype",
    "string_dtype",
    "vlen_dtype",
]


def __getattr__(name: str) -> object:
    if not name.startswith("_") and hasattr(_h5py, name):
        raise _Unsupported(f"h5py.{name} is not supported by crail.h5")
    raise AttributeError(f"module 'crail.h5' has no attribute {name!r}")
