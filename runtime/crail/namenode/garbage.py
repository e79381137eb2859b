"""Keeps Python's garbage collector from walking every file's node, which stalls all clients."""

import asyncio
import gc

from crail.namenode.state.core import State

_YOUNG_OBJECTS = 5000
_LOOK_SECONDS = 0.05


def stop_full_collections() -> None:
    gc.set_threshold(_YOUNG_OBJECTS, 5, 1 << 30)


async def keep_collecting(state: State) -> None:
    """Python collects when allocations outnumber frees, which they do not while files are removed
    or replaced. Young objects would then pile up, and one late collection would walk them all."""
    collected_at = state.clock.index
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if state.names.is_sweeping or state.clock.index - collected_at > _YOUNG_OBJECTS:
            gc.collect(1)
            collected_at = state.clock.index


def free_old_state() -> None:
    """A state has cycles, and a NameNode otherwise never looks for garbage among old objects."""
    gc.unfreeze()
    gc.collect()
