"""Carries out a plan: large files as streams and small ones in batches, several at once."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from crail.cli.copying.backend import CHUNK, Backend
from crail.cli.copying.plan import Copy, Plan
from crail.cli.copying.progress import Progress
from crail.cli.failures import PathErrors, is_fatal

_SMALL_FILE = 256 << 10


def transfer(plan: Plan, jobs: int, progress: Progress, errors: PathErrors) -> None:
    copier = _Copier(plan.target.backend, progress, errors)
    # Pipes are copied on the main thread: they may block for ever, and Ctrl-C interrupts only that
    # thread. So is a single file, which needs no pool.
    inline = [copy for copy in plan.files if copy.size is None or len(plan.files) == 1]
    for copy in inline:
        copier.copy([copy])
    if len(inline) == len(plan.files):
        return
    pool = ThreadPoolExecutor(jobs)
    try:
        for done in as_completed([pool.submit(copier.copy, each) for each in _batches(plan)]):
            done.result()
    finally:
        copier.stopped.set()
        pool.shutdown(cancel_futures=True)


class _Copier:
    def __init__(self, target: Backend, progress: Progress, errors: PathErrors) -> None:
        self.stopped = threading.Event()
        self._target = target
        self._progress = progress
        self._errors = errors

    def copy(self, batch: list[Copy]) -> None:
        if len(batch) > 1 and self._copy_together(batch):
            return
        for copy in batch:
            with self._errors.catch():
                self._target.write(copy.target, self._chunks(copy))
                self._progress.advance(files=1)

    def _copy_together(self, batch: list[Copy]) -> bool:
        """Returns False if any file failed. The caller then copies each alone, to report which."""
        try:
            contents = batch[0].backend.read_many([copy.source for copy in batch])
            targets = (copy.target for copy in batch)
            self._target.write_many(dict(zip(targets, contents, strict=True)))
        except (OSError, ValueError) as error:
            if is_fatal(error):
                raise
            return False
        self._progress.advance(sum(map(len, contents)), len(batch))
        return True

    def _chunks(self, copy: Copy) -> Iterator[bytes]:
        for chunk in copy.backend.read(copy.source):
            if self.stopped.is_set():
                raise CancelledError
            yield chunk
            self._progress.advance(len(chunk))


def _batches(plan: Plan) -> Iterator[list[Copy]]:
    """Groups small files from one backend into batches. Files of unknown size are left out."""
    batch: list[Copy] = []
    size = 0
    for copy in plan.files:
        if copy.size is None:
            continue
        if copy.size > _SMALL_FILE:
            yield [copy]
            continue
        limit = min(copy.backend.batch_size, plan.target.backend.batch_size)
        if batch and (len(batch) >= limit or size >= CHUNK or copy.backend != batch[0].backend):
            yield batch
            batch, size = [], 0
        batch.append(copy)
        size += copy.size
    if batch:
        yield batch
