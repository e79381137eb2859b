"""Random datatypes, values and selections, for comparing crail.h5 with h5py."""

import h5py
import numpy as np
from h5py import h5t

INTEGERS = ["i1", "u1", "<i2", ">u2", ">i4", "<u4", "<i8", "<u8"]
NUMBERS = [*INTEGERS, "<f2", "<f4", ">f4", "<f8", ">f8"]
EDGES = [
    0,
    1,
    -1,
    2.5,
    -1.7,
    127,
    128,
    300,
    -300,
    65504,
    70000,
    1e9,
    -1e9,
    2**31,
    2**40,
    1e19,
    1e39,
]
TEXTS = [b"", b"a", b"ab ", b"abcd", b"abcdefgh", "é".encode()]
FIELDS = "abcd"


def number_dtype(random):
    if random.random() < 0.75:
        return np.dtype(random.choice(NUMBERS))
    colours = h5py.enum_dtype({"red": 0, "green": 1, "blue": 100}, random.choice(INTEGERS))
    return np.dtype(random.choice([bool, colours]))


def any_dtype(random, objects, depth=0):
    """`objects` allows strings and sequences of variable length."""
    kinds = ["number"] * 4 + ["complex", "string"] + ["record"] * (4, 2, 0)[min(depth, 2)]
    kinds += ["array"] * (depth < 2) + ["text", "sequence"] * objects
    match random.choice(kinds):
        case "number":
            return number_dtype(random)
        case "complex":
            return np.dtype(random.choice(["<c8", "<c16", ">c16"]))
        case "string":
            return h5py.string_dtype(random.choice(["ascii", "utf-8"]), random.randint(1, 6))
        case "text":
            return h5py.string_dtype()
        case "sequence":
            return h5py.vlen_dtype(np.dtype(random.choice(["u1", "i2", "f4"])))
        case "array":
            base = any_dtype(random, False, depth + 1).base
            return np.dtype((base, random.choice([(2,), (1, 3)])))
    names = random.sample(FIELDS, random.randint(1, 3))
    fields = [(name, any_dtype(random, objects, depth + 1)) for name in names]
    return np.dtype(fields, align=random.random() < 0.5)


def foreign_type(random):
    """A type that numpy cannot express, as other programs write them."""
    narrow, padded, ended = h5t.STD_I16BE.copy(), h5t.C_S1.copy(), h5t.C_S1.copy()
    narrow.set_precision(12)
    padded.set_size(4)
    padded.set_strpad(h5t.STR_SPACEPAD)
    ended.set_size(4)
    record = h5t.create(h5t.COMPOUND, 11)
    for name, offset, member in (b"a", 0, narrow), (b"b", 3, padded), (b"c", 7, ended):
        record.insert(name, offset, member)
    return random.choice([narrow, padded, ended, record, h5t.STD_B8LE.copy()])


def related_dtype(random, dtype):
    """A dtype that a program might hold such values in: other numbers, and other fields."""
    if dtype.shape:
        return np.dtype((related_dtype(random, dtype.base), dtype.shape))
    if dtype.names:
        names = random.sample(dtype.names, random.randint(1, len(dtype.names)))
        fields = [(name, related_dtype(random, dtype[name])) for name in names]
        return np.dtype(fields + [("extra", "i2")] * (random.random() < 0.2))
    if dtype.hasobject or random.random() < 0.2:
        return dtype
    if dtype.kind == "S":
        return h5py.string_dtype(h5py.check_string_dtype(dtype).encoding, random.randint(1, 6))
    if dtype.kind == "c":
        return np.dtype(random.choice(["<c8", ">c8", "<c16"]))
    other = number_dtype(random)
    # To libhdf5 a bool is an enum too, and the labels of two enums must match.
    return dtype if other.kind == "b" and h5py.check_enum_dtype(dtype) else other


def any_values(random, dtype, shape):
    values = np.zeros(shape, dtype)
    if values.dtype.names:
        for name in values.dtype.names:
            values[name][...] = any_values(random, values.dtype[name], values.shape)
        return values
    for at in np.ndindex(values.shape):
        values[at] = _element(random, values.dtype)
    return values


def _element(random, dtype):
    if h5py.check_string_dtype(dtype):
        return random.choice(TEXTS)
    if dtype.hasobject:
        return any_values(random, h5py.check_vlen_dtype(dtype), (random.randint(2, 4),))
    number = random.choice(EDGES)
    if dtype.kind in "iu":
        return min(max(int(number), np.iinfo(dtype).min), np.iinfo(dtype).max)
    if dtype.kind == "c":
        return complex(number, random.choice(EDGES))
    return random.choice([number] * 9 + [np.inf]) if dtype.kind == "f" else number > 1


def any_index(random, shape):
    if shape and random.random() < 0.1:
        return (np.reshape([random.random() < 0.6 for _ in np.ndindex(shape)], shape),)
    listed, items = random.randrange(-2 * len(shape) - 1, len(shape)), []
    for axis, size in enumerate(shape):
        start = random.randrange(size)
        if axis == listed:
            items.append(sorted(random.sample(range(size), random.randint(1, size))))
        else:
            part = slice(start, random.randint(start + 1, size), random.randint(1, 2))
            items.append(random.choice([start, start - size, part, part, slice(None)]))
    return random.choice([(*items,), (*items,), (*items[:1], ...), ()])


def comparable(value):
    """Plain data that is equal only for the same type, shape, dtype and values, padding apart."""
    if not isinstance(value, np.ndarray | np.generic):
        return type(value), value
    if value.dtype.names:
        items = [comparable(value[name]) for name in value.dtype.names]
    elif value.dtype.hasobject:
        items = [comparable(item) for item in value.flat]
    else:
        items = value.tobytes()
    return type(value), value.shape, value.dtype, items
