"""Makes a container's next version from the batches of one transaction."""

import errno
import time
from collections.abc import Mapping

from crail.hdf5.container.calls import CommitRequest
from crail.hdf5.container.data import DataFiles
from crail.hdf5.container.directory import NewNodes
from crail.hdf5.container.head import Head, SessionRecord, TransactionFailure, Version
from crail.hdf5.container.tree import EMPTY
from crail.hdf5.iod.batches import OperationTooLarge, PackedBatch
from crail.hdf5.iod.conflicts import ConflictError, TooManyOperations, WriterBatch, replay
from crail.hdf5.iod.records import DataExtent
from crail.hdf5.iod.view import VersionView
from crail.hdf5.server.building import NextVersion
from crail.hdf5.server.memory import BYTES_PER_SHARED_OPERATION, ServedDirectory
from crail.wire.errors import path_error
from crail.wire.quantities import format_size


def commit(
    directory: ServedDirectory,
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
    except (OperationTooLarge, TooManyOperations) as error:
        raise _too_large(directory, error) from None
    return head.with_sessions(
        {
            id: SessionRecord(head.newest, head.sessions[id].writer, sequence, uploads, failure)
            for id, (sequence, uploads, _, _) in requests.items()
        }
    )


def _next_version(
    directory: ServedDirectory,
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
        head = head._replace(attempts=running)
    batches, count = [], 0
    for id, request in requests.items():
        base = target if replacing else head.sessions[id].version
        if request.batch is not None and (batch := _open_batch(directory, request.batch)).count:
            count += batch.count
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
    if len(batches) > 1:
        directory.memory.reserve(count * BYTES_PER_SHARED_OPERATION)
    pending = NextVersion(directory, nodes, target.root, number)
    replay(pending, batches, list(others), directory.memory.shared_operations)
    version = Version(number, pending.finish(), target.epoch, time.time())
    return head.with_version(version, count, label)


def _open_batch(directory: ServedDirectory, batch: bytes | DataExtent) -> PackedBatch:
    if not isinstance(batch, DataExtent):
        return PackedBatch.of(batch)
    files = DataFiles(directory, session="")

    def read(offset: int, count: int) -> memoryview:
        directory.memory.reserve(count)
        return files.read(DataExtent(batch.file, batch.offset + offset, count))

    return PackedBatch(read, batch.size, directory.memory.largest_operation)


def _too_large(directory: ServedDirectory, error: Exception) -> OSError:
    memory = directory.memory
    if isinstance(error, OperationTooLarge):
        what = f"an attribute or user block of over {format_size(memory.largest_operation)}"
    else:
        what = f"a shared transaction of over {memory.shared_operations:,} changes"
    cause = f"the commit was refused: {what} does not fit the ObjectServer's"
    remedy = "raise its memory limit, or commit less at once"
    return path_error(errno.ENOMEM, directory.path, f"{cause} {format_size(memory.size)}; {remedy}")
