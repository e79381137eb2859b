import _thread
import threading

import pytest

from crail.hdf5.container.threads import Task


def threads_that_ran():
    threads = []
    task = Task(lambda: threads.append(threading.get_ident()))
    task.start()
    task.finish()
    task.finish()
    return threads


def test_work_runs_in_another_thread():
    (thread,) = threads_that_ran()
    assert thread != threading.get_ident()


def test_an_error_reaches_the_caller_and_the_work_is_not_repeated():
    runs = []
    task = Task(lambda: runs.append(1) or 1 / 0)
    task.start()
    with pytest.raises(ZeroDivisionError):
        task.finish()
    assert runs == [1]


def test_the_caller_does_the_work_when_no_thread_can_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    assert threads_that_ran() == [threading.get_ident()]
