"""A container stays whole, and an open file usable, whatever a signal handler does and when."""

import contextlib
import itertools

import numpy as np
import pytest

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
            assert ((seen == before) | (seen == number)).all(), stepper.place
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
