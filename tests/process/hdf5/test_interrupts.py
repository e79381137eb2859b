"""A container stays whole, and an open file usable, whatever a signal handler does and when."""

import contextlib
import itertools

import numpy as np
import pytest

from crail import h5
from crail.hdf5.api.arrays import workspace
from crail.hdf5.container import data
from tests.stepping import Stepper, interrupt

# The rest of the client has its own tests, and the selections and types keep no state.
STATEFUL = ("hdf5/api/session", "hdf5/api/arrays/", "iod/pending", "container/data", "/threads")
SIZE = 1024


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    """Little data then fills several data files, which are uploaded in the background."""
    monkeypatch.setattr(data, "_FILE_BYTES", 8 * SIZE)
    monkeypatch.setattr(data, "_MIN_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(workspace, "_BUFFERED_BYTES", 8 * SIZE)


def write_and_flush(f, number):
    f["x"][:] = number
    f["x"][SIZE - 1 : SIZE + 1] = number
    f.create_group(f"new/{number}")
    f.flush()


def transact(f, number):
    with f.transaction():
        f["x"][:] = number


def check_after_each_step(opened, handler, operation):
    with opened("w") as f:
        f.create_dataset("x", data=np.zeros(3 * SIZE, int), chunks=(SIZE,))
        f.create_dataset("earlier", data=np.zeros(SIZE, int))
        stepper = Stepper(lambda: handler(f), STATEFUL)
        for number in itertools.count(1):
            f["earlier"][:] = number
            before = f["x"][:]
            try:
                stepper.run(lambda number=number: operation(f, number))
            except RuntimeError as error:
                if "in the middle of this call" not in str(error):
                    raise
            seen, names = f["x"][:], list(f.get("new", ()))
            assert (seen == before).all() or (seen == number).all(), stepper.place
            f.attrs["later"] = number
            f.flush()
            if operation is transact:
                # A commit that was in doubt may turn out to have taken effect.
                seen = f["x"][:]
                assert len(set(seen)) == 1, stepper.place
            with opened() as stored:
                assert stored.attrs["later"] == number, stepper.place
                assert (stored["earlier"][:] == number).all(), stepper.place
                assert (stored["x"][:] == seen).all(), stepper.place
                assert list(stored.get("new", ())) == names, stepper.place
            f.pop("new", None)
            if not stepper.goes_on:
                assert (seen == number).all()
                return


@pytest.mark.parametrize("operation", [write_and_flush, transact])
def test_an_interrupt_at_any_step_loses_no_other_change(opened, operation):
    check_after_each_step(opened, lambda _: interrupt(), operation)


def write_rows(f):
    f["rows"][:, 1:] = 7


def write_sources(f):
    f["virtual"][:] = 7


CALLS = {
    "write": write_rows,
    "virtual write": write_sources,
    "create": lambda f: f.create_dataset("a/b/c", data=np.arange(SIZE)),
    "move": lambda f: f.move("scale", "a/b"),
    "copy": lambda f: f.copy("scale", "a/b"),
    "attach": lambda f: f["rows"].dims[0].attach_scale(f["scale"]),
}


def contents(f):
    found = {}

    def note(name, item):
        found[name] = list(item.attrs), isinstance(item, h5.Dataset) and item[...].tobytes()

    f.visititems(note)
    return found


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupted_call_changes_all_or_nothing(fs, path, opened, monkeypatch, call):
    # Two rows' buffers fit, so a write both changes buffers and flushes one.
    monkeypatch.setattr(workspace, "_BUFFERED_BYTES", 128 * SIZE)
    monkeypatch.setattr(data, "_FILE_BYTES", 1024 * SIZE)
    with h5.File(f"{path}.source", "w", client=fs) as source:
        source["data"] = [0]
    with opened("w") as f:
        f.create_dataset("rows", (3, SIZE * 8), "i8", chunks=(1, SIZE * 8))
        f["scale"] = [0]
        with f.build_virtual_dataset("virtual", (2,), "i8") as layout:
            layout[:1] = h5.VirtualSource(f"{path}.source", "data", (1,))
            layout[1:] = h5.VirtualSource(f["scale"])
        stepper = Stepper(interrupt, ("hdf5/api/arrays/", "api/linking", "api/session"))
        outcomes = []
        while stepper.goes_on:
            with contextlib.suppress(EOFError), f.transaction():
                f["rows"][:2, :2] = 1
                before = contents(f)
                stepper.run(lambda: CALLS[call](f))
                outcomes.append((contents(f), stepper.place))
                raise EOFError
    after, _ = outcomes[-1]
    assert before != after
    assert [place for found, place in outcomes if found not in (before, after)] == []


def test_a_handler_that_saves_the_same_file_works_or_is_refused(opened):
    outcomes = set()

    def save(f):
        outcomes.add("tried")
        with contextlib.suppress(RuntimeError):
            f.attrs["saved"] = True
            f.flush()
            outcomes.add("saved")

    check_after_each_step(opened, save, write_and_flush)
    assert outcomes == {"tried", "saved"}
