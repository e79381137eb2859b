"""Rebuilds the state from the journal, without recording any change or taking the lead.

Reading the journal does tidy its directory: it drops a torn tail, and what a snapshot has replaced.
"""

import gc

from crail.namenode.log import format1
from crail.namenode.log.entries import Entry, UnknownRecord, unpack_entry
from crail.namenode.log.files import Damaged
from crail.namenode.log.journal import Journal
from crail.namenode.log.recovery import StoredEntry
from crail.namenode.state.core import State, StoreSettings


def replay(journal: Journal, settings: StoreSettings) -> State:
    state = State(settings)
    gc.disable()  # Replay makes no cycles, and looking for them would make it quadratic.
    try:
        is_migrated = True
        for stored in journal.read():
            if not is_migrated and stored.format > 1:
                format1.migrate_ttls(state)
            is_migrated = stored.format > 1
            entry = _unpack(stored, state)
            if not stored.in_snapshot:
                _check_follows(journal, stored, entry, state)
            apply_entry(state, entry)
        if not is_migrated:
            format1.migrate_ttls(state)
    finally:
        gc.freeze()
        gc.enable()
    return state


def apply_entry(state: State, entry: Entry) -> None:
    state.clock.epoch, state.clock.index = entry.epoch, entry.last_index
    for change in entry.changes:
        state.apply(change)


def _unpack(stored: StoredEntry, state: State) -> Entry:
    try:
        if stored.format > 1:
            return unpack_entry(stored.payload)
        # Format 1 has no indexes, so its changes are numbered as they are read. Nothing more is
        # ever written in it, so every replay gives them the same numbers.
        changes = format1.unpack_changes(stored.payload)
        return Entry(0, 0 if stored.in_snapshot else state.clock.index + len(changes), changes)
    except UnknownRecord as error:
        cause = f"it has {error}, which this NameNode does not know"
        raise Damaged(stored.path, cause, "run the newer release that wrote it") from None


def _check_follows(journal: Journal, stored: StoredEntry, entry: Entry, state: State) -> None:
    first, clock = entry.last_index - len(entry.changes) + 1, state.clock
    if first != clock.index + 1 or entry.epoch < clock.epoch:
        raise journal.recovery.refusal(
            stored.path,
            stored.offset,
            f"change {first} of epoch {entry.epoch} follows change {clock.index} of epoch "
            f"{clock.epoch}, so a part of the journal is missing or from another backup",
        )
