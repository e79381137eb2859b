"""Shared transactions, as changes to a head. Time is an argument, and nothing here does I/O.

Peers find each other by a name, and use that name again when they retry. A slow peer's first try
must not join the others' second. So an attempt that failed stays in the head until every rank has
been told of the failure, or until its deadline.
"""

from collections.abc import Collection

from crail.hdf5.container.calls import JoinRequest
from crail.hdf5.container.head import Head, Participant, TransactionAttempt, TransactionFailure

ATTEMPTS = 1024


def attempt_of(head: Head, session: str) -> tuple[TransactionAttempt, Participant] | None:
    """Returns the running attempt that a session takes part in, and its record there."""
    for attempt in head.attempts:
        for peer in attempt.peers if attempt.failure is None else ():
            if peer.session == session:
                return attempt, peer
    return None


def join(head: Head, peer: Participant, wanted: JoinRequest, salt: bytes, now: float) -> Head:
    """Adds a peer to the running attempt, unless it has yet to learn that an earlier one failed."""
    head = expire(head, now)
    named = [attempt for attempt in head.attempts if attempt.name == wanted.name]
    for attempt in named:
        if attempt.failure and attempt.size == wanted.peers and not _has_rank(attempt, peer.rank):
            head = _fail_sessions(head, [peer], attempt.failure)
            return _keep_until_all_told(
                head, attempt, attempt._replace(peers=(*attempt.peers, peer))
            )
    old = next((attempt for attempt in named if attempt.failure is None), None)
    if old is None:
        if len(head.attempts) >= ATTEMPTS:
            raise ValueError(f"a container may have {ATTEMPTS} shared transactions under way")
        new = TransactionAttempt(wanted.name, salt, wanted.peers, now + wanted.timeout, (peer,))
        return head._replace(attempts=(*head.attempts, new))
    deadline = min(old.deadline, now + wanted.timeout)
    new = old._replace(peers=(*old.peers, peer), deadline=deadline)
    head = update(head, old, new)
    if old.size != wanted.peers:
        return abort(head, new, f"its peers expect both {old.size} and {wanted.peers} ranks")
    if _has_rank(old, peer.rank):
        return abort(head, new, f"rank {peer.rank} entered it twice")
    return head


def abort(head: Head, attempt: TransactionAttempt, cause: str) -> Head:
    failure = TransactionFailure("aborted", f"transaction {attempt.name!r} was aborted: {cause}")
    head = _fail_sessions(head, attempt.peers, failure)
    return _keep_until_all_told(head, attempt, attempt._replace(failure=failure))


def abort_waiting_for(head: Head, sessions: Collection[str], how: str) -> Head:
    """Aborts the attempts that wait for these sessions."""
    for session in sessions:
        if found := attempt_of(head, session):
            head = abort(head, found[0], f"rank {found[1].rank} {how}")
    return head


def expire(head: Head, now: float) -> Head:
    """Aborts the attempts whose deadlines have passed, and forgets them."""
    for attempt in head.attempts:
        if attempt.failure is None and attempt.deadline <= now:
            done = {peer.rank for peer in attempt.peers if peer.batch}
            late = [rank for rank in range(attempt.size) if rank not in done]
            head = abort(head, attempt, f"it timed out waiting for ranks {late[:16]}")
    running = tuple(attempt for attempt in head.attempts if attempt.deadline > now)
    return head if running == head.attempts else head._replace(attempts=running)


def update(head: Head, old: TransactionAttempt, new: TransactionAttempt | None) -> Head:
    attempts = (new if attempt == old else attempt for attempt in head.attempts)
    return head._replace(attempts=tuple(attempt for attempt in attempts if attempt))


def _keep_until_all_told(head: Head, old: TransactionAttempt, failed: TransactionAttempt) -> Head:
    all_told = {peer.rank for peer in failed.peers} >= set(range(failed.size))
    return update(head, old, None if all_told else failed)


def _has_rank(attempt: TransactionAttempt, rank: int) -> bool:
    return any(peer.rank == rank for peer in attempt.peers)


def _fail_sessions(head: Head, peers: Collection[Participant], failure: TransactionFailure) -> Head:
    return head.with_sessions(
        {
            peer.session: session._replace(sequence=peer.sequence, failure=failure)
            for peer in peers
            if (session := head.sessions.get(peer.session))
        }
    )
