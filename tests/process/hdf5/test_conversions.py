"""Every read, write, view and fill converts as h5py does, and touches no other field."""

import os
from random import Random

import h5py
import numpy as np
import pytest

from tests.process.hdf5.random_values import (
    EDGES,
    any_dtype,
    any_index,
    any_values,
    comparable,
    foreign_type,
    related_dtype,
)

SEEDS = int(os.environ.get("CRAIL_TEST_SEEDS", "300"))
REFUSALS = TypeError, ValueError, OSError, OverflowError, RuntimeError, KeyError, AttributeError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Comparison:
    """Does random things to a dataset of ours and to one of h5py's, and compares after each."""

    def __init__(self, seed, ours, theirs):
        self.random = random = Random(seed)
        self.seed = seed
        self.groups = ours, theirs
        self.shape = tuple(random.randint(1, 4) for _ in range(random.choice([0, 1, 1, 2, 2])))
        foreign = random.random() < 0.15
        self.type = foreign_type(random) if foreign else any_dtype(random, random.random() < 0.3)
        self.dtype = self.type.dtype if foreign else self.type
        self.agreed = 0

    def run(self):
        steps = [self.assign] * 3 + [self.assign_fields, self.write_direct, self.attribute]
        steps += [self.read, self.read, self.read_direct, self.as_array]
        if self.both(self.create()):
            for _ in range(12):
                if action := self.random.choice(steps)():
                    self.both(action)
                if self.random.random() < 0.01:
                    self.groups[0].file.flush()

    def both(self, action):
        """Returns whether h5py did it. crail.h5 takes some things that h5py refuses."""
        ours, theirs = self.groups
        try:
            expected = action(theirs)
        except REFUSALS:
            return False
        what = f"seed {self.seed}: {action.__qualname__} on {self.dtype}"
        try:
            assert comparable(action(ours)) == comparable(expected), what
        except REFUSALS as error:
            raise AssertionError(what) from error
        assert comparable(ours["x"][...]) == comparable(theirs["x"][...]), what
        self.agreed += 1
        return True

    def other_dtype(self, writing=False):
        other = related_dtype(self.random, self.dtype)
        # Beside an object, h5py writes uninitialised memory to a nested field that is missing.
        if writing and self.dtype.hasobject and self.dtype.names:
            nested = [name for name in other.names if other[name].base.names]
            return np.dtype([(n, (self.dtype if n in nested else other)[n]) for n in other.names])
        return other

    def selection(self, broadcast=False):
        index = any_index(self.random, self.shape)
        shape = np.empty(self.shape)[index].shape
        if broadcast and self.random.random() < 0.3:
            shape = shape[self.random.randint(0, len(shape)) :]
        return index, shape

    def spelled(self, values):
        """The values as an array, as Python's own objects or as one of numpy's scalars."""
        if self.dtype.hasobject and self.dtype.names and values.dtype.names != self.dtype.names:
            # These go by position, and h5py may crash if a sequence's field gets something else.
            return values
        return self.random.choice([values, values, values, values.tolist(), values[()]])

    def create(self):
        random, options = self.random, {}
        if self.shape and random.random() < 0.5:
            # libhdf5 can zero the other fields when a write covers a whole chunk of records.
            sizes = (5 if self.dtype.base.names else random.randint(1, n) for n in self.shape)
            options |= {"chunks": tuple(sizes), "maxshape": (None,) * len(self.shape)}
        # h5py's fill values do not work for objects or arrays, nor for strings of fixed length.
        if self.dtype.kind != "S" and not (self.dtype.hasobject or self.dtype.shape):
            fill = any_values(random, self.other_dtype(), ())
            options["fillvalue"] = random.choice([None, fill, fill[()], random.choice(EDGES)])
        if random.random() < 0.5 and isinstance(self.type, np.dtype):
            data = any_values(random, self.other_dtype(writing=True), self.shape)
            options["data"] = self.spelled(data)

        def create(group):
            made = group.create_dataset("x", self.shape, self.type, **options)
            if self.dtype.names:
                # libhdf5 zeroes the other fields when the first write of all covers the dataset.
                made[...] = made[...]
            return None if options.get("fillvalue") is None else made.fillvalue

        return create

    def assign(self):
        index, shape = self.selection(broadcast=True)
        value = self.spelled(any_values(self.random, self.other_dtype(writing=True), shape))
        return lambda group: group["x"].__setitem__(index, value)

    def assign_fields(self):
        if not self.dtype.names:
            return self.assign()
        index, shape = self.selection(broadcast=True)
        values = any_values(self.random, self.other_dtype(writing=True), shape)
        names = self.some_of(values.dtype.names)
        if len(names) == 1 and self.random.random() < 0.7:
            values = values[names[0]]
        value = self.spelled(values)
        return lambda group: group["x"].__setitem__((*index, *names), value)

    def write_direct(self):
        index, shape = self.selection()
        source = any_values(self.random, self.other_dtype(writing=True), (2, *shape))
        return lambda group: group["x"].write_direct(source, np.s_[1], index)

    def read(self):
        index, dtype = self.selection()[0], self.other_dtype()
        if not dtype.names or self.random.random() < 0.4:
            return lambda group: group["x"].astype(dtype)[index]
        names = self.some_of(dtype.names)
        return self.random.choice(
            [
                lambda group: group["x"][(*index, *names)],
                lambda group: group["x"].fields(names)[index],
                lambda group: group["x"].fields(names[0])[index],
                lambda group: group["x"].astype(dtype)[(*index, *names)],
            ]
        )

    def read_direct(self):
        index, shape = self.selection()
        before = any_values(self.random, self.other_dtype(), (2, *shape))

        def read_direct(group):
            dest = before.copy()
            group["x"].read_direct(dest, index, np.s_[1])
            return dest

        return read_direct

    def as_array(self):
        first, second = self.other_dtype(), self.other_dtype()
        return self.random.choice(
            [
                lambda group: np.asarray(group["x"], first),
                lambda group: np.asarray(group["x"].astype(first)),
                lambda group: np.asarray(group["x"].astype(first), second),
            ]
        )

    def attribute(self):
        if self.dtype.hasobject:
            return None
        dtype = self.random.choice([self.dtype, self.other_dtype()])
        first = self.spelled(any_values(self.random, dtype, self.shape))
        second = self.spelled(any_values(self.random, self.other_dtype(), self.shape))

        def attribute(group):
            group.attrs.create("a", first, dtype=self.dtype)
            created = comparable(group.attrs["a"])
            group.attrs.modify("a", second)
            return created, comparable(group.attrs["a"])

        return attribute

    def some_of(self, names):
        return self.random.sample(names, self.random.randint(1, min(2, len(names))))


