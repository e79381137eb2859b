"""Makes a container's next version from the batches of one transaction."""

import time
from collections.abc import Mapping

from crail.hdf5.container.calls import CommitRequest
from crail.hdf5.container.data import DataFiles
from crail.hdf5.container.directory import ContainerDirectory, NewNodes
from crail.hdf5.container.head import Head, SessionRecord, TransactionFailure, Version
from crail.hdf5.container.tree import EMPTY
from crail.hdf5.iod import operations
from crail.hdf5.iod.conflicts import ConflictError, WriterBatch, replay
from crail.hdf5.iod.pending import PendingVersion
from crail.hdf5.iod.records import DataExtent
from crail.hdf5.iod.view import VersionView


def commit(
    directory: ContainerDirectory,
    head: Head,
    nodes: NewNodes,
    requests: Mapping[str, CommitRequest],
    label: str = "",
) -> Head:
    """Commits the requests as one version, or fails them all. Their sessions move to the newest."""
    failure = None
    try:
        head = _next_version(directory, head, nodes, requests, label)
    except ConflictError as error:
        failure = TransactionFailure("conflict", str(error))
    return head.with_sessions(
        {
            id: SessionRecord(head.newest, head.sessions[id].writer, sequence, uploads, failure)
            for id, (sequence, uploads, _, _) in requests.items()
        }
    )


def _next_version(
    directory: ContainerDirectory,
    head: Head,
    nodes: NewNodes,
    requests: Mapping[str, CommitRequest],
    label: str,
) -> Head:
    number = head.newest.number + 1
    target = head.newest
    replacing = any(request.replace for request in requests.values())
    if replacing:
        target, label = target._replace(root=EMPTY, epoch=number), "replace"
        running = tuple(attempt for attempt in head.attempts if attempt.failure is None)
        head = head._replace(snapshots=EMPTY, attempts=running)
    batches = []
    for id, request in requests.items():
        base = target if replacing else head.sessions[id].version
        if batch := _operations(directory, request.batch):
            if base.epoch != target.epoch:
                raise ConflictError("the container was replaced by another writer")
            batches.append(WriterBatch(VersionView(directory.tree(base.root)), base.number, batch))
    if not (batches or replacing):
        return head
    others = {
        session.version.number
        for id, session in head.sessions.items()
        if session.writer and id not in requests
    }
    tree = directory.tree(target.root)
    pending = PendingVersion(tree, number)
    replay(pending, batches, list(others))
    version = Version(number, tree.update(pending.changes(), nodes.save), target.epoch, time.time())
    return head.with_version(version, sum(len(batch.operations) for batch in batches), label)


def _operations(
    directory: ContainerDirectory, batch: bytes | DataExtent | None
) -> list[operations.Operation]:
    if isinstance(batch, DataExtent):
        return operations.unpack(DataFiles(directory, session="").read(batch))
    return [] if batch is None else operations.unpack(batch)
