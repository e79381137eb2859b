"""Copies files: large ones as streams and small ones in batches, several at once."""

import functools
import posixpath
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError

from crail.cli.copying.backend import CHUNK, Backend
from crail.cli.copying.progress import Progress, show_progress
from crail.cli.copying.walk import Copy, Tree
from crail.cli.failures import PathErrors, is_fatal

_SMALL_FILE = 256 << 10
# How long an interrupted copy waits for its threads to clear up.
_GRACE_SECONDS = 1.0


class Transfer:
    def __init__(self, target: Backend, jobs: int, errors: PathErrors) -> None:
        self._target = target
        self._jobs = jobs
        self._errors = errors
        self._stopped = threading.Event()
        self._broken_containers: set[str] = set()
        self.outcomes: dict[str, bool] = {}
        """For each target that is done with, whether it was written or its error reported."""

    def renewed(self) -> "Transfer":
        """Returns one that can go on after a fatal error, which stops this one for good."""
        transfer = Transfer(self._target, self._jobs, self._errors)
        transfer.outcomes, transfer._broken_containers = self.outcomes, self._broken_containers
        return transfer

    def make_directories(self, tree: Tree, directories: Iterable[str]) -> None:
        """Takes out of the tree whatever lies in a directory that could not be made."""
        failed: set[str] = set()
        for directory in directories:
            if not _is_beneath_any(directory, failed):
                failed.add(directory)
                with self._errors.catch():
                    self._target.mkdir(directory)
                    failed.remove(directory)
        if failed:
            leave_out(tree, failed)

    def copy(self, files: Sequence[Copy], quiet: bool) -> None:
        names = defaultdict(set)
        for directory, name in (posixpath.split(copy.target) for copy in files):
            names[directory].add(name)
        for directory in names:
            self._target.remove_leftovers(directory, names[directory])
        try:
            with show_progress("Copied", [copy.entry.size for copy in files], quiet) as progress:
                work = functools.partial(self._copy, progress=progress)
                parts = [copy for copy in files if not copy.is_head]
                self.for_each_batch(parts, work)
                broken = self._broken_containers
                heads = [copy for copy in files if copy.is_head and copy.container not in broken]
                self.for_each_batch(heads, work)
                for head in heads:
                    if self.outcomes[head.target]:
                        with self._errors.catch():
                            self._target.finish_container(head.container)
        finally:
            self._target.abort_writes()

    def read(self, backend: Backend, path: str, progress: Progress) -> Iterator[bytes]:
        for chunk in backend.read(path):
            if self._stopped.is_set():
                raise CancelledError
            yield chunk
            progress.advance(len(chunk))

    def for_each_batch(self, files: Sequence[Copy], work: Callable[[list[Copy]], None]) -> None:
        groups: dict[Backend, list[Copy]] = defaultdict(list)
        for copy in files:
            groups[copy.backend].append(copy)
        shared: list[list[Copy]] = []
        for source, group in groups.items():
            ranks = source.plan_reads([copy.source for copy in group])
            ordered = [group[index] for index in sorted(range(len(group)), key=ranks.__getitem__)]
            is_thread_safe = source.is_thread_safe and self._target.is_thread_safe
            for batch in _batches(ordered, min(source.batch_size, self._target.batch_size)):
                # A pipe stays on the main thread: it may block for ever, and Ctrl-C interrupts
                # only that thread. So does a single file, which needs no other.
                if is_thread_safe and batch[0].entry.size is not None and len(files) > 1:
                    shared.append(batch)
                else:
                    work(batch)
        self._run_threads(iter(shared), min(self._jobs, len(shared)), work)

    def _run_threads(
        self, batches: Iterator[list[Copy]], count: int, work: Callable[[list[Copy]], None]
    ) -> None:
        """Unlike a ThreadPoolExecutor, this lets the program end while a thread waits on a peer."""
        outcomes = queue.SimpleQueue[BaseException | None]()
        lock = threading.Lock()

        def take() -> list[Copy] | None:
            with lock:
                return None if self._stopped.is_set() else next(batches, None)

        def run() -> None:
            try:
                while batch := take():
                    work(batch)
            except BaseException as error:
                outcomes.put(error)
            else:
                outcomes.put(None)

        threads = [threading.Thread(target=run, daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                if error := outcomes.get():
                    raise error
        except BaseException:
            self._stopped.set()
            deadline = time.monotonic() + _GRACE_SECONDS
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(max(0, deadline - time.monotonic()))
            raise

    def _copy(self, batch: list[Copy], progress: Progress) -> None:
        """If a batch fails, each file is tried on its own, to report which."""
        contents: dict[str, bytes] = {}
        if len(batch) > 1:
            try:
                read = batch[0].backend.read_many([copy.source for copy in batch])
                contents = dict(zip((copy.target for copy in batch), read, strict=True))
                self._target.write_many(contents)
                progress.advance(sum(map(len, read)), len(batch))
                self.outcomes.update(dict.fromkeys(contents, True))
                return
            except (OSError, ValueError) as error:
                if is_fatal(error) or self._stopped.is_set():
                    raise
        for copy in batch:
            is_written = False
            with self._errors.catch():
                self._write(copy, contents.get(copy.target), progress)
                is_written = True
            self.outcomes[copy.target] = is_written
            if not is_written:
                self._broken_containers.add(copy.container)

    def _write(self, copy: Copy, data: bytes | None, progress: Progress) -> None:
        chunks = self.read(copy.backend, copy.source, progress) if data is None else [data]
        try:
            self._target.write(copy.target, chunks, copy.entry.size)
        except (OSError, ValueError):
            if self._stopped.is_set():  # The command is ending, and has closed its connections.
                raise CancelledError from None
            raise
        progress.advance(len(data or b""), files=1)


def leave_out(tree: Tree, paths: set[str]) -> None:
    """Takes these targets out of the tree, with all that lies beneath them."""
    tree.is_whole = False
    tree.directories = [path for path in tree.directories if not _is_beneath_any(path, paths)]
    tree.leave_out_heads({c.container for c in tree.files if _is_beneath_any(c.target, paths)})
    tree.files = [copy for copy in tree.files if not _is_beneath_any(copy.target, paths)]


def _is_beneath_any(path: str, tops: set[str]) -> bool:
    while tops and path:
        if path in tops or f"{path}/" in tops:
            return True
        path = path.rpartition("/")[0]
    return False


def _batches(files: Iterable[Copy], limit: int) -> Iterator[list[Copy]]:
    """Groups small files. A source that is read by one thread keeps its order."""
    batch: list[Copy] = []
    total = 0
    for copy in files:
        size = copy.entry.size
        is_large = size is None or size > _SMALL_FILE
        ends_batch = is_large and not copy.backend.is_thread_safe
        if batch and (ends_batch or len(batch) >= limit or total >= CHUNK):
            yield batch
            batch, total = [], 0
        if is_large:
            yield [copy]
        else:
            batch.append(copy)
            total += size or 0
    if batch:
        yield batch