def test_random_types_selections_and_operations_agree_with_h5py(files):
    agreed = 0
    for seed in range(SEEDS):
        comparison = Comparison(seed, *(file.create_group(str(seed)) for file in files))
        comparison.run()
        agreed += comparison.agreed
    assert agreed > 7 * SEEDS, "h5py refused so much that little was compared"


def test_a_nested_field_beside_an_object_is_kept(opened):
    text = h5py.string_dtype()
    full = np.dtype([("name", text), ("at", [("x", "u1"), ("y", "f8"), ("unit", text)])])
    with opened("w") as f:
        f["p"] = np.array([("a", (1, 2.0, "m")), ("b", (3, 4.0, "cm"))], full)
        f["p"][:] = np.array(((300,),), [("at", [("x", "i4")])])
        assert f["p"][:].tolist() == [(b"a", (255, 2.0, b"m")), (b"b", (255, 4.0, b"cm"))]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("i4", np.array([b"12"])),
        ("f4", np.array([1j])),
        ("S2", np.array([12])),
        ("i4", np.array([1], object)),
        ("u1", [300]),
        ([("a", "i4"), ("b", "i4")], np.ones(1, [("c", "i4")])),
        ([("a", "i4"), ("b", "i4", 2)], np.ones(1, [("a", "i4"), ("b", "i4", 3)])),
        (h5py.string_dtype(), [1]),
    ],
)
def test_what_h5py_cannot_convert_is_refused_and_changes_nothing(files, dtype, value):
    ours, theirs = (file.create_dataset("x", (1,), dtype) for file in files)
    for dataset in ours, theirs:
        with pytest.raises(REFUSALS):
            dataset[:] = value
    assert comparable(ours[:]) == comparable(theirs[:])


@pytest.mark.parametrize(
    ("dtype", "given", "stored"),
    [("u1", -1, 0), ("i2", 1e9, 32767), ("c8", 2, 2 + 0j), ("S2", "abc", b"ab")],
)
def test_a_fill_value_saturates_or_is_cast(opened, dtype, given, stored):
    with opened("w") as f:
        assert f.create_dataset("x", (1,), dtype, fillvalue=given)[0] == stored
