"""Polling goes on only while it pays, and never for long."""

import socket
import threading

import pytest

from crail.net.host import cpu_quota
from crail.net.spin import LoopSpin, SocketSpin, SpinPolicy


@pytest.fixture(autouse=True)
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr("crail.net.spin.cpu_quota", lambda: cpu_quota(tmp_path))
    return tmp_path


def polls_among(waits, policy, outcome):
    polls = 0
    for _ in range(waits):
        if policy.favour_polling():
            polls += 1
            outcome()
    return polls


def test_polling_that_keeps_missing_becomes_rare_and_comes_back_with_a_hit():
    policy = SpinPolicy()
    assert polls_among(1000, policy, policy.hit) == 1000
    assert polls_among(10_000, policy, policy.miss) < 50
    assert polls_among(1000, policy, policy.hit) > 700


def test_there_is_no_polling_while_answers_keep_taking_long():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        spin = SocketSpin(ours.fileno())
        theirs.send(b"x")
        for _ in range(20):
            spin.slept(0.005)
            assert not spin()
        spin.slept(0.0001)
        assert any(spin() for _ in range(1000))


@pytest.mark.parametrize(
    ("files", "polls"),
    [
        ({"cpu.max": "max 100000"}, 10),
        ({"cpu.max": "200000 100000"}, 10),
        ({"cpu.max": "50000 100000"}, 0),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 10),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 0),
    ],
)
def test_a_container_with_a_small_cpu_limit_does_not_poll(cgroup, files, polls):
    (cgroup / "cpu").mkdir()
    for name, text in files.items():
        (cgroup / name).write_text(text + "\n")
    policy = SpinPolicy()
    assert polls_among(10, policy, policy.hit) == polls


@pytest.mark.parametrize(("text", "polls"), [("false", 0), (" OFF\n", 0), ("0", 0), ("True", 10)])
def test_the_variable_decides_whatever_the_cpu_limit(cgroup, monkeypatch, text, polls):
    (cgroup / "cpu.max").write_text("50000 100000" if polls else "max 100000")
    monkeypatch.setenv("CRAIL_POLLING", text)
    policy = SpinPolicy()
    assert polls_among(10, policy, policy.hit) == polls


def test_a_mistyped_variable_is_named(monkeypatch):
    monkeypatch.setenv("CRAIL_POLLING", "flase")
    with pytest.raises(ValueError, match="CRAIL_POLLING='flase': write true or false"):
        SpinPolicy()


def test_polling_gives_up_on_a_silent_peer_and_notices_one_that_speaks():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        spin = SocketSpin(ours.fileno())
        assert not any(spin() for _ in range(20))
        theirs.send(b"x")
        assert any(spin() for _ in range(1000))


def test_threads_that_take_turns_do_not_poll():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.send(b"x")
        spin, hits = SocketSpin(ours.fileno()), []
        spin()
        for _ in range(20):
            other = threading.Thread(target=lambda: hits.append(spin()))
            other.start()
            other.join()
            hits.append(spin())
        assert hits == [False] * 40


def test_a_loop_goes_back_to_sleep():
    due = []
    spin = LoopSpin(due.append)
    spin()
    spin()
    assert len(due) == 1
    for _ in range(1_000_000):
        if due:
            due.pop()()
    assert not due


def test_a_loop_stops_polling_for_a_slow_call_and_polls_again_after_it(monkeypatch):
    monkeypatch.setattr("crail.net.spin.cpu_quota", lambda: 2)
    due = []
    spin = LoopSpin(due.append)
    for _ in range(3):
        spin()
        spin.stop()
        spin()
        spin.stop()
        due.pop()()
        assert not due
