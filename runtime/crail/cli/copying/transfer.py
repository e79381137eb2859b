"""Carries out a plan: large files as streams and small ones in batches, several at once."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from crail.cli.copying.place import CHUNK, Place
from crail.cli.copying.plan import Copy, Plan
from crail.cli.copying.progress import Progress
from crail.cli.failures import Problems, concerns_every_path

_SMALL_FILE = 256 << 10


def transfer(plan: Plan, jobs: int, progress: Progress, problems: Problems) -> None:
    copier = _Copier(plan.target.place, progress, problems)
    # A pipe may block for good, and only the main thread can be interrupted.
    here = [copy for copy in plan.files if copy.size is None or len(plan.files) == 1]
    for copy in here:
        copier.copy([copy])
    if len(here) == len(plan.files):
        return
    pool = ThreadPoolExecutor(jobs)
    try:
        for done in as_completed([pool.submit(copier.copy, each) for each in _batches(plan)]):
            done.result()
    finally:
        copier.stopped.set()
        pool.shutdown(cancel_futures=True)


class _Copier:
    def __init__(self, target: Place, progress: Progress, problems: Problems) -> None:
        self.stopped = threading.Event()
        self._target = target
        self._progress = progress
        self._problems = problems

    def copy(self, batch: list[Copy]) -> None:
        if len(batch) > 1 and self._copy_together(batch):
            return
        for copy in batch:
            with self._problems.noted():
                self._target.write(copy.target, self._chunks(copy))
                self._progress.advance(files=1)

    def _copy_together(self, batch: list[Copy]) -> bool:
        """False if some file failed. Copying each alone then tells which."""
        try:
            contents = batch[0].place.read_many([copy.source for copy in batch])
            targets = (copy.target for copy in batch)
            self._target.write_many(dict(zip(targets, contents, strict=True)))
        except (OSError, ValueError) as error:
            if concerns_every_path(error):
                raise
            return False
        self._progress.advance(sum(map(len, contents)), len(batch))
        return True

    def _chunks(self, copy: Copy) -> Iterator[bytes]:
        for chunk in copy.place.read(copy.source):
            if self.stopped.is_set():
                raise CancelledError
            yield chunk
            self._progress.advance(len(chunk))


def _batches(plan: Plan) -> Iterator[list[Copy]]:
    """The files of known size. Small ones from one place go together."""
    batch: list[Copy] = []
    size = 0
    for copy in plan.files:
        if copy.size is None:
            continue
        if copy.size > _SMALL_FILE:
            yield [copy]
            continue
        most = min(copy.place.batch_size, plan.target.place.batch_size)
        if batch and (len(batch) >= most or size >= CHUNK or copy.place != batch[0].place):
            yield batch
            batch, size = [], 0
        batch.append(copy)
        size += copy.size
    if batch:
        yield batch
