"""Types, transactions and heads come over the network, so bad ones must be refused cleanly."""

import contextlib
import errno
import subprocess
import sys
import tracemalloc

import h5py
import msgpack
import numpy as np
import pytest
from h5py import h5t
from hypothesis import given, settings
from hypothesis import strategies as st

from crail.hdf5.api.values import typeids
from crail.hdf5.container import head as heads
from crail.hdf5.container.tree import EMPTY, Tree
from crail.hdf5.iod import operations as ops
from crail.hdf5.iod import types
from crail.hdf5.iod.batches import OperationTooLarge, PackedBatch
from crail.hdf5.iod.conflicts import ConflictError, WriterBatch, replay
from crail.hdf5.iod.pending import PendingVersion
from crail.hdf5.iod.records import ROOT, Attribute, Fragment, Layout, LinkRecord, Properties
from crail.hdf5.iod.regions import Region
from crail.hdf5.iod.view import VersionView

BYTE = types.Integer(1, 0, 8, 0, (0, 0), False)
EVERYTHING = np.dtype(
    [
        ("numbers", ">f2", (2, 3)),
        ("long", np.longdouble),
        ("enum", h5py.enum_dtype({"a": 1, "b": 2}, ">u8")),
        ("text", h5py.string_dtype()),
        ("fixed", "S3"),
        ("ragged", h5py.vlen_dtype("c8")),
        ("region", h5py.regionref_dtype),
        ("opaque", "V3"),
    ],
)
DESCRIPTION = typeids.description_of(h5t.py_create(EVERYTHING, logical=True))
ID = bytes(range(16))
FRAGMENT = Fragment(Region.masked((1,), np.array([True, False, True])), b"ab")
OPERATIONS = [
    ops.Create(
        ID, Properties("dataset", type=types.pack(BYTE), layout=Layout((9,), (4,), (4,))), (8,)
    ),
    ops.AddLink(ROOT, b"x", LinkRecord("hard", ID)),
    ops.SetAttribute(ID, b"a", Attribute(types.pack(BYTE), None, (2,), b"ab")),
    ops.Write(ID, FRAGMENT),
    ops.Compact(ID, FRAGMENT, 0),
    ops.Resize(ID, (3,)),
    ops.RemoveAttribute(ID, b"a"),
    ops.RemoveLink(ROOT, b"x"),
    ops.SetUpRoot(ROOT, 3, 3, b""),
]
HEAD = heads.Head("ab" * 12, 0, heads.Version(0, EMPTY, 0, 0.0), EMPTY, {})


@st.composite
def mutated(draw, packed):
    """One value somewhere in a msgpack message is replaced."""
    message = parent = [msgpack.unpackb(packed)]
    at = 0
    while isinstance(parent[at], list) and parent[at] and draw(st.integers(0, 11)):
        parent = parent[at]
        at = draw(st.integers(0, len(parent) - 1))
    junk = st.sampled_from([None, True, -1, 1 << 31, 1 << 62, 0.5, "array", b"", ID, [], [0], {}])
    parent[at] = draw(junk | st.integers(0, 130))
    return msgpack.packb(message[0])


def unpack_batch(packed):
    return list(PackedBatch.of(packed))


def commit(operations):
    nothing = Tree({}.__getitem__, EMPTY)
    replay(
        pending := PendingVersion(nothing, 2),
        [WriterBatch(VersionView(nothing), 0, operations)],
        [0],
    )
    return pending.changes()


def test_a_description_rebuilds_its_type():
    assert typeids.build(types.unpack(DESCRIPTION)) == h5t.py_create(EVERYTHING, logical=True)


@settings(max_examples=500)
@given(mutated(DESCRIPTION) | st.binary())
def test_a_type_is_refused_or_is_safe_to_hand_to_libhdf5(description):
    with contextlib.suppress(ValueError, TypeError, OSError):
        kind = types.unpack(description)
        assert typeids.build(kind).get_size() == types.size_of(kind)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (BYTE._replace(offset=1), "bits do not fit"),
        (types.Compound(2, ((b"a", 0, BYTE), (b"b", 0, BYTE))), "overlap"),
        (types.Compound(2, ((b"a", 0, BYTE), (b"a", 1, BYTE))), "repeated"),
        (types.Enum(BYTE, ((b"a", b"12"),)), "distinct integers"),
        (types.Array(BYTE, (1 << 20, 1 << 20)), "an element may have"),
    ],
)
def test_an_impossible_type_is_named(kind, cause):
    with pytest.raises(ValueError, match=cause):
        types.unpack(types.pack(kind))


