"""How an HDF5 container is told from any other directory, even without the `hdf5` extra."""

HEAD, NODES, DATA = "head", "nodes", "data"
# The first bytes of the head.
MAGIC = b"crail-h5"
