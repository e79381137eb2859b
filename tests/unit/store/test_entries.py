"""The calls that a mount makes, and the times that it keeps in attributes."""

import pytest

from crail.namenode.state import edits, entries, files
from crail.namenode.state.core import State, StoreSettings
from crail.wire.attrs import TIMES
from crail.wire.records import Condition

ATTRS = ("k", b"v"), (TIMES, b"1 2 3")


@pytest.fixture
def state():
    state = State(StoreSettings())
    state.take_lead(1000.0)
    entries.make_directory(state, "/d", (), 1000.0)
    files.put(state, "/d/f", b"old", None, Condition(attrs=ATTRS), 1001.0)
    files.set_attrs(state, "/d", ATTRS, 1002.0)
    return state


def append(state, attrs=()):
    files.put(state, "/d/f", b"+", None, Condition(append=True, attrs=attrs), 1003.0)


def rewrite(state, attrs=()):
    edits.rewrite_value(state, "/d/f", b"new", Condition(attrs=attrs), 1003.0)


@pytest.mark.parametrize("write", [append, rewrite])
def test_a_files_times_go_when_its_content_changes_unless_they_are_set(state, write):
    write(state, ((TIMES, b"4 5 6"),))
    assert entries.look_up(state, "/d/f").attrs == {"k": b"v", TIMES: b"4 5 6"}
    write(state)
    assert entries.look_up(state, "/d/f").attrs == {"k": b"v"}
    assert entries.look_up(state, "/d").attrs == dict(ATTRS)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: files.put(state, "/d/new", b"", None, None, 1003.0),
        lambda state: files.mkdir(state, "/d/a/b", None, 1003.0),
        lambda state: files.remove(state, "/d/f", False, 1003.0),
        lambda state: entries.rename_new(state, "/d/f", "/f", 1003.0),
    ],
)
def test_a_directorys_times_go_when_its_names_change(state, change):
    change(state)
    entry = entries.look_up(state, "/d")
    assert (entry.attrs, entry.mtime) == ({"k": b"v"}, 1003.0)


def test_times_outlast_a_snapshot(state):
    loaded = State(StoreSettings())
    for change in state.snapshot():
        loaded.apply(change)
    assert entries.listed(loaded, "/", "") == entries.listed(state, "/", "")
    assert entries.listed(loaded, "/d", "")[0][1].attrs == dict(ATTRS)


def test_a_name_that_is_taken_or_has_no_parent_is_refused(state):
    with pytest.raises(FileExistsError):
        entries.make_directory(state, "/d", (), 1003.0)
    with pytest.raises(FileNotFoundError):
        entries.make_directory(state, "/no/parent", (), 1003.0)
    entries.make_directory(state, "/empty", (), 1003.0)
    with pytest.raises(FileExistsError):
        entries.rename_new(state, "/d", "/empty", 1003.0)
    assert [name for name, _ in entries.listed(state, "/", "")] == ["d", "empty"]
