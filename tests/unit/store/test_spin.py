"""Polling goes on only while it pays, and never for long."""

import socket
import threading

from crail.net.spin import LoopSpin, Odds, SocketSpin


def polls_among(waits, odds, outcome):
    polls = 0
    for _ in range(waits):
        if odds.favour_polling():
            polls += 1
            outcome()
    return polls


def test_polling_that_keeps_missing_becomes_rare_and_comes_back_with_a_hit():
    odds = Odds()
    assert polls_among(1000, odds, odds.hit) == 1000
    assert polls_among(10_000, odds, odds.miss) < 50
    assert polls_among(1000, odds, odds.hit) > 700


def test_a_silent_peer_is_not_polled_for_long():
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
