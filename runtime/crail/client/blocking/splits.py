"""A worker's side of splits: taking them, keeping their leases, and reading them."""

import contextlib
import functools
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Self

import xxhash

from crail.client.blocking.flights import read_bytes
from crail.client.blocking.reader import Reader
from crail.client.blocking.session import ClientSession
from crail.client.blocking.source import Source
from crail.client.core.records import next_record
from crail.net.backoff import Backoff
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.framing import encode
from crail.wire.quantities import format_size, parse_size
from crail.wire.records import SplitAssignment, SplitMode, SplitPlan, Worker

_MODES = ("broadcast", "queue", "local")

_left_early: "weakref.WeakSet[Shift]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_left_early.clear)


def plan(
    paths: list[str], size: int | str | None, mode: SplitMode, delimiter: bytes | None, lease: float
) -> SplitPlan:
    size = None if size is None else parse_size(size)
    if size is not None and not 0 < size <= limits.MAX_CAPACITY:
        most = format_size(limits.MAX_CAPACITY)
        raise ValueError(f"a split's size is from 1 byte to {most}, or None for whole files")
    if mode not in _MODES:
        raise ValueError(f"the mode is 'broadcast', 'queue' or 'local', not {mode!r}")
    if delimiter is not None:
        if not isinstance(delimiter, bytes):
            raise TypeError(f"the delimiter is bytes, such as b'\\n', not {delimiter!r}")
        if not 0 < len(delimiter) <= limits.DELIMITER_BYTES:
            raise ValueError(f"a delimiter has 1 to {limits.DELIMITER_BYTES} bytes")
    if not isinstance(lease, int | float) or not 0 < lease < math.inf:
        raise ValueError(f"the lease is a positive number of seconds, not {lease!r}")
    return SplitPlan(xxhash.xxh3_128_digest(encode(paths)), size, mode, delimiter, float(lease))


def checked_name(what: str, name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= limits.LABEL_LENGTH:
        raise ValueError(f"{what} is a text of 1 to {limits.LABEL_LENGTH} characters, not {name!r}")
    return name


class Split:
    """A part of one file. Leaving `with` marks it done, or by an exception hands it back.

    With a delimiter, `offset` and `size` are those of its whole records, and may take a read.
    """

    def __init__(self, handout: SplitAssignment, shift: "Shift") -> None:
        self.index = handout.number
        self.path = handout.path
        self._handout = handout
        self._shift = shift
        self._settled = False

    @property
    def offset(self) -> int:
        return self._bounds[0]

    @property
    def size(self) -> int:
        return self._bounds[1] - self._bounds[0]

    def read(self) -> bytes:
        """Raises ESTALE if the file has been replaced or removed since the splits were made."""
        source = self._open()
        start, end = self._bounds
        return read_bytes(source, start, end - start)

    def done(self) -> None:
        self._settle(done=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.done()
        else:
            # If this fails too, the lease does the same a little later.
            with contextlib.suppress(OSError, ValueError):
                self._settle(done=False)

    def __del__(self) -> None:
        if not self._settled:
            self._shift.dropped.add((self._handout.id, self.index))

    def __repr__(self) -> str:
        return f"<crail.Split {self.index} of {self.path!r}>"

    @functools.cached_property
    def _bounds(self) -> tuple[int, int]:
        start, delimiter = self._handout.offset, self._handout.delimiter
        end = start + self._handout.size
        if delimiter is None or self._handout.size == self._handout.file_size:
            return start, end
        with Reader(self._open()) as file:
            find = functools.partial(next_record, file.pread, file.size, delimiter)
            return find(start), find(end)

    def _open(self) -> Source:
        link, handout = self._shift.link, self._handout
        opened = link.ask(self.path, calls.reopen, self.path, handout.inode, handout.offset)
        # What has been appended since is no part of the input.
        size = handout.file_size
        return Source(link, self.path, opened._replace(size=size, head=opened.head[:size]))

    def _settle(self, done: bool) -> None:
        if not self._settled:
            self._shift.settle(self._handout.id, self.index, done)
            self._settled = True


class Shift:
    """One loop over a set of splits. It renews the leases of those that it holds.

    Once the loop is left early, by an exception say, a split that nobody refers to any more can
    never be done, so it is handed back.
    """

    def __init__(self, link: ClientSession, name: str, worker: str | None) -> None:
        self.link = link
        self._name = checked_name("the name of splits", name)
        self._worker_name = None if worker is None else checked_name("a worker", str(worker))
        self._lock = threading.Lock()
        self._held: set[tuple[int, int]] = set()
        self._renewing = self._left_early = False
        self.dropped: set[tuple[int, int]] = set()

    def splits(self, wait: bool) -> Iterator[Split]:
        # Only now, since a loop may be made in one process and run in its forked child.
        process = _process_id(os.getpid())
        name = self._worker_name or process
        self._worker = Worker(name, xxhash.xxh3_64_intdigest(f"{process}/{name}".encode()) >> 1)
        for earlier in list(_left_early):
            earlier._hand_back_dropped()
        try:
            yield from self._take(wait)
        except BaseException:
            self._left_early = True
            _left_early.add(self)
            raise

    def settle(self, id: int, index: int, done: bool) -> None:
        try:
            self.link.ask(self._name, calls.settle_split, id, self._worker, index, done)
        finally:
            self._held.discard((id, index))

    def _take(self, wait: bool) -> Iterator[Split]:
        def ask() -> SplitAssignment | bool:
            location = self.link.settings.location
            return self.link.ask(self._name, calls.take_split, self._name, self._worker, location)

        reply, backoff = ask(), None
        while reply:
            if isinstance(reply, SplitAssignment):
                self._hold(reply)
                backoff = None
                yield Split(reply, self)
            elif wait:
                # The others' leases bound this wait: a split that they drop comes here.
                backoff = backoff or Backoff(math.inf)
                backoff.pause()
            else:
                return
            try:
                reply = ask()
            except FileNotFoundError:
                return  # Another worker saw the end first, and has cleared up.

    def _hand_back_dropped(self) -> None:
        if self._left_early:
            for id, index in self.dropped.copy() & self._held.copy():
                with contextlib.suppress(OSError, ValueError):
                    self.settle(id, index, done=False)

    def _hold(self, handout: SplitAssignment) -> None:
        with self._lock:
            self._held.add((handout.id, handout.number))
            if not self._renewing:
                threading.Thread(
                    target=self._renew, args=(handout.lease,), name="crail-splits", daemon=True
                ).start()
                self._renewing = True

    def _renew(self, lease: float) -> None:
        while True:
            time.sleep(min(lease / 4, 10))
            self._hand_back_dropped()
            with self._lock:
                held = self._held.copy()
                if not held or self.link.closed:
                    self._renewing = False
                    return
            for id in {id for id, _ in held}:
                indexes = tuple(index for its_id, index in held if its_id == id)
                with contextlib.suppress(OSError, ValueError):
                    if not self.link.namenode.call(calls.renew_splits, id, self._worker, indexes):
                        self._held -= {(id, index) for index in indexes}


@functools.cache
def _process_id(pid: int) -> str:
    """Unlike a pid, this differs between pods, and between a process and its successor."""
    return secrets.token_hex(8)
