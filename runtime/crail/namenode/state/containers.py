"""Recognises the directory of an HDF5 container or a zarr store, which must not be taken apart.

It goes by what the directory holds and not by a mark, so that it also knows a container that an
earlier release stored, or that any tool has copied in.
"""

from crail.namenode.state.nodes import Directory, File
from crail.wire.containers import HEAD, MAGIC, NODES, ZARR_MARKERS


def is_container(directory: Directory) -> bool:
    return _is_hdf5(directory) or any(directory.entries.get(it) is not None for it in ZARR_MARKERS)


def is_marker(name: str, first_bytes: bytes) -> bool:
    """Whether such a file would make its directory one."""
    return name in ZARR_MARKERS or (name == HEAD and first_bytes.startswith(MAGIC))


def _is_hdf5(directory: Directory) -> bool:
    head = directory.entries.get(HEAD)
    if not isinstance(head, File):
        return False
    if head.blocks and not head.head:
        # The NameNode cannot see the first bytes of a head that lies on DataNodes.
        return isinstance(directory.entries.get(NODES), Directory)
    return head.head.startswith(MAGIC)
