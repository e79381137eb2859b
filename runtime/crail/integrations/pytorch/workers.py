"""A loader's DataLoader, and the way by which its workers get splits.

The trainer's process takes the splits and holds their leases, since only it knows which samples
have arrived. Each worker asks for its next split through a pipe. A thread answers, because the
trainer may be waiting for that very worker's batch.
"""

import contextlib
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Generator
from multiprocessing.connection import wait
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from crail.client.internal import EpochConsumer, run
from crail.integrations.pytorch.batching import Deliveries, Delivery, Recipe, Task
from crail.wire.splits import SplitAssignment


class HeldTasks:
    """The `Tasks` of one pass, in the trainer's process."""

    def __init__(self, consumer: EpochConsumer, skips: bool) -> None:
        self.consumer = consumer
        self.taken: deque[SplitAssignment] = deque()
        self.failures: dict[int, str] = {}
        self._skips = skips

    def take(self) -> Task | None:
        assignment = self.taken.popleft() if self.taken else run(self.consumer.take())
        if assignment is None:
            return None
        had = self.consumer.progress.partial.get(assignment.number, 0)
        return Task(assignment, had if self._skips else 0)

    def fail(self, number: int, cause: str) -> None:
        self.failures[number] = cause


class _PipedTasks:
    """The `Tasks` in a worker."""

    def __init__(self, pipes: list[Any]) -> None:
        self._pipes = pipes

    def take(self) -> Task | None:
        pipe, trainer = self._pipes[get_worker_info().id], multiprocessing.parent_process()
        assert trainer is not None
        # A forked worker has a copy of the trainer's end, so the pipe outlives the trainer.
        with contextlib.suppress(EOFError, OSError):
            pipe.send(None)
            if pipe in wait([pipe, trainer.sentinel]):
                task: Task | None = pipe.recv()
                return task
        return None

    def fail(self, number: int, cause: str) -> None:
        with contextlib.suppress(OSError):
            self._pipes[get_worker_info().id].send((number, cause))


class Workers:
    """After a round that was cut short, this is fit only to be stopped and closed."""

    def __init__(self, recipe: Recipe, options: dict[str, Any]) -> None:
        pipes = [multiprocessing.Pipe() for _ in range(options.get("num_workers", 0))]
        self._pipes = [ours for ours, _ in pipes]
        self._deliveries = Deliveries(recipe, _PipedTasks([theirs for _, theirs in pipes]))
        self._loader = DataLoader(self._deliveries, None, collate_fn=_unchanged, **options)
        self._server: _TaskServer | None = None
        self._iterator: Any = None
        self.pid = os.getpid()

    def round(self, tasks: HeldTasks) -> Generator[Delivery, None, None]:
        """The deliveries of all workers, until no split is free."""
        if not self._pipes:
            self._deliveries.tasks = tasks
            yield from self._loader
            return
        self._iterator = iter(self._loader)
        self._server = server = _TaskServer(tasks, self._pipes)
        server.start()
        yield from self._iterator
        server.stop()
        self._server = self._iterator = None
        if server.error is not None:
            raise server.error

    def stop(self) -> None:
        """Takes no more splits, and lets the workers end that are waiting for one."""
        if self._server is not None:
            self._server.stop()
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)

    def close(self) -> None:
        """A traceback may refer to the iterator, and would keep its processes alive."""
        if shut_down := getattr(self._iterator, "_shutdown_workers", None):
            shut_down()


class _TaskServer(threading.Thread):
    def __init__(self, tasks: HeldTasks, pipes: list[Any]) -> None:
        super().__init__(name="crail-split-loader", daemon=True)
        self.error: Exception | None = None
        self._tasks, self._pipes = tasks, pipes
        self._stop_asked, self._ask_to_stop = multiprocessing.Pipe(duplex=False)

    def run(self) -> None:
        is_stopping = False
        while not is_stopping:
            is_stopping = self._stop_asked in (ready := wait([*self._pipes, self._stop_asked]))
            for pipe in filter(ready.__contains__, self._pipes):
                if failure := pipe.recv():
                    self._tasks.fail(*failure)
                elif not is_stopping:
                    pipe.send(self._take())

    def stop(self) -> None:
        self._ask_to_stop.send(None)
        if self.is_alive():
            self.join()

    def _take(self) -> Task | None:
        """After an error the workers end, and the trainer gets it with the end of the round."""
        try:
            return None if self.error else self._tasks.take()
        except Exception as error:
            self.error = error
            return None


def _unchanged(delivery: Delivery) -> Delivery:
    return delivery
