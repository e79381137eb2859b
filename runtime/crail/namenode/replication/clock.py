"""The clock for promises. It goes on while this host is suspended, as other hosts' clocks do."""

import functools
import time

now = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
