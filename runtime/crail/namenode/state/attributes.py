"""The attributes of files and directories: a few named values, which are kept packed."""

import errno

from crail.namenode.state.core import State
from crail.namenode.state.nodes import Node
from crail.wire import limits
from crail.wire.errors import path_error
from crail.wire.framing import decode, encode
from crail.wire.records import AttrChanges


def of(state: State, node: Node) -> dict[str, bytes]:
    packed = state.names.attrs.get(node.inode)
    return decode(packed) if packed else {}


def changed(state: State, path: str, node: Node | None, changes: AttrChanges) -> bytes:
    """A node's attributes with `changes`, packed. A value of None removes one."""
    merged = (of(state, node) if node else {}) | dict(changes)
    attrs = {key: value for key, value in sorted(merged.items()) if value is not None}
    size = sum(len(key.encode()) + len(value) for key, value in attrs.items())
    if size > limits.ATTRS_BYTES:
        cause = f"attrs may take {limits.ATTRS_BYTES} bytes in all, and these would take {size}"
        raise path_error(errno.E2BIG, path, f"{cause}; keep large values in files")
    return encode(attrs) if attrs else b""
