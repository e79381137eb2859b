"""The files of a set of splits, and which part of which file each split is."""

import bisect
from array import array
from typing import NamedTuple

import xxhash

from crail.wire.framing import decode, encode
from crail.wire.splits import CUT

_INPUT_BYTES = 60
# A file with more cuts than fit this is also kept unpacked, since unpacking would copy them all.
_UNPACKED_FROM = 4 << 10
_SHUFFLE_ROUNDS = 6


class Input(NamedTuple):
    """A file as it was when splits were made of it. This is stored, so it may only gain fields."""

    path: str
    inode: int
    size: int
    header_size: int = 0
    # Where each split after the first begins. With None, that is at each multiple of their size.
    starts: bytes | None = None

    def pack(self) -> bytes:
        return encode(self[:3] if self.starts is None else self)

    def count_splits(self, split_size: int | None) -> int:
        if self.starts is not None:
            return len(self.starts) // CUT.size + 1
        return max(1, -(-self.size // split_size)) if split_size else 1

    def start_of(self, split: int, split_size: int | None) -> int:
        if split == 0:
            return 0
        if split == self.count_splits(split_size):
            return self.size
        if self.starts is None:
            return split * (split_size or 0)
        return min(int(CUT.unpack_from(self.starts, (split - 1) * CUT.size)[0]), self.size)


class SplitInputs:
    """Files are kept packed, so that a million take little memory, and are freed quickly."""

    def __init__(self, split_size: int | None) -> None:
        self.packed: list[bytes] = []
        self.splits = 0
        self._split_size = split_size
        # The index of each file's first split.
        self._firsts = array("q")
        self._unpacked: dict[int, Input] = {}
        self._hash = xxhash.xxh3_64()

    def __getitem__(self, number: int) -> Input:
        return self._unpacked.get(number) or Input(*decode(self.packed[number]))

    @property
    def digest(self) -> str:
        """Trainers' checkpoints keep this. It is the same for a copy of the files elsewhere."""
        return self._hash.hexdigest()

    def add(self, packed: bytes) -> None:
        file = Input(*decode(packed))
        if len(packed) >= _UNPACKED_FROM:
            self._unpacked[len(self.packed)] = file
        self._hash.update(encode((file.path, file.size, file.starts, self._split_size)))
        self.packed.append(packed)
        self._firsts.append(self.splits)
        self.splits += file.count_splits(self._split_size)

    def extent(self, index: int) -> tuple[Input, int, int]:
        """A split's file, and its offset and size there."""
        number = bisect.bisect_right(self._firsts, index) - 1
        file, split = self[number], index - self._firsts[number]
        start = file.start_of(split, self._split_size)
        return file, start, max(0, file.start_of(split + 1, self._split_size) - start)


def memory_of(packed: bytes) -> int:
    return _INPUT_BYTES + len(packed) * (2 if len(packed) >= _UNPACKED_FROM else 1)


def shuffled(number: int, count: int, seed: int) -> int:
    """Where a permutation of range(count) takes `number`. Stored progress depends on this order.

    It is a Feistel network, applied until the result is in range, so it needs no list.
    """
    bits = max(3, (count.bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = number >> bits, number & mask
        for step in range(_SHUFFLE_ROUNDS):
            mixed = xxhash.xxh3_64_intdigest((step << 32 | right).to_bytes(8), seed)
            left, right = right, left ^ (mixed & mask)
        if (number := left << bits | right) < count:
            return number
