"""Pins, which keep the files of backed directories from eviction, and `free`, which undoes them.

A pin is on a path, so it also covers the objects and versions that appear there later.
"""

import errno

from crail.namenode.state import caching, lookups, residency
from crail.namenode.state import changes as c
from crail.namenode.state.backed import Backing
from crail.namenode.state.core import State
from crail.namenode.state.nodes import File
from crail.wire import limits
from crail.wire.errors import path_error

_BLOCKS_AT_ONCE = 2000
_BLOCKS_PER_FILE = 16


def pin(state: State, path: str) -> tuple[str, ...]:
    """Returns the paths that have got a new pin."""
    lookups.existing(state, path)
    places = _places(state, path, "cannot be pinned; move it out of there to keep it")
    new = [(backing, key) for backing, key in places if backing.pin_over(key) is None]
    if any(len(backing.pins) >= limits.PINS for backing, _ in new):
        cause = f"a backed directory may have {limits.PINS} pins; pin a directory in their stead"
        raise path_error(errno.ENOSPC, path, cause)
    for backing, key in new:
        state.record(c.PinSet(backing.id, key, True))
        caching.note_change(state, lookups.existing(state, _path(backing, key)).inode)
    return tuple(_path(*place) for place in new)


def take_pin_back(state: State, path: str) -> None:
    """Ends the pin on this very path, and leaves those beneath it."""
    if (backing := state.backings.covering(path)) is None:
        return
    if (key := path[len(backing.prefix) :]) in backing.pins:
        state.record(c.PinSet(backing.id, key, False, is_alone=True))
        if node := state.names.find(path):
            caching.note_change(state, node.inode)


def unpin(state: State, path: str) -> tuple[str, ...]:
    """Ends the pins at and beneath a path. Returns the backed paths that it covers."""
    backing = state.backings.covering(path)
    # A pin outlasts what it was put on.
    if not (backing and backing.pins_within(path[len(backing.prefix) :])):
        lookups.existing(state, path)
    places = _places(state, path, "has no bucket behind it; remove it instead")
    for backing, key in places:
        if key and (over := backing.pin_over(key.rpartition("/")[0])) is not None:
            pinned = f"{backing.prefix}{over}".removesuffix("/")
            raise path_error(errno.EBUSY, path, f"all of {pinned} is pinned; free that instead")
    for backing, key in places:
        if backing.pins_within(key):
            state.record(c.PinSet(backing.id, key, False))
            if node := state.names.find(_path(backing, key)):
                caching.note_change(state, node.inode)
    return tuple(filter(state.names.find, (_path(*place) for place in places)))


def free(state: State, paths: tuple[str, ...]) -> int:
    """Has the clean, unpinned files among these give up their blocks. How many are done with."""
    work = 0
    for done, path in enumerate(paths):
        while isinstance(file := state.names.find(path), File) and _may_free(state, file):
            if work >= _BLOCKS_AT_ONCE:
                return done
            work += min(len(file.blocks), limits.PAGE_OF_BLOCKS) + _BLOCKS_PER_FILE
            if not caching.drop_blocks(state, file, 0, limits.PAGE_OF_BLOCKS):
                break
    return len(paths)


def _may_free(state: State, file: File) -> bool:
    origin = state.backings.origin(file.inode)
    if origin is None or state.backings.is_pinned(origin) or state.backings.is_being_loaded(origin):
        return False
    return residency.is_clean(state, file)


def _places(state: State, path: str, if_evictable: str) -> list[tuple[Backing, str]]:
    """The backed directories that a path is in or above, each with the key of what it covers."""
    if caching.is_in_evictable(state, path):
        raise path_error(errno.EINVAL, path, f"what is in an evictable directory {if_evictable}")
    if backing := state.backings.covering(path):
        return [(backing, path[len(backing.prefix) :])]
    return [(backing, "") for backing in state.backings.within(path)]


def _path(backing: Backing, key: str) -> str:
    return (backing.prefix + key).removesuffix("/")
