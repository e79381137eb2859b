"""The leases under which a client's uploads hold their blocks.

Uploads share a lease, which spares each a call to open one and each connection a call to bind it. A
lease is renewed only while an upload uses it. When it lapses, the NameNode takes back whatever it
still holds, so letting it lapse is the remedy whenever the client has lost track of a block.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable

from crail.client.core.driver import Driver, LeaseHolder
from crail.client.core.requests import ask
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.records import Holdings, ReleasedBlocks, Renewed


def report_parts(holders: Iterable[LeaseHolder]) -> list[tuple[Holdings, bool]]:
    """All that is held, in parts that each fit a call, with whether each part is the last."""
    all_held = [holder.holdings for holder in holders]
    kinds = [
        tuple(lease for held in kind for lease in held) for kind in zip(*all_held, strict=True)
    ]
    most = max([1, *map(len, kinds)])
    parts = []
    for start in range(0, most, limits.BATCH):
        end = start + limits.BATCH
        parts.append((Holdings(*(kind[start:end] for kind in kinds)), end >= most))
    return parts


class WriteLeases:
    """A `LeaseHolder`. Threads share it without a lock, since finalizers must be able to."""

    interval = math.inf

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        # The lease for new uploads, or 0, and when it was last known to be fresh.
        self._current = 0
        self._used_at = 0.0
        self._lease_seconds = 0.0
        self._in_use: dict[object, int] = {}
        self._to_give_back: deque[tuple[int, ReleasedBlocks]] = deque()
        # Leases that should lapse. Each is renewed once more, because a NameNode that has restarted
        # waits long for a lease that nobody has claimed.
        self._abandoned: set[int] = set()
        self._claimed: set[int] = set()

    async def acquire(self, driver: Driver, holder: object, path: str) -> int:
        """A lease for an upload to `path`. It is renewed until `holder` releases it."""
        if not (lease := self._fresh_lease()):
            opened, seconds = await ask(driver, path, calls.open_lease, driver.client_id)
            # Uploads that began together all take the first one's. The others lapse unused.
            if not (lease := self._fresh_lease()):
                self._current, self._lease_seconds, self._used_at = opened, seconds, self._now()
                lease = opened
        self._in_use[holder] = lease
        try:
            await driver.keep_renewing(self)
        except BaseException:
            del self._in_use[holder]
            raise
        return lease

    def release(self, holder: object, reusable: bool, unused: ReleasedBlocks | None = None) -> None:
        """Ends an upload's use of its lease. `unused` is given back at the next renewal.

        A lease that is not `reusable` is given to no new upload, so that it lapses.
        """
        if unused and unused.keys and holder in self._in_use:
            self._to_give_back.append((self._in_use[holder], unused))
        if not reusable and holder in self._in_use:
            self._abandon(self._in_use[holder])
        if self._in_use.pop(holder, None) == self._current:
            self._used_at = self._now()

    @property
    def holdings(self) -> Holdings:
        self._claimed = self._abandoned.copy()
        return Holdings(writes=tuple(self._claimed.union(self._in_use.copy().values())))

    @property
    def is_needed(self) -> bool:
        return bool(self._in_use or self._to_give_back or self._abandoned)

    async def after_renewal(self, driver: Driver, replies: list[Renewed]) -> None:
        self._abandoned -= self._claimed
        while self._to_give_back:
            lease, unused = self._to_give_back.popleft()
            try:
                for page in unused.pages():
                    await driver.call(calls.give_back, lease, page)
            except (OSError, ValueError):
                self._abandon(lease)  # The blocks return when it lapses.

    def _fresh_lease(self) -> int:
        return self._current if self._now() - self._used_at < self._lease_seconds / 2 else 0

    def _abandon(self, lease: int) -> None:
        self._abandoned.add(lease)
        if lease == self._current:
            self._current = 0
