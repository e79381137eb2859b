"""The lease under which a process's uploads hold their blocks."""

import contextlib
import threading
import time
from collections import deque

from crail.rpc.client import RpcClient
from crail.wire import namenode as calls
from crail.wire.records import ReleasedBlocks


class Leases:
    """A lease is renewed only while an upload uses it. Whatever it then holds returns by itself."""

    def __init__(self) -> None:
        self._current = 0
        self._seconds = 0.0
        self._used_at = 0.0
        self._in_use: dict[object, int] = {}
        self._to_give_back: deque[tuple[int, ReleasedBlocks]] = deque()
        self._lock = threading.Lock()
        self._renewing = False

    def current(self) -> int:
        """The lease for a new upload, or 0 if a new one must be opened."""
        return self._current if time.monotonic() - self._used_at < self._seconds / 2 else 0

    def opened(self, lease: int, seconds: float) -> None:
        self._current, self._seconds, self._used_at = lease, seconds, time.monotonic()

    def hold(self, holder: object, lease: int, namenode: RpcClient) -> None:
        with self._lock:
            self._in_use[holder] = lease
            if not self._renewing:
                thread = threading.Thread(
                    target=self._renew, args=(namenode,), name="crail-lease", daemon=True
                )
                thread.start()
                self._renewing = True

    def release(self, holder: object, clean: bool, returned: ReleasedBlocks | None = None) -> None:
        """Unless `clean`, the lease may hold blocks that nobody knows of, so it is left to lapse.

        `returned` is given back soon. This takes no lock and makes no call, so finalizers may.
        """
        if returned and returned.keys and holder in self._in_use:
            self._to_give_back.append((self._in_use[holder], returned))
        lease = self._in_use.pop(holder, None)
        if lease == self._current:
            if clean:
                self._used_at = time.monotonic()
            else:
                self._current = 0

    def _renew(self, namenode: RpcClient) -> None:
        while True:
            time.sleep(self._seconds / 5)
            with self._lock:
                leases = set(self._in_use.copy().values())
                if not leases and not self._to_give_back:
                    self._renewing = False
                    return
            while self._to_give_back:
                lease, returned = self._to_give_back.popleft()
                try:
                    namenode.call(calls.give_back, lease, returned)
                except (OSError, ValueError):
                    self._current = 0  # So that the lease lapses, and returns them that way.
            for lease in leases:
                # The upload learns of a failure from its own next call.
                with contextlib.suppress(OSError, ValueError):
                    namenode.call(calls.renew, lease)
