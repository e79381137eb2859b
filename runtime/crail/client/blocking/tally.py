"""Notices every `write` that an interrupt cuts short, even before its first line.

Python runs a signal handler as a function is entered, where no `try` can catch what it raises. That
is a likely place, too, since it collects all signals that came while a wrapper such as
TextIOWrapper was at work. The wrapper then drops its bytes, and may still close the file. So the
calls are counted in C, before any Python runs, and compared with those that got under way. An
`lru_cache` of size 0 is such a counter: it stores nothing, and counts each call as a miss.
"""

import functools
import io
import weakref
from collections.abc import Callable

from crail.client.core.buffers import Buffer
from crail.net.interrupts import is_interrupt


def tally_writes(file: io.BufferedIOBase) -> Callable[[], bool]:
    """Wraps the file's `write`. The result tells whether a call of it has been interrupted."""
    write, reference, intact = type(file).write, weakref.ref(file), 0

    @functools.lru_cache(maxsize=0)
    def counted(data: Buffer, /) -> int:
        nonlocal intact
        step = 0
        try:
            intact, step = intact + 1, 1
            # A file that has been dropped is discarded, so its bytes need go nowhere.
            return memoryview(data).nbytes if (it := reference()) is None else write(it, data)
        except BaseException as error:
            intact -= step if is_interrupt(error) else 0
            raise

    vars(file)["write"] = counted
    return lambda: counted.cache_info().misses > intact
