"""The ObjectServer: it commits, names and collects the versions of HDF5 containers."""
