"""Transactional HDF5 in the store. `crail.h5` has the public names."""
