"""What the parts of the state take, in bytes. tests/process/test_memory.py holds them to the truth.

The figures are those of CPython's objects, with the allocator's rounding, and with a share of the
tables that they are in.
"""

from crail.namenode.state.nodes import File, Node

NODE_SNAPSHOT = 80
ATTRS_SNAPSHOT = 20

# Beside the bytes of a name, of a value, of a packed block, or of packed attributes.
_FILE, _DIRECTORY = 325, 760
_VALUE, _BLOCK_LIST = 55, 75
BLOCK, ATTRS = 50, 90
# Two indexes. Files often share one policy, but not if each has another ttl: this lies between.
_OWN_TTL = 170
_NUMBER = 32


def utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def node_memory(node: Node) -> int:
    """Without its blocks or attributes, or a directory's summary."""
    size = len(node.name) if node.name.isascii() else _wide_text(node.name)
    if not isinstance(node, File):
        return size + _DIRECTORY + (_OWN_TTL if node.policy.ttl else 0)
    size += _FILE
    if node.head:
        size += _VALUE + len(node.head)
    if node.blocks:
        size += _BLOCK_LIST
    if node.policy.ttl:
        size += _OWN_TTL
    # An append gives a file these two, which otherwise share one object with another field.
    return size + _NUMBER * ((node.id != node.inode) + (node.since != node.mtime))


def _wide_text(text: str) -> int:
    """Every character takes the room of the widest, and a text that is sent keeps its UTF-8 too."""
    widest = ord(max(text))
    width = 1 if widest < 1 << 8 else 2 if widest < 1 << 16 else 4
    return 32 + len(text) * width + len(text.encode()) // 2
