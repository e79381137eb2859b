"""Makes a container's next version from the batches of one transaction."""

import time
from collections.abc import Mapping

from crail.hdf5.container.calls import Submission
from crail.hdf5.container.data import DataFiles
from crail.hdf5.container.directory import ContainerDirectory, NewNodes
from crail.hdf5.container.head import Failure, Head, Opening, Version
from crail.hdf5.container.tree import EMPTY
from crail.hdf5.iod import operations
from crail.hdf5.iod.conflicts import Batch, ConflictError, replay
from crail.hdf5.iod.pending import Draft
from crail.hdf5.iod.records import Extent
from crail.hdf5.iod.view import View


def commit(
    directory: ContainerDirectory,
    head: Head,
    nodes: NewNodes,
    submissions: Mapping[str, Submission],
    label: str = "",
) -> Head:
    """Settles every session that submits, and moves it to the version that is then the newest."""
    failure = None
    try:
        head = _next_version(directory, head, nodes, submissions, label)
    except ConflictError as error:
        failure = Failure("conflict", str(error))
    return head.with_sessions(
        {
            id: Opening(head.newest, head.sessions[id].writer, sequence, uploads, failure)
            for id, (sequence, uploads, _, _) in submissions.items()
        }
    )


def _next_version(
    directory: ContainerDirectory,
    head: Head,
    nodes: NewNodes,
    submissions: Mapping[str, Submission],
    label: str,
) -> Head:
    number = head.newest.number + 1
    onto = head.newest
    replacing = any(submission.replace for submission in submissions.values())
    if replacing:
        onto, label = onto._replace(root=EMPTY, epoch=number), "replace"
        running = tuple(attempt for attempt in head.attempts if attempt.failure is None)
        head = head._replace(snapshots=EMPTY, attempts=running)
    batches = []
    for id, submission in submissions.items():
        base = onto if replacing else head.sessions[id].version
        if batch := _operations(directory, submission.batch):
            if base.epoch != onto.epoch:
                raise ConflictError("the container was replaced by another writer")
            batches.append(Batch(View(directory.tree(base.root)), base.number, batch))
    if not (batches or replacing):
        return head
    others = {
        session.version.number
        for id, session in head.sessions.items()
        if session.writer and id not in submissions
    }
    tree = directory.tree(onto.root)
    draft = Draft(tree, number)
    replay(draft, batches, list(others))
    version = Version(number, tree.update(draft.changes(), nodes.save), onto.epoch, time.time())
    return head.with_version(version, sum(len(batch.operations) for batch in batches), label)


def _operations(
    directory: ContainerDirectory, batch: bytes | Extent | None
) -> list[operations.Operation]:
    if isinstance(batch, Extent):
        batch = bytes(DataFiles(directory, session="").read(batch))
    return [] if batch is None else operations.unpack(batch)
