import threading

import pytest

from crail.hdf5.container.threads import run_in_thread


def test_work_runs_in_another_thread():
    assert run_in_thread(threading.get_ident).result() != threading.get_ident()


def test_an_error_reaches_the_caller_and_the_work_is_not_repeated():
    runs = []
    future = run_in_thread(lambda: runs.append(1) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        future.result()
    assert runs == [1]


def test_the_caller_does_the_work_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert run_in_thread(threading.get_ident).result(0) == threading.get_ident()
