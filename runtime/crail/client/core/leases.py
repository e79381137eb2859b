"""The leases under which a client's uploads hold their blocks.

Uploads share a lease, which spares each a call to open one and each connection a call to bind it. A
lease is renewed only while an upload uses it. When it lapses, the NameNode takes back whatever it
still holds, so letting it lapse is the remedy whenever the client has lost track of a block.
"""

import contextlib
from collections import deque
from collections.abc import Callable

from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.wire import namenode as calls
from crail.wire.records import ReleasedBlocks

_RENEWALS_PER_LEASE = 5


class WriteLeases:
    """A `Renewal`. Threads share it without a lock, since finalizers must be able to call it."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        # The lease for new uploads, or 0, and when it was last known to be fresh.
        self._current = 0
        self._used_at = 0.0
        self._lease_seconds = 0.0
        self._in_use: dict[object, int] = {}
        self._to_give_back: deque[tuple[int, ReleasedBlocks]] = deque()

    async def acquire(self, driver: Driver, holder: object, path: str) -> int:
        """A lease for an upload to `path`. It is renewed until `holder` releases it."""
        lease = self._current
        if not lease or self._now() - self._used_at >= self._lease_seconds / 2:
            lease, seconds = await ask(driver, path, calls.open_lease)
            self._current, self._lease_seconds, self._used_at = lease, seconds, self._now()
        self._in_use[holder] = lease
        try:
            driver.keep_renewing(self)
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
        lease = self._in_use.pop(holder, None)
        if lease == self._current:
            if reusable:
                self._used_at = self._now()
            else:
                self._current = 0

    @property
    def interval(self) -> float:
        return self._lease_seconds / _RENEWALS_PER_LEASE

    @property
    def is_needed(self) -> bool:
        return bool(self._in_use or self._to_give_back)

    async def renew(self, driver: Driver) -> None:
        leases = set(self._in_use.copy().values())
        while self._to_give_back:
            lease, unused = self._to_give_back.popleft()
            try:
                await driver.call(calls.give_back, lease, unused)
            except (OSError, ValueError):
                self._current = 0  # The lease then lapses, and the blocks return that way.
        for lease in leases:
            # The upload learns of a failure from its own next call.
            with contextlib.suppress(OSError, ValueError):
                await driver.call(calls.renew, lease)
