"""Transactional HDF5 in the store. `crail.h5` has the public names.

Everything here needs the `hdf5` extra. Checking for it in this one place gives the library, the
commands and the ObjectServer the same message.
"""

import importlib.util

for _module in "numpy", "h5py":
    if importlib.util.find_spec(_module) is None:
        raise ImportError(
            f"HDF5 support needs {_module}: pip install '.[hdf5]' in Crail's checkout"
        )
