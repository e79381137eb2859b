"""Work on long lists of blocks, which is done between calls.

A file or a lease can have a million blocks, and each takes some microseconds to count or release.
The lists never change and the pool only adds and subtracts, so the order does not matter. A restart
needs no backlog: it counts the blocks that are held then.
"""

import itertools
from collections import deque
from collections.abc import Iterator

# Lists of up to this many blocks need not wait. One call can release hundreds of lists.
DONE_AT_ONCE = 4


class Backlog:
    def __init__(self) -> None:
        self.blocks = 0
        self._jobs: deque[Iterator[None]] = deque()

    def add(self, blocks: int, steps: Iterator[None]) -> None:
        """Each of the `steps` does the work for one block."""
        if blocks <= DONE_AT_ONCE:
            deque(steps, maxlen=0)
        else:
            self._jobs.append(steps)
            self.blocks += blocks

    def work(self, most: int) -> int:
        """Does up to `most` blocks, and says how many it did."""
        done = 0
        while self._jobs and done < most:
            done += len(list(itertools.islice(self._jobs[0], most - done)))
            if done < most:
                self._jobs.popleft()
        self.blocks -= done
        return done
