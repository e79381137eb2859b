"""How a container's versions lie in the store. docs/hdf5.md describes the format."""
