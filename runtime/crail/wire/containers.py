"""How HDF5 containers and zarr stores are told from other directories, without their libraries."""

HEAD, NODES, DATA = "head", "nodes", "data"
# The first bytes of the head.
MAGIC = b"crail-h5"

# The directory of a zarr array or group has one of these files.
ZARR_MARKERS = "zarr.json", ".zarray", ".zgroup"
