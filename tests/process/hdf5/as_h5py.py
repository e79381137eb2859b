"""A pytest plugin under which h5py's own tests get crail.h5 when they ask for h5py."""

import h5py

from crail import h5

SWAPPED = (
    "File",
    "Group",
    "Dataset",
    "Datatype",
    "AttributeManager",
    "Reference",
    "RegionReference",
    "VirtualSource",
)


class _H5py:
    """Stands in for the package in the test modules. crail.h5 itself keeps the real one."""

    def __getattr__(self, name):
        return getattr(h5 if name in SWAPPED else h5py, name)


def pytest_collection_modifyitems(items):
    from h5py.tests import common, conftest

    for module in {common, conftest, *(item.module for item in items)}:
        for alias in "h5py", "h5":
            if getattr(module, alias, None) is h5py:
                setattr(module, alias, _H5py())
        for name in SWAPPED:
            if hasattr(module, name):
                setattr(module, name, getattr(h5, name))
