"""What each call does to a container. Handlers block on the store, so they run in threads.

Most are a function from the container's head to a new one. That is stored by compare-and-swap, and
the function runs again if another replica was first, so replicas need no lock between them.
"""

import errno
import secrets
import time

from crail.hdf5.container.calls import (
    CommitOutcome,
    CommitRequest,
    JoinRequest,
    OpenMode,
    ReadContext,
)
from crail.hdf5.container.directory import ContainerDirectory, NewNodes, snapshot_keys
from crail.hdf5.container.head import (
    SESSIONS,
    Head,
    Participant,
    SessionRecord,
    TransactionFailure,
)
from crail.hdf5.container.pins import find_version
from crail.hdf5.iod.records import DataExtent
from crail.hdf5.server import commits, shared
from crail.hdf5.server.collector import CollectedContainer, Collector
from crail.hdf5.server.memory import ServedDirectory
from crail.wire.errors import path_error
from crail.wire.framing import encode

_RETURNED_BYTES = 24 << 10
_PEER_CHECK_SECONDS = 0.5
# A peer that is silent for this multiple of the lease time aborts its transaction.
_PEER_LEASE_TIMES = 0.5


class Handlers:
    """Implements the calls of `crail.hdf5.container.calls`.

    Most define a function from the old head to the new one. `HeadUpdater.update` may run that
    function several times, if other replicas change the head meanwhile.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def open_container(
        self, path: str, session: str, mode: OpenMode, version: int | str | None
    ) -> ReadContext:
        container = self._collector.container(path)
        if mode != "read" and version is not None:
            raise ValueError("only the newest version can be written")
        if mode not in ("read", "write"):
            container.create(session)

        def enter(head: Head, _: NewNodes) -> Head:
            if mode == "create" and head.id != session:
                raise path_error(errno.EEXIST, path)
            if session in head.sessions:
                return head
            if len(head.sessions) >= SESSIONS:
                raise path_error(errno.EMFILE, path, f"the container is open {SESSIONS} times")
            if mode == "replace":
                head = _without_other_writers(container.directory, head, session)
            found = find_version(container.directory, head, version)
            return head.with_sessions({session: SessionRecord(found, writer=mode != "read")})

        head = container.update(enter)
        return ReadContext(head.id, head.sessions[session].version)

    def close_container(self, path: str, session: str) -> None:
        container = self._collector.container(path)

        def leave(head: Head, _: NewNodes) -> Head:
            own = _session(head, path, session)
            if own.writer or own.version != head.newest:
                self._collector.expect_garbage(container)
            return shared.abort_waiting_for(head, [session], "closed its file").with_sessions(
                {session: None}
            )

        container.update(leave)

    def commit(self, path: str, session: str, request: CommitRequest) -> CommitOutcome | None:
        container = self._collector.container(path)
        new_files = 0
        saved: NewNodes | None = None

        def submit(head: Head, nodes: NewNodes) -> Head:
            nonlocal new_files, saved
            head, saved = shared.expire(head, time.time()), nodes
            own = _session(head, path, session, to_write=bool(request.batch or request.replace))
            if own.sequence >= request.sequence:
                return head
            new_files = request.uploads - own.uploads
            if request.replace:
                head = _without_other_writers(container.directory, head, session)
            if shared.attempt_of(head, session):
                return _finish_peer(container.directory, head, nodes, session, request)
            return commits.commit(container.directory, head, nodes, {session: request})

        head = container.update(submit)
        self._collector.expect_garbage(container, new_files)
        outcome = _outcome_of(head, session, request.sequence)
        if outcome and saved:
            return CommitOutcome(*outcome[:2], saved.last_saved(_RETURNED_BYTES))
        return outcome

    def join(
        self, path: str, session: str, sequence: int, request: JoinRequest
    ) -> bytes | CommitOutcome:
        if request.rank >= request.peers:
            raise ValueError(f"rank {request.rank} is not one of {request.peers} peers")

        def enter(head: Head, _: NewNodes) -> Head:
            own = _session(head, path, session, to_write=True)
            if own.sequence >= sequence or shared.attempt_of(head, session):
                return head
            peer = Participant(request.rank, session, sequence)
            return shared.join(head, peer, request, secrets.token_bytes(8), time.time())

        head = self._collector.container(path).update(enter)
        if found := shared.attempt_of(head, session):
            return found[0].salt
        return CommitOutcome(head.sessions[session].version, head.sessions[session].failure)

    def outcome(self, path: str, session: str, sequence: int) -> CommitOutcome | None:
        container = self._collector.container(path)

        def check(head: Head, _: NewNodes) -> Head:
            _session(head, path, session)
            head = shared.expire(head, time.time())
            return shared.abort_waiting_for(head, _dead_peers(container, head), "died")

        return _outcome_of(container.update(check), session, sequence)

    def withdraw(self, path: str, session: str, sequence: int, cause: str) -> CommitOutcome:
        def give_up(head: Head, _: NewNodes) -> Head:
            own = _session(head, path, session)
            if own.sequence >= sequence:
                return head
            if shared.attempt_of(head, session):
                return shared.abort_waiting_for(head, [session], cause)
            settled = own._replace(sequence=sequence, failure=TransactionFailure("aborted", cause))
            return head.with_sessions({session: settled})

        own = self._collector.container(path).update(give_up).sessions[session]
        return CommitOutcome(own.version, own.failure)

    def snapshot(self, path: str, session: str, name: str) -> None:
        container = self._collector.container(path)

        def add(head: Head, nodes: NewNodes) -> Head:
            version = _session(head, path, session, to_write=True).version
            named = container.directory.find_snapshot(head, name)
            if named == version:
                return head
            # A script that is run again replaces the container, and may take its names anew.
            if named and named.epoch >= version.epoch:
                raise path_error(errno.EEXIST, path, f"snapshot {name!r} is version {named.number}")
            rows: dict[bytes, bytes | None] = {}
            if named:
                rows = dict.fromkeys(snapshot_keys(name, named.number))
                self._collector.expect_garbage(container)
            rows |= dict.fromkeys(snapshot_keys(name, version.number), encode(version))
            tree = container.directory.tree(head.snapshots)
            return head._replace(snapshots=tree.update(sorted(rows.items()), nodes.save))

        container.update(add)

    def remove_snapshot(self, path: str, session: str, name: str) -> None:
        container = self._collector.container(path)

        def remove(head: Head, nodes: NewNodes) -> Head:
            _session(head, path, session, to_write=True)
            named = container.directory.find_snapshot(head, name)
            if named is None:
                return head
            rows = [(key, None) for key in snapshot_keys(name, named.number)]
            tree = container.directory.tree(head.snapshots)
            return head._replace(snapshots=tree.update(rows, nodes.save))

        container.update(remove)
        self._collector.expect_garbage(container)

    def collect(self, path: str) -> None:
        self._collector.container(path).sweep()


def _session(head: Head, path: str, id: str, to_write: bool = False) -> SessionRecord:
    session = head.sessions.get(id)
    if session is None:
        cause = "this file is no longer open: it was closed, its lease lapsed, or it was removed"
        raise path_error(errno.ESTALE, path, cause)
    if to_write and not session.writer:
        raise path_error(errno.EBADF, path, "the container is open for reading only")
    return session


def _outcome_of(head: Head, session: str, sequence: int) -> CommitOutcome | None:
    own = head.sessions[session]
    return CommitOutcome(own.version, own.failure) if own.sequence >= sequence else None


def _without_other_writers(directory: ContainerDirectory, head: Head, session: str) -> Head:
    """Ends the sessions of the writers that have died, and raises if any other lives."""
    dead = directory.require_no_live_writer(head, session)
    return shared.abort_waiting_for(head, dead, "died").with_sessions(dict.fromkeys(dead))


def _finish_peer(
    directory: ServedDirectory, head: Head, nodes: NewNodes, session: str, request: CommitRequest
) -> Head:
    """Records a peer's batch. The last peer to finish commits them all, in the same swap."""
    found = shared.attempt_of(head, session)
    if found is None or request.replace or not isinstance(request.batch, DataExtent):
        raise ValueError("a peer's batch must be in a data file")
    attempt, own = found
    done = own._replace(uploads=request.uploads, batch=request.batch)
    peers = tuple(done if peer is own else peer for peer in attempt.peers)
    if sum(peer.batch is not None for peer in peers) < attempt.size:
        return shared.update(head, attempt, attempt._replace(peers=peers))
    requests = {p.session: CommitRequest(p.sequence, p.uploads, p.batch) for p in sorted(peers)}
    head = shared.update(head, attempt, None)
    return commits.commit(directory, head, nodes, requests, attempt.name)


def _dead_peers(container: CollectedContainer, head: Head) -> list[str]:
    """Returns the peers whose leases have lapsed.

    Peers poll often, so most calls skip the check.
    """
    if time.monotonic() - container.peers_checked < _PEER_CHECK_SECONDS:
        return []
    container.peers_checked = time.monotonic()
    peers = (peer for attempt in head.attempts if not attempt.failure for peer in attempt.peers)
    return container.directory.lapsed((peer.session for peer in peers), _PEER_LEASE_TIMES)
