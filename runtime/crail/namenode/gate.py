"""The commit gate, which stands between the dispatcher and every one of the NameNode's calls.

The services only read and change the state. What a call owes to the journal follows from the kind
that its stub declares, and is done here alone:

1. An update is refused unless its entry is sure to fit, since a change cannot be taken back.
2. An update that is sent again gets its first answer, which was journalled with its changes.
3. With `--sync always`, a reply waits until all that it could reveal is committed. That goes for
   reads and errors too, so that no client sees a state which a power cut could undo. Only the
   commonest case is told apart: a file that was found, while other paths are being written.
4. With standbys, a reply waits in the same way until they have it all, whatever `--sync` says.
   And no call is served while one of their promises has run out.
"""

from collections.abc import Callable
from types import CoroutineType
from typing import Any

from crail.namenode.log.compaction import Compactor
from crail.namenode.log.writer import Commits, JournalWriter, until_called_back
from crail.namenode.replication.clock import now
from crail.namenode.replication.shipping import Shipper
from crail.namenode.state import holds
from crail.namenode.state.changes import CallOutcome
from crail.namenode.state.core import State
from crail.rpc.dispatcher import Caller, Handler, Held
from crail.wire import limits, replication
from crail.wire.backing import ListedObject
from crail.wire.blocks import unpack_placed
from crail.wire.calls import Call, CallId, Kind, calls_in
from crail.wire.errors import from_wire, to_wire
from crail.wire.records import Condition

# The room that every update asks for. An entry that uses the reserve is no larger, apart from its
# lists. Other entries can be, but `Compactor.has_room` always adds a margin that covers them.
_USUAL_ENTRY = 4 << 10
# The most that each of these adds to an entry, beside the bytes of its name or value.
_PER_NAME_IN_PATH = 400
_PER_BLOCK = 24
_PER_BLOCK_KEY = 9
_PER_SPLIT_INPUT = 48
_PER_JOB_OUTCOME = 1024
# What write-back notes with one removal or upload.
_NOTED_KEYS = 32 << 10

# Updates that can make or change a file at one path alone, which is the argument at this place.
_WRITES_ONE_PATH = {"put": 0, "remove": 0, "allocate": 1, "publish": 1, "append": 0}
# Reads whose result shows nothing but the file at their first argument.
_READS_ONE_FILE = {"get", "open_file", "hold_file"}
_MOST_PATHS = 4096
# These show nothing of the store, and are what renews a promise.
_FOR_ANY_MEMBER = calls_in(replication)


class UncommittedPaths:
    """The files that uncommitted entries may have changed. Any unknown entry counts for all."""

    def __init__(self, writer: JournalWriter, commits: Commits) -> None:
        self._writer = writer
        self._commits = commits
        # The entries after the first of these indexes, up to the second, are all in `_indexes`.
        self._known_after = self._known_to = writer.written
        self._indexes: dict[str, int] = {}

    def add(self, path: str, after: int) -> None:
        """Notes that what was written after this index concerns one path."""
        if after != self._known_to or len(self._indexes) >= _MOST_PATHS:
            self._known_after = after
            self._indexes.clear()
        self._indexes[path] = self._known_to = self._writer.written

    def may_include(self, path: str) -> bool:
        if self._known_to != self._writer.written:
            return True
        return self._indexes.get(path, self._known_after) > self._commits.committed


