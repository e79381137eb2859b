"""The attributes of all nodes. They are kept packed, and only for the nodes that have any."""

from crail.namenode.state import sizes
from crail.namenode.state.clock import Footprint
from crail.namenode.state.table import ShardedTable
from crail.wire.attrs import TIMES
from crail.wire.framing import decode, encode

_PACKED_TIMES = encode(TIMES)


class AttrTable(ShardedTable[bytes]):
    """By inode."""

    def __init__(self, footprint: Footprint) -> None:
        super().__init__()
        self._footprint = footprint

    def replace(self, inode: int, attrs: bytes) -> bytes:
        """Returns those that the node had. Empty bytes stand for none."""
        old = self.get(inode) or b""
        if attrs:
            self[inode] = attrs
        elif old:
            del self[inode]
        more, longer = bool(attrs) - bool(old), len(attrs) - len(old)
        self._footprint.memory += more * sizes.ATTRS + longer
        self._footprint.snapshot += more * sizes.ATTRS_SNAPSHOT + longer
        return old

    def has_times(self, inode: int) -> bool:
        """Whether a mount has set the node's times, which hold only until it next changes."""
        packed = self.get(inode) or b""
        return _PACKED_TIMES in packed and TIMES in decode(packed)

    def drop_times(self, inode: int) -> None:
        if self.has_times(inode):
            attrs = decode(self[inode])
            del attrs[TIMES]
            self.replace(inode, encode(attrs) if attrs else b"")
