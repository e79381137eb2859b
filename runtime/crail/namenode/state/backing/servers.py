"""A backing server, as the NameNode knows it while it is connected."""

from collections.abc import Callable
from dataclasses import dataclass, field

# What to call when something that a parked call waits for has happened.
Waiters = set[Callable[[], None]]


def wake(waiters: Waiters) -> None:
    while waiters:
        waiters.pop()()


@dataclass(eq=False)
class Server:
    session: int
    backing: int
    name: str
    heard_at: float
    # The number of its next `take_jobs`.
    sequence: int = 0
    # What is wrong with the bucket, while the server retries.
    trouble: str | None = None
    # The fetches that it has under way, and their bytes.
    fetches: int = 0
    fetch_bytes: int = 0
    # Its jobs of write-back.
    writes: int = 0
    waiters: Waiters = field(default_factory=set)
