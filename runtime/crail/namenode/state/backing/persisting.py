"""What a client that waits for the bucket is told, and how it decides conflicts."""

import errno
import itertools
import shlex
from collections.abc import Iterator

from crail.namenode.state import tracking
from crail.namenode.state.backed import Backing
from crail.namenode.state.backing import outcomes
from crail.namenode.state.backing.ordering import LONGEST_CHAIN, Need, next_for
from crail.namenode.state.backing.work import Work
from crail.namenode.state.changes import KeyPending
from crail.namenode.state.core import State
from crail.wire.backing import Keep
from crail.wire.errors import path_error

_DECIDED_AT_ONCE = 32
# So many of the keys that a client waits for go before all others.
_HURRIED = 128
_MOVING_SECONDS = 2.0


def places(state: State, path: str) -> list[tuple[Backing, str]]:
    """The backed directories that a path concerns, each with the key or prefix."""
    if backing := state.backings.covering(path):
        return [(backing, path[len(backing.prefix) :])]
    return [(backing, "") for backing in state.backings.within(path)]


def require_place(state: State, path: str) -> None:
    found = places(state, path)
    is_pending = any(next(state.pending.of(b.id).keys.under(key), None) for b, key in found)
    if not (state.names.find(path) or is_pending or path in state.pending.removed_paths):
        state.backings.require_listed(path)
        raise path_error(errno.ENOENT, path)
    if not found:
        cause = "it is in no backed directory, so no bucket will get it"
        raise path_error(errno.EINVAL, path, f"{cause}; see `crail backing --write-back`")


def decide(state: State, path: str, keep: Keep, now: float) -> bool:
    """Ends some of the conflicts at and beneath a path. Returns whether that was all of them."""
    conflicts = (
        (backing, key)
        for backing, top in places(state, path)
        for key in state.pending.of(backing.id).conflicts.under(top)
    )
    for backing, key in list(itertools.islice(conflicts, _DECIDED_AT_ONCE)):
        if (pending := state.pending.of(backing.id).get(key)) is None:
            continue
        if keep == "store":
            outcomes.keep_store(state, pending)
        else:
            outcomes.keep_bucket(state, backing, pending, now)
    return next(conflicts, None) is None


def look_over(state: State, work: Work, path: str, top: str, mark: int) -> Iterator[OSError | None]:
    """Yields None for each key that it looks at. At the end it yields what is in the way, if any.

    Only the changes from before the id `mark` count. A `BlockingIOError` means "not yet".
    """
    awaited: list[str] = []
    stuck: list[KeyPending] = []
    for pending in work.writes.keys.under(top):
        yield None
        if not _is_owed(state, work.backing, pending, mark):
            continue
        first = _first_in_line(state, work, pending)
        failure = work.writes.failures.get(first.key)
        if first.conflict and next_for(state, work.backing, first).need is Need.DECISION:
            stuck = stuck or [first]
        elif failure and failure.id > mark and failure.code != errno.EAGAIN:
            yield path_error(failure.code, work.backing.prefix + first.key, failure.cause)
            return
        else:
            awaited.append(first.key)
            if len(awaited) >= _HURRIED:
                break
    for key in reversed(awaited):
        work.writes.hurry(key, mark)
    if awaited:
        yield _not_yet(state, work, path, awaited[0])
    elif stuck:
        yield _conflict(work, stuck[0])


def _is_owed(state: State, backing: Backing, pending: KeyPending, mark: int) -> bool:
    """A file from before the mark may even have left the directory since, and come back."""
    if tracking.owed_since(pending) <= mark:
        return True
    file = tracking.file_at(state, backing, pending.key)
    return file is not None and file.id <= mark


def _first_in_line(state: State, work: Work, pending: KeyPending) -> KeyPending:
    """The key itself, or the one that it is waiting for."""
    for _ in range(LONGEST_CHAIN):
        need, _, after = next_for(state, work.backing, pending)
        if need is not Need.TURN or (other := work.writes.keys.get(after)) is None:
            break
        pending = other
    return pending


def _not_yet(state: State, work: Work, path: str, key: str) -> OSError:
    backing, writes = work.backing, work.writes
    if not backing.write_back:
        cause = f"{backing.path} is read-only now; start its servers with --write-back"
        return path_error(errno.EROFS, path, cause)
    trouble = next(filter(None, (server.trouble for server in work.servers)), None)
    failure = writes.failures.get(key)
    is_busy = writes.by_key or writes.is_resting(key)
    is_moving = state.clock.uptime - writes.keys.moved_at < _MOVING_SECONDS
    if is_moving or (work.servers and is_busy and not (trouble or failure)):
        return path_error(errno.EINPROGRESS, path, "it is being written back")
    cause = trouble or (failure.cause if failure and work.servers else backing.delay)
    return path_error(errno.EAGAIN, path, f"it is not in {backing.url} yet: {cause}")


def _conflict(work: Work, pending: KeyPending) -> OSError:
    at, count = work.backing.prefix + pending.key, len(work.writes.keys.conflicts)
    reason = pending.conflict[0] if pending.conflict else ""
    others = f" (one of {count} conflicts; see `crail status`)" if count > 1 else ""
    remedy = f"run `crail persist {shlex.quote(at)}` with --keep store or --keep bucket"
    return path_error(errno.ESTALE, at, f"{reason}{others}; {remedy}")
