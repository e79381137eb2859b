"""Recognises the directory of an HDF5 container, whose own ttl must not take it apart.

It goes by what the directory holds and not by a mark, so that it also knows a container that an
earlier release stored, or that any tool has copied in.
"""

from crail.namenode.state.nodes import Directory, File
from crail.wire.containers import HEAD, MAGIC, NODES


def is_container(directory: Directory) -> bool:
    head = directory.entries.get(HEAD)
    if not isinstance(head, File):
        return False
    if head.blocks and not head.head:
        # The NameNode cannot see the first bytes of a head that lies on DataNodes.
        return isinstance(directory.entries.get(NODES), Directory)
    return head.head.startswith(MAGIC)
