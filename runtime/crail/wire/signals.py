"""Keeps a signal handler's exception from being taken for a failure of the network.

Programs often set a time limit with an alarm whose handler raises TimeoutError. That is an OSError,
so every place that retries, ignores or rewords one asks here first.
"""

import contextlib
import itertools
import traceback
from collections.abc import Iterator


def raised_by_handler(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # A handler is known by its argument, which is the frame that it interrupted.
    return any(
        argument is caller
        for caller, called in itertools.pairwise(frames)
        for value in called.f_locals.values()
        for argument in (value if type(value) is tuple else (value,))
    )


def raise_if_from_handler(error: BaseException) -> None:
    if raised_by_handler(error):
        raise error


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, except that it lets through what a signal handler raises."""
    try:
        yield
    except kinds as error:
        if raised_by_handler(error):
            raise
