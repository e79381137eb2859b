"""What each call does to a container. Handlers block on the store, so they run in threads."""

import errno
import secrets
import time

from crail.hdf5.container.calls import Enlistment, Mode, ReadContext, Receipt, Submission
from crail.hdf5.container.directory import LEASES, ContainerDirectory, NewNodes, snapshot_keys
from crail.hdf5.container.head import SESSIONS, Failure, Head, Opening, Participant, Version
from crail.hdf5.iod.records import Extent
from crail.hdf5.server import commits, shared
from crail.hdf5.server.collector import Collector, Ward
from crail.wire.errors import path_error
from crail.wire.framing import encode

_PEER_CHECK_SECONDS = 0.5


class Handlers:
    """See crail.container.calls."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def open_container(
        self, path: str, session: str, mode: Mode, version: int | str | None
    ) -> ReadContext:
        ward = self._collector.ward(path)
        if mode != "read" and version is not None:
            raise ValueError("only the newest version can be written")
        if mode in ("create", "write or create"):
            ward.create(session)

        def enter(head: Head, _: NewNodes) -> Head:
            if mode == "create" and head.id != session:
                raise path_error(errno.EEXIST, path)
            if session in head.sessions:
                return head
            if len(head.sessions) >= SESSIONS:
                raise path_error(errno.EMFILE, path, f"the container is open {SESSIONS} times")
            found = _find_version(ward.directory, head, version)
            return head.with_sessions({session: Opening(found, writer=mode != "read")})

        head = ward.update(enter)
        return ReadContext(head.id, head.sessions[session].version)

    def close_container(self, path: str, session: str) -> None:
        ward = self._collector.ward(path)

        def leave(head: Head, _: NewNodes) -> Head:
            own = _session(head, path, session)
            if own.writer or own.version != head.newest:
                self._collector.expect_garbage(ward)
            return shared.lose(head, [session], "closed its file").with_sessions({session: None})

        ward.update(leave)

    def commit(self, path: str, session: str, submission: Submission) -> Receipt | None:
        ward = self._collector.ward(path)
        new_files = 0

        def submit(head: Head, nodes: NewNodes) -> Head:
            nonlocal new_files
            head = shared.expire(head, time.time())
            own = _session(
                head, path, session, to_write=bool(submission.batch or submission.replace)
            )
            if own.sequence >= submission.sequence:
                return head
            new_files = submission.uploads - own.uploads
            if shared.attempt_of(head, session):
                return _finish(ward.directory, head, nodes, session, submission)
            return commits.commit(ward.directory, head, nodes, {session: submission})

        head = ward.update(submit)
        self._collector.expect_garbage(ward, new_files)
        return _receipt(head, session, submission.sequence)

    def join(
        self, path: str, session: str, sequence: int, enlistment: Enlistment
    ) -> bytes | Receipt:
        if enlistment.rank >= enlistment.peers:
            raise ValueError(f"rank {enlistment.rank} is not one of {enlistment.peers} peers")

        def enter(head: Head, _: NewNodes) -> Head:
            own = _session(head, path, session, to_write=True)
            if own.sequence >= sequence or shared.attempt_of(head, session):
                return head
            peer = Participant(enlistment.rank, session, sequence)
            return shared.join(head, peer, enlistment, secrets.token_bytes(8), time.time())

        head = self._collector.ward(path).update(enter)
        if found := shared.attempt_of(head, session):
            return found[0].salt
        return Receipt(head.sessions[session].version, head.sessions[session].failure)

    def outcome(self, path: str, session: str, sequence: int) -> Receipt | None:
        ward = self._collector.ward(path)

        def check(head: Head, _: NewNodes) -> Head:
            _session(head, path, session)
            head = shared.expire(head, time.time())
            return shared.lose(head, _dead_peers(ward, head), "died")

        return _receipt(ward.update(check), session, sequence)

    def withdraw(self, path: str, session: str, sequence: int, cause: str) -> Receipt:
        def give_up(head: Head, _: NewNodes) -> Head:
            own = _session(head, path, session)
            if own.sequence >= sequence:
                return head
            if shared.attempt_of(head, session):
                return shared.lose(head, [session], cause)
            settled = own._replace(sequence=sequence, failure=Failure("aborted", cause))
            return head.with_sessions({session: settled})

        own = self._collector.ward(path).update(give_up).sessions[session]
        return Receipt(own.version, own.failure)

    def snapshot(self, path: str, session: str, name: str) -> None:
        ward = self._collector.ward(path)

        def add(head: Head, nodes: NewNodes) -> Head:
            version = _session(head, path, session, to_write=True).version
            named = ward.directory.find_snapshot(head, name)
            if named == version:
                return head
            if named:
                raise path_error(errno.EEXIST, path, f"snapshot {name!r} is version {named.number}")
            rows = [(key, encode(version)) for key in snapshot_keys(name, version.number)]
            tree = ward.directory.tree(head.snapshots)
            return head._replace(snapshots=tree.update(rows, nodes.save))

        ward.update(add)

    def remove_snapshot(self, path: str, session: str, name: str) -> None:
        ward = self._collector.ward(path)

        def remove(head: Head, nodes: NewNodes) -> Head:
            _session(head, path, session, to_write=True)
            named = ward.directory.find_snapshot(head, name)
            if named is None:
                return head
            rows = [(key, None) for key in snapshot_keys(name, named.number)]
            tree = ward.directory.tree(head.snapshots)
            return head._replace(snapshots=tree.update(rows, nodes.save))

        ward.update(remove)
        self._collector.expect_garbage(ward)

    def collect(self, path: str) -> None:
        self._collector.ward(path).sweep()


def _session(head: Head, path: str, id: str, to_write: bool = False) -> Opening:
    session = head.sessions.get(id)
    if session is None:
        cause = "this file is no longer open: it was closed, its lease lapsed, or it was removed"
        raise path_error(errno.ESTALE, path, cause)
    if to_write and not session.writer:
        raise path_error(errno.EBADF, path, "the container is open for reading only")
    return session


def _receipt(head: Head, session: str, sequence: int) -> Receipt | None:
    own = head.sessions[session]
    return Receipt(own.version, own.failure) if own.sequence >= sequence else None


def _find_version(directory: ContainerDirectory, head: Head, wanted: int | str | None) -> Version:
    if wanted is None:
        return head.newest
    if isinstance(wanted, int) and not 0 <= wanted <= head.newest.number:
        cause = f"no version {wanted}; the newest is {head.newest.number}"
        raise path_error(errno.ENOENT, directory.path, cause)
    found = next((version for version in head.open_versions() if version.number == wanted), None)
    if found := found or directory.find_snapshot(head, wanted):
        return found
    if isinstance(wanted, str):
        raise path_error(errno.ENOENT, directory.path, f"no snapshot named {wanted!r}")
    cause = f"version {wanted} has been collected; snapshot() keeps a version"
    raise path_error(errno.ESTALE, directory.path, cause)


def _finish(
    directory: ContainerDirectory, head: Head, nodes: NewNodes, session: str, submission: Submission
) -> Head:
    """Notes a peer's batch. The last one to finish commits them all, in the same swap."""
    found = shared.attempt_of(head, session)
    if found is None or submission.replace or not isinstance(submission.batch, Extent):
        raise ValueError("a peer's batch must be in a data file")
    attempt, own = found
    done = own._replace(uploads=submission.uploads, batch=submission.batch)
    peers = tuple(done if peer is own else peer for peer in attempt.peers)
    if sum(peer.batch is not None for peer in peers) < attempt.size:
        return shared.update(head, attempt, attempt._replace(peers=peers))
    submissions = {p.session: Submission(p.sequence, p.uploads, p.batch) for p in sorted(peers)}
    head = shared.update(head, attempt, None)
    return commits.commit(directory, head, nodes, submissions, attempt.name)


def _dead_peers(ward: Ward, head: Head) -> list[str]:
    if time.monotonic() - ward.peers_checked < _PEER_CHECK_SECONDS:
        return []
    ward.peers_checked = time.monotonic()
    leases = set(ward.directory.names(LEASES))
    peers = (peer for attempt in head.attempts if not attempt.failure for peer in attempt.peers)
    return [peer.session for peer in peers if peer.session not in leases]
