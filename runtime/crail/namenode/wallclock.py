"""The time of day, for the changes that the NameNode records."""

import time

from crail.namenode.state.core import State
from crail.namenode.state.expiry import follow_clock


def now(state: State) -> float:
    """If the clock has been stepped, this records that first. So only an update may call it."""
    wall = time.time()
    follow_clock(state, wall, time.clock_gettime(time.CLOCK_BOOTTIME))
    return wall
