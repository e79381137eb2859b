"""What the parts of the state take, in bytes. tests/process/test_memory.py measures them.

The figures are those of CPython's objects, with the allocator's rounding, and with a share of the
tables that they are in.
"""

NODE_SNAPSHOT = 80
ATTRS_SNAPSHOT, LEASE_SNAPSHOT = 20, 30

# Beside the bytes of a name, of a value, of a packed block, or of packed attributes.
FILE, DIRECTORY = 320, 760
VALUE, BLOCK_LIST = 55, 75
BLOCK, LEASED_BLOCK, ATTRS = 42, 120, 90
# Two indexes. Files often share one policy, but not if each has another ttl: this lies between.
FILE_TTL = 190
DIRECTORY_TTL = 60
NUMBER = 32
# Beside the bytes of its key and version.
ORIGIN, ORIGIN_SNAPSHOT = 125, 56
# With its indexes and its place in the leader's queue, and beside the bytes of its texts.
PENDING_KEY, PENDING_KEY_SNAPSHOT = 700, 140
LEASE, OUTCOME = 1050, 380
KEPT_VERSION, HOLD = 480, 200
PIN, RECENCY = 120, 150
FREE_RUN, RECLAIM, LAYOUT = 280, 200, 220

# What msgpack takes for a number, by its first byte.
_NUMBER_BYTES = {0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9}


def block_bytes(packed: bytes) -> int:
    """The most that a block takes in a record, wherever in its file it starts."""
    return len(packed) - _NUMBER_BYTES.get(packed[1], 1) + 12


def utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def text_memory(text: str) -> int:
    """Every character takes the room of the widest, and a text that is sent keeps its UTF-8 too."""
    if text.isascii():
        return len(text)
    widest = ord(max(text))
    width = 1 if widest < 1 << 8 else 2 if widest < 1 << 16 else 4
    return 32 + len(text) * width + len(text.encode()) // 2
