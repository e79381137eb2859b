"""Pins the two details of CPython by which a file knows that a `close()` was not meant."""

import contextlib
import io

import pytest

from crail.client.blocking.closing import PublishedOnClose


class RecordingFile(PublishedOnClose):
    def __init__(self):
        super().__init__()
        self.outcomes = []

    def write(self, data):
        return len(data)

    def _end(self, publish):
        super()._end(publish)
        self.outcomes.append("published" if publish else "discarded")


WRAPPERS = [io.TextIOWrapper, io.BufferedWriter]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_the_opcode_shows_that_an_exception_closes_a_wrapper(wrap):
    good, bad = RecordingFile(), RecordingFile()
    with wrap(good):
        pass
    with contextlib.suppress(KeyError), wrap(bad):
        raise KeyError
    assert (good.outcomes, bad.outcomes) == (["published"], ["discarded"])


def test_a_close_in_an_except_clause_is_meant():
    wrapper = io.TextIOWrapper(file := RecordingFile())
    try:
        raise KeyError
    except KeyError:
        wrapper.close()
    assert file.outcomes == ["published"]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_dropped_wrapper_announces_its_close(wrap):
    wrap(file := RecordingFile())
    assert (file.closed, file.outcomes) == (False, [])
    file.close()
    assert file.outcomes == ["published"]
