"""Single writer, multiple readers, by the calls that h5py's manual gives."""

import multiprocessing

import numpy as np
import pytest

from crail import h5

ROW = np.arange(4)


def test_a_reader_follows_a_writer_in_another_process(opened):
    ours, theirs = multiprocessing.Pipe()

    def write():
        with opened("w", libver="latest") as f:
            rows = f.create_dataset("rows", data=ROW, chunks=(2,), maxshape=(None,))
            assert not f.swmr_mode
            f.swmr_mode = True
            assert rows.file.swmr_mode
            for turn, flush in enumerate([rows.flush, rows.id.flush] * 6, start=1):
                theirs.send(turn)
                theirs.recv()
                rows.resize((4 * turn + 4,))
                rows[-4:] = ROW + turn
                flush()
            theirs.send(None)

    def next_turn():
        assert ours.poll(60)
        return ours.recv()

    writer = multiprocessing.get_context("fork").Process(target=write, daemon=True)
    writer.start()
    turn = next_turn()
    with opened(libver="latest", swmr=True) as f:
        rows = f["rows"]
        assert rows.file.swmr_mode
        while turn:
            (rows.refresh if turn % 2 else rows.id.refresh)()
            assert (rows.shape, rows[-1]) == ((4 * turn,), 2 + turn)
            ours.send(None)
            turn = next_turn()
    writer.join(60)
    assert writer.exitcode == 0


def test_the_mode_is_entered_as_in_h5py_and_never_left(opened):
    with pytest.warns(UserWarning, match="swmr_mode = True"):
        f = opened("w", swmr=True)
    with f:
        assert not f.swmr_mode
        f.swmr_mode = True
        with pytest.raises(ValueError, match="switched off"):
            f.swmr_mode = False
    with opened() as f, pytest.raises(OSError, match="reading only"):
        f.swmr_mode = True


def test_an_external_link_is_followed_in_the_same_mode(fs, path, opened):
    with h5.File(f"{path}.other", "w", client=fs) as other, opened("w") as f:
        other["x"], f["x"] = [1], h5.ExternalLink(f"{path}.other", "x")
    with opened(swmr=True) as f:
        assert f["x"].file.swmr_mode