class CommitGate:
    def __init__(
        self,
        state: State,
        writer: JournalWriter,
        compactor: Compactor,
        shipper: Shipper | None = None,
    ) -> None:
        self._state = state
        self._writer = writer
        self._compactor = compactor
        self._shipper = shipper
        self._durable: Commits = shipper.durable if shipper else writer
        self._shown: Commits = shipper.shown if shipper else writer
        self._holds_replies = writer.sync_always or shipper is not None
        self._uncommitted = UncommittedPaths(writer, self._shown)
        # What the lists in a call's arguments add to its entry.
        self._list_bytes: dict[str, Callable[..., int]] = {
            "put_many": lambda files, _: _files_bytes(files),
            "put_each": _each_bytes,
            "put_after": lambda path, value, _, files: _files_bytes((*files, (path, value))),
            "publish": self._published_bytes,
            "publish_placed": self._placed_bytes,
            "rewrite": self._placed_bytes,
            "stage": lambda lease, path, _, placed, __: self._placed_bytes(lease, path, placed),
            "give_back": lambda _, released: _PER_BLOCK_KEY * len(released.keys),
            "add_split_inputs": lambda _, inputs, __: sum(
                len(path.encode()) + len(cuts.starts if cuts else b"") + _PER_SPLIT_INPUT
                for path, cuts in inputs
            ),
            "report": lambda _, outcomes: _PER_JOB_OUTCOME * len(outcomes),
            "fill": lambda _, lease, jobs, written: (
                _PER_NAME_IN_PATH * len(jobs) + self._published_bytes(lease, "", written)
            ),
            "remove": lambda *_: _NOTED_KEYS * bool(state.backings.prefixes),
            "note_upload": lambda *_: _NOTED_KEYS,
            "merge_listing": lambda *arguments: _listed_bytes(arguments[3]),
        }

    def __call__(self, call: Call[..., Any], handler: Handler) -> Handler:
        if call.kind in (Kind.UPDATE, Kind.UPDATE_ONCE):
            handler = self._journalled(call, handler)
        if call.always_synced:
            handler = self._held_until_committed(call, handler, self._durable)
        elif self._holds_replies and call.kind is not Kind.SESSION:
            handler = self._held_until_committed(call, handler, self._shown)
        if self._shipper is not None and call not in _FOR_ANY_MEMBER:
            handler = _while_promised(handler, self._shipper)
        return handler

    def _journalled(self, call: Call[..., Any], handler: Handler) -> Handler:
        state, writer, compactor = self._state, self._writer, self._compactor
        unchecked, kept_trees = state.names.kept.unchecked, state.names.kept_trees
        caches = state.caches
        list_bytes = self._list_bytes.get(call.name)
        path_at = _WRITES_ONE_PATH.get(call.name) if self._holds_replies else None

        async def with_room(size: int, *request: Any) -> Any:
            is_full = not await compactor.make_room(size, call.uses_reserve)
            return update(*request, is_full=is_full)

        def update(
            caller: Caller,
            call_id: CallId | None,
            arguments: tuple[Any, ...],
            *,
            is_full: bool = False,
        ) -> Any:
            if call_id and (outcome := state.retries.recall(call_id)):
                if outcome.error is not None:
                    raise from_wire(outcome.error)
                return outcome.result
            size = _USUAL_ENTRY + (list_bytes(*arguments) if list_bytes else 0)
            if not (is_full or compactor.has_room(size, call.uses_reserve)):
                return with_room(size, caller, call_id, arguments)
            error = result = None
            try:
                if is_full:
                    raise compactor.disk_full(_first_text(arguments) or "/")
                result = handler(caller, call_id, arguments)
                # What it has replaced or removed is free at once, unless somebody has it open.
                if (unchecked or kept_trees) and state.unwritten:
                    holds.release_unheld(state)
            except Exception as failure:
                error = to_wire(failure)
                if isinstance(failure, BlockingIOError):
                    # It may lack pages that were freed, and those are usable only once committed.
                    writer.sync_soon()
                raise
            finally:
                if call_id and state.unwritten:
                    # A named tuple's own constructor is slow.
                    state.record(tuple.__new__(CallOutcome, (*call_id, error, result)))
                elif call_id:
                    # It changed nothing, so running it again after a restart would do no harm.
                    state.retries.remember(*call_id, error, result)
                before = writer.written
                writer.write()
                if caches.wants_commit:
                    caches.wants_commit = False
                    writer.sync_soon()
                if path_at is not None:
                    self._uncommitted.add(arguments[path_at], before)
            return result

        return update

    def _held_until_committed(
        self, call: Call[..., Any], handler: Handler, commits: Commits
    ) -> Handler:
        writer, uncommitted = self._writer, self._uncommitted
        reads_one_file = call.name in _READS_ONE_FILE

        async def later(result: Any = None, error: Exception | None = None) -> Any:
            try:
                if error is not None:
                    raise error
                return await result
            finally:
                await commits.until_committed()

        def held(caller: Caller, call_id: CallId | None, arguments: tuple[Any, ...]) -> Any:
            try:
                result = handler(caller, call_id, arguments)
            except Exception as error:
                if commits.committed < writer.written:
                    return later(error=error)
                raise
            if isinstance(result, CoroutineType):
                return later(result)
            if commits.committed == writer.written or (
                reads_one_file and not uncommitted.may_include(arguments[0])
            ):
                return result
            return Held(result, commits.when_committed)

        return held

    def _placed_bytes(self, lease: int, path: str, placed: bytes, *_: object) -> int:
        written = tuple((block.key, block.checksum) for block in unpack_placed(placed))
        return len(placed) + self._published_bytes(lease, path, written)

    def _published_bytes(
        self, lease: int, path: str, written: tuple[tuple[int, int], ...], *_: object
    ) -> int:
        held = self._state.pool.leases.get(lease)
        return sum(_PER_BLOCK + len(held.blocks.get(key) or b"") for key, _ in written if held)


def _while_promised(handler: Handler, shipper: Shipper) -> Handler:
    """Even session calls wait, or DataNodes would stay with a leader that has been replaced."""
    standbys = shipper.standbys

    async def later(*request: Any) -> Any:
        await shipper.until_may_serve()
        result = handler(*request)
        if isinstance(result, Held):
            await until_called_back(result.wait)
            return result.result
        return await result if isinstance(result, CoroutineType) else result

    def promised(caller: Caller, call_id: CallId | None, arguments: tuple[Any, ...]) -> Any:
        if now() < standbys.promised_until:
            return handler(caller, call_id, arguments)
        return later(caller, call_id, arguments)

    return promised


def _files_bytes(files: tuple[tuple[str, bytes], ...]) -> int:
    return sum(len(value) + _PER_NAME_IN_PATH * path.count("/") for path, value in files)


def _each_bytes(
    paths: tuple[str, ...], values: tuple[bytes, ...], _: object, condition: Condition | None
) -> int:
    attrs = len(paths) * limits.ATTRS_BYTES if condition and condition.attrs else 0
    return sum(map(len, values)) + _PER_NAME_IN_PATH * "".join(paths).count("/") + attrs


def _listed_bytes(page: tuple[ListedObject, ...]) -> int:
    """A key is stored in its names, and again in its origin."""
    keys = "/".join([listed[0] for listed in page])
    return 2 * len(keys.encode()) + _PER_NAME_IN_PATH * (keys.count("/") + 1)


def _first_text(value: object) -> str | None:
    """The path or name that a call is about, which is the first text in its arguments."""
    if isinstance(value, tuple):
        return next(filter(None, map(_first_text, value)), None)
    return value if isinstance(value, str) else None
