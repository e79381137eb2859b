"""Contents that say which write made them. A label is a path, a unique name and a size."""

import hashlib
import math

WRONG = "bytes that nobody wrote"


def of(label):
    return part(label, 0, math.inf)


def part(label, offset, length):
    head, end = label.encode() + b"\n", min(offset + length, int(label.rpartition(" ")[2]))
    # 1009 is prime, so no page or block of a file is like another of it.
    pattern = hashlib.shake_128(label.encode()).digest(1009)
    skipped = max(0, offset - len(head)) // 1009 * 1009
    return (head + pattern * ((end - skipped) // 1009 + 1))[offset - skipped : end - skipped]


def path_of(label):
    return label.partition(" ")[0]


def label_of(data):
    label = _claimed(data)
    return label if label and of(label) == data else WRONG


def labels_in(data):
    """The labels of contents that follow one another."""
    labels, offset = [], 0
    while offset < len(data) and WRONG not in labels[-1:]:
        label = _claimed(data[offset : offset + 100])
        size = len(of(label)) if label else 0
        labels.append(label_of(data[offset : offset + size]))
        offset += size
    return labels


def _claimed(data):
    label = data[:100].partition(b"\n")[0].decode(errors="replace")
    size = label.rpartition(" ")[2]
    return label if size.isascii() and size.isdigit() and 0 < int(size) < 1 << 27 else None
