"""The attributes of files and directories: a few named values, which are kept packed."""

from crail.namenode.state.core import State
from crail.namenode.state.nodes import Node
from crail.wire.attrs import check_attrs_size
from crail.wire.framing import decode, encode
from crail.wire.records import AttrChanges


def of(state: State, node: Node) -> dict[str, bytes]:
    packed = state.names.attrs.get(node.inode)
    return decode(packed) if packed else {}


def changed(state: State, path: str, node: Node | None, changes: AttrChanges) -> bytes:
    """A node's attributes with `changes`, packed. A value of None removes one."""
    merged = (of(state, node) if node else {}) | dict(changes)
    attrs = {key: value for key, value in sorted(merged.items()) if value is not None}
    check_attrs_size(path, attrs.items())
    return encode(attrs) if attrs else b""
