"""The rules by which leases lapse, on a clock that the test sets."""

import math

import pytest

from crail.namenode.state.clock import Clock
from crail.namenode.state.presence import Presence
from crail.wire.limits import PAUSE_SECONDS

CLIENT, LEASE = 7, 20


class Host:
    """Answers the NameNode's probes until it `fails_at`."""

    def __init__(self, clock):
        self.clock, self.fails_at, self.is_closed = clock, math.inf, False

    def silence(self):
        return math.inf if self.is_closed else max(0, self.clock.uptime - self.fails_at)


@pytest.fixture
def scene():
    clock = Clock(epoch=2)
    presence, host = Presence(clock), Host(clock)
    presence.report(CLIENT, host, ["open"], is_last=True)
    return clock, presence, host


def lapses_at(clock, presence, has_lapsed=None):
    while not (has_lapsed() if has_lapsed else presence.has_lapsed(CLIENT, 0, LEASE)):
        clock.uptime += 1
        presence.forget_departed()
    return clock.uptime


def test_a_paused_client_keeps_a_lease_for_over_ten_minutes_but_not_for_ever(scene):
    clock, presence, _ = scene
    assert 600 < lapses_at(clock, presence) == PAUSE_SECONDS + LEASE + 1


@pytest.mark.parametrize("fails_at", [0, 300])
def test_a_lease_lapses_on_time_when_its_host_falls_silent(scene, fails_at):
    clock, presence, host = scene
    host.fails_at = fails_at
    assert lapses_at(clock, presence) == fails_at + LEASE + 1


def test_a_lease_is_let_go_only_when_two_reports_have_left_it_out(scene):
    clock, presence, host = scene
    for clock.uptime, is_let_go in (100, False), (104, True):
        presence.report(CLIENT, host, [], is_last=True)
        assert presence.has_lapsed(CLIENT, 0, LEASE) == is_let_go


def test_after_a_restart_an_unknown_session_is_in_doubt_and_a_dead_one_is_not(scene):
    clock, presence, host = scene
    host.is_closed = True
    assert lapses_at(clock, presence, lambda: presence.session_has_lapsed("open", LEASE)) == 21

    def unknown_has_lapsed():
        assert presence.session_has_lapsed("open", LEASE)
        return presence.session_has_lapsed("unknown", LEASE)

    assert lapses_at(clock, presence, unknown_has_lapsed) == PAUSE_SECONDS + 1


def first_answer(clock, presence, session):
    while True:
        try:
            return presence.live_sessions([session], LEASE), clock.uptime
        except BlockingIOError:
            clock.uptime += 0.5


def test_whether_a_session_lives_is_known_long_before_its_lease_ends(scene):
    clock, presence, host = scene
    assert first_answer(clock, presence, "unclaimed since the restart") == ([], 15)
    clock.uptime = 300
    assert first_answer(clock, presence, "open") == (["open"], 300)
    host.is_closed = True
    assert first_answer(clock, presence, "open") == ([], 300.5)


def test_a_silent_host_is_waited_for(scene):
    clock, presence, host = scene
    host.fails_at, clock.uptime = 100, 104
    assert first_answer(clock, presence, "open") == ([], 115.5)


def test_a_group_lists_its_sessions_until_they_are_let_go(scene):
    clock, presence, host = scene
    with pytest.raises(BlockingIOError):
        presence.session_group("a", LEASE)
    for clock.uptime, held, listed in (5, ["a:1", "b:1"], ["a:1"]), (9, [], ["a:1"]), (13, [], []):
        presence.report(CLIENT, host, held, is_last=True)
        assert presence.session_group("a", LEASE) == listed
