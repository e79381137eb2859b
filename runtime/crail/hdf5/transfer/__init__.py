"""Import from and export to HDF5 files, and listings."""
