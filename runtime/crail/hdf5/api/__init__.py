"""h5py's high-level API, on containers in the store."""
