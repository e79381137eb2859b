"""Tests wait for conditions, never for time to pass."""

import time


def until(condition, timeout=60, what=None, interval=0.05):
    """Returns the first true result of `condition`, or fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or condition}; last saw {result!r}")
        time.sleep(interval)
    return result
