"""The renewer's schedule. tests/process has it renew real leases."""

import threading

import pytest

from crail.client.blocking.renewer import LeaseRenewer
from tests.waiting import until


class Renewal:
    interval, is_needed = 0.01, True

    def __init__(self, work=lambda: None):
        self.count, self._work = 0, work

    async def renew(self, driver):
        self.count += 1
        self._work()


@pytest.fixture
def renewer():
    driver = Renewal()  # Any object will do, since these renewals make no call.
    yield (renewer := LeaseRenewer(driver))
    renewer.stop()


def test_a_renewal_that_stalls_holds_up_no_other_and_is_not_doubled(renewer):
    answered = threading.Event()
    stalled, other = Renewal(answered.wait), Renewal()
    renewer.add(stalled)
    until(lambda: stalled.count)
    renewer.add(other)
    renewer.add(stalled)
    until(lambda: other.count > 5)
    assert stalled.count == 1
    answered.set()
    until(lambda: stalled.count > 1)


def test_a_finalizer_may_add_a_renewal_in_the_middle_of_another(renewer):
    class Interrupted(Renewal):
        @property
        def interval(self):
            renewer.add(inner)
            return 0.01

    inner, outer = Renewal(), Interrupted()
    renewer.add(outer)
    until(lambda: inner.count and outer.count)
