"""Shared transactions, as changes to a head. Time is an argument, and nothing here does I/O."""

from collections.abc import Collection

from crail.hdf5.container.calls import Enlistment
from crail.hdf5.container.head import Attempt, Failure, Head, Participant

ATTEMPTS = 1024


def attempt_of(head: Head, session: str) -> tuple[Attempt, Participant] | None:
    """The open attempt that a session takes part in, and its place there."""
    for attempt in head.attempts:
        for peer in attempt.peers if attempt.failure is None else ():
            if peer.session == session:
                return attempt, peer
    return None


def join(head: Head, peer: Participant, wanted: Enlistment, salt: bytes, now: float) -> Head:
    """A rank's nth entry under a name belongs to the nth attempt, so attempts never mix."""
    head = expire(head, now)
    named = [attempt for attempt in head.attempts if attempt.name == wanted.name]
    for attempt in named:
        if attempt.failure and attempt.size == wanted.peers and not _has(attempt, peer.rank):
            head = _settle(head, [peer], attempt.failure)
            return _keep(head, attempt, attempt._replace(peers=(*attempt.peers, peer)))
    old = next((attempt for attempt in named if attempt.failure is None), None)
    if old is None:
        if len(head.attempts) >= ATTEMPTS:
            raise ValueError(f"a container may have {ATTEMPTS} shared transactions under way")
        new = Attempt(wanted.name, salt, wanted.peers, now + wanted.timeout, (peer,))
        return head._replace(attempts=(*head.attempts, new))
    deadline = min(old.deadline, now + wanted.timeout)
    new = old._replace(peers=(*old.peers, peer), deadline=deadline)
    head = update(head, old, new)
    if old.size != wanted.peers:
        return abort(head, new, f"its peers expect both {old.size} and {wanted.peers} ranks")
    if _has(old, peer.rank):
        return abort(head, new, f"rank {peer.rank} entered it twice")
    return head


def abort(head: Head, attempt: Attempt, cause: str) -> Head:
    failure = Failure("aborted", f"transaction {attempt.name!r} was aborted: {cause}")
    head = _settle(head, attempt.peers, failure)
    return _keep(head, attempt, attempt._replace(failure=failure))


def lose(head: Head, sessions: Collection[str], how: str) -> Head:
    """Aborts the attempts that wait for these sessions."""
    for session in sessions:
        if found := attempt_of(head, session):
            head = abort(head, found[0], f"rank {found[1].rank} {how}")
    return head


def expire(head: Head, now: float) -> Head:
    for attempt in head.attempts:
        if attempt.failure is None and attempt.deadline <= now:
            done = {peer.rank for peer in attempt.peers if peer.batch}
            late = [rank for rank in range(attempt.size) if rank not in done]
            head = abort(head, attempt, f"it timed out waiting for ranks {late[:16]}")
    running = tuple(attempt for attempt in head.attempts if attempt.deadline > now)
    return head if running == head.attempts else head._replace(attempts=running)


def update(head: Head, old: Attempt, new: Attempt | None) -> Head:
    attempts = (new if attempt == old else attempt for attempt in head.attempts)
    return head._replace(attempts=tuple(attempt for attempt in attempts if attempt))


def _keep(head: Head, old: Attempt, failed: Attempt) -> Head:
    all_told = {peer.rank for peer in failed.peers} >= set(range(failed.size))
    return update(head, old, None if all_told else failed)


def _has(attempt: Attempt, rank: int) -> bool:
    return any(peer.rank == rank for peer in attempt.peers)


def _settle(head: Head, peers: Collection[Participant], failure: Failure) -> Head:
    return head.with_sessions(
        {
            peer.session: session._replace(sequence=peer.sequence, failure=failure)
            for peer in peers
            if (session := head.sessions.get(peer.session))
        }
    )