def test_no_validator_is_built_on_first_use_where_a_fork_could_find_its_locks_held():
    program = f"""
import pydantic
from crail.hdf5.iod import batches, types
pydantic.TypeAdapter = None
types.unpack({DESCRIPTION})
list(batches.PackedBatch.of({ops.pack(OPERATIONS)}))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_nesting_is_bounded():
    kind = BYTE
    for _ in range(types.NESTING):
        kind = types.Sequence(kind)
    assert types.unpack(types.pack(kind.base)) == kind.base
    with pytest.raises(ValueError, match="may nest 32 deep"):
        types.unpack(types.pack(kind))


def test_operations_survive_the_wire():
    assert unpack_batch(ops.pack(OPERATIONS)) == OPERATIONS
    assert commit(OPERATIONS)


@settings(max_examples=1000)
@given(mutated(ops.pack(OPERATIONS)) | st.binary())
def test_a_bad_transaction_is_refused(batch):
    try:
        operations = unpack_batch(batch)
    except ValueError as error:
        assert "malformed transaction" in str(error)  # noqa: PT017
    else:
        with contextlib.suppress(ConflictError):
            commit(operations)


def dataset(**layout):
    return ops.Create(ROOT, Properties("dataset", layout=Layout((1,), (1,))._replace(**layout)))


WRONG = (-1,) * 30_000
COSTLY = {
    "many operations": (unpack_batch, [[[0]]] * 1_000_000),
    "a large operation": (unpack_batch, [("Resize", (ROOT, [[0]] * 1_000_000))]),
    "a shape": (unpack_batch, [("Resize", (ROOT, WRONG))]),
    "a maxshape": (unpack_batch, [("Create", dataset(maxshape=WRONG))]),
    "filters": (unpack_batch, [("Create", dataset(filters=WRONG))]),
    "a filter's settings": (unpack_batch, [("Create", dataset(filters=[(1, 1, WRONG, b"")]))]),
    "a compound": (types.unpack, ("compound", (1, WRONG))),
    "an enum": (types.unpack, ("enum", (None, WRONG))),
    "an array": (types.unpack, ("array", (None, WRONG))),
    "nested lists": (types.unpack, ("compound", (1, [[[[[[[[]]]]]]]] * 140_000))),
    "empty labels": (types.unpack, ("enum", (("integer", BYTE), [(0, 0)] * 300_000))),
    "a long integer": (types.unpack, ("integer", [[[[]]]] * 300_000)),
    "the last of many members": (
        types.unpack,
        ("compound", (1, [(b"%d" % n, 0, ("integer", BYTE)) for n in range(15_000)] + [0])),
    ),
}


@pytest.mark.parametrize("name", COSTLY)
def test_refusing_takes_little_memory(name):
    unpack, value = COSTLY[name]
    packed = msgpack.packb(value)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="malformed"):
            unpack(packed)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(packed) + (3 << 20)
    finally:
        tracemalloc.stop()


def test_a_batch_is_read_in_windows_up_to_its_largest_operation():
    large = ops.SetUpRoot(ROOT, 0, 0, bytes(300_000))
    operations = [*OPERATIONS * 500, large, *OPERATIONS]
    packed, counts = ops.pack(operations), []

    def read(offset, count):
        counts.append(count)
        return packed[offset : offset + count]

    assert list(PackedBatch(read, len(packed), largest=310_000)) == operations
    assert max(counts) <= 310_000 < len(packed)
    with pytest.raises(OperationTooLarge):
        list(PackedBatch(read, len(packed), largest=290_000))


def test_a_newer_or_damaged_head_is_refused():
    packed = heads.pack(HEAD)
    assert heads.unpack(packed, "/c") == HEAD
    for data, code, cause in (
        (packed[:11] + b"\x09" + packed[12:], errno.ENOTSUP, "has format 9.*upgrade"),
        (packed[:-1], errno.EIO, "damaged"),
        (b"\x89HDF\r\n\x1a\n" + bytes(9), errno.EINVAL, "crail h5 import"),
    ):
        with pytest.raises(OSError, match=cause) as raised:
            heads.unpack(data, "/c")
        assert raised.value.errno == code
