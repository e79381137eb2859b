"""Fetches all of a file or tree before a client changes or renames it.

Anybody may replace an object at any moment. So a change that is acknowledged must not leave a dirty
file with bytes that only the bucket has. The client repeats its call until the load is over.
"""

import errno

from crail.namenode.state import eviction
from crail.namenode.state.backed import Backing
from crail.namenode.state.backing.fetches import Fetches, capacity
from crail.namenode.state.backing.loads import LOADS_PER_STEP, Load
from crail.namenode.state.core import State
from crail.wire import limits
from crail.wire.arena import pages_for
from crail.wire.errors import path_error
from crail.wire.quantities import format_size

_MOVING_SECONDS = 1.0


class WriterLoads:
    def __init__(self, state: State, backing: Backing, fetches: Fetches) -> None:
        self._state = state
        self._backing = backing
        self._fetches = fetches
        self._by_key: dict[str, Load] = {}
        backing.loading.clear()
        state.pending.of(backing.id).require_fetched = self._require_fetched

    def step(self) -> None:
        """Does a few milliseconds of upkeep."""
        for key in [key for key, load in self._by_key.items() if load.is_abandoned]:
            self._end(key)
        for load in [load for load in self._by_key.values() if not load.is_over][:LOADS_PER_STEP]:
            load.step()

    def _require_fetched(self, path: str) -> None:
        state, backing, key = self._state, self._backing, path[len(self._backing.prefix) :]
        load = self._by_key.get(key)
        if load is None and len(self._by_key) >= limits.LOADS:
            raise path_error(errno.EAGAIN, path, f"{limits.LOADS} files are being fetched")
        if load is None or (load.is_over and backing.loading[key]):
            load = self._by_key[key] = Load(state, [path], lambda _: self._fetches, partial=False)
            backing.loading[key] = False
        load.asked_at = state.clock.uptime
        if not load.is_over:
            load.step()
        if not load.is_over or backing.loading[key]:
            is_moving = load.asked_at - load.moved_at < _MOVING_SECONDS
            cause = f"it must be fetched before it is changed or renamed: {backing.delay}"
            raise path_error(errno.EINPROGRESS if is_moving else errno.EAGAIN, path, cause)
        self._end(key)
        if load.error:
            raise self._refusal(path, load, *load.error)

    def _refusal(self, path: str, load: Load, code: int, cause: str) -> OSError:
        if code != errno.ENOSPC:
            return path_error(code, path, cause)
        state, lacking = self._state, load.size - load.resident
        members = state.pool.placement.members
        if load.size <= capacity(state) and (
            wait := eviction.reason_to_wait(state, path, pages_for(lacking), members)
        ):
            return wait
        cause = "it must be fetched before it is changed or renamed"
        room = f"the store has no room for {format_size(lacking)} more"
        remedy = "take a part at a time, add DataNodes, or make the change in the bucket"
        return path_error(code, path, f"{cause}, and {room}; {remedy}")

    def _end(self, key: str) -> None:
        del self._by_key[key], self._backing.loading[key]
