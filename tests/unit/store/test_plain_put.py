"""A put without a condition takes a short cut, which must do just what the general way does."""

import itertools

from crail.namenode.state import files
from crail.namenode.state.core import State, StoreSettings
from crail.wire.records import Condition

NAMES = ["", ".", "..", "d", "f", "new", ".x", "é", "a\0", "..\n", "n" * 255, "n" * 256]


def outcome(path, condition):
    state = State(StoreSettings())
    files.put(state, "/d/f", b"old", None, Condition(), 1.0)
    try:
        files.put(state, path, b"new", None, condition, 2.0)
    except (OSError, ValueError) as error:
        return repr(error)
    return state.unwritten, state.footprint


def test_both_ways_record_the_same_or_raise_the_same():
    for count in 1, 2, 3:
        for names in itertools.product(NAMES, repeat=count):
            for path in "/".join(names), "/" + "/".join(names):
                assert outcome(path, None) == outcome(path, Condition()), path
