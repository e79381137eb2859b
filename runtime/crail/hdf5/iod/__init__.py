"""The HDF5 object model that clients and ObjectServers share. It does no I/O."""

import importlib.util

for _module in "numpy", "h5py":
    if importlib.util.find_spec(_module) is None:
        raise ImportError(f"HDF5 support needs {_module}: pip install 'crail-operator[hdf5]'")
