"""The garbage collector, which frees the nodes and data files that no kept version needs.

A version is kept while it is the newest, has a name, or has a reader. The collector marks and
sweeps in a thread of its own, so commits need no reference counts, and a server that is killed
leaves nothing to repair. A sweep's cost grows with the container, so the time between sweeps grows
with the time that the last one took.
"""

import errno
import logging
import math
import threading
import time

from crail.client.blocking.client import Client
from crail.hdf5.container.directory import (
    DATA,
    NODES,
    OWN_NAMES,
    generation_of,
)
from crail.hdf5.container.head import Head
from crail.hdf5.container.marks import Marks, References, references_of
from crail.hdf5.container.pins import Kept, pinned
from crail.hdf5.server import shared
from crail.hdf5.server.memory import ServedDirectory, ServerMemory
from crail.hdf5.server.updater import HeadUpdater
from crail.net.host import memory_limit
from crail.wire.errors import describe
from crail.wire.paths import normalize

log = logging.getLogger(__name__)

# A session is ended when it has been silent for this multiple of the lease time.
_SESSION_LEASE_TIMES = 1.5
_LEASE_CHECK_SECONDS = 2.0
_IDLE_SECONDS = 60.0
# With more containers than this, one that nobody has open is forgotten at once.
_MOST_CONTAINERS = 256
# What a name in a node's references takes in memory, with its share of the rest.
_REFERENCE_BYTES = 120
_MIN_SWEEP_INTERVAL = 0.25
_INTERVAL_PER_MARK_TIME = 10
# Once this many data files have been written since the last sweep, the next comes sooner.
_URGENT_FILES = 4


class CollectedContainer(HeadUpdater):
    """A container that this server has used lately, with the times of its next sweep and check."""

    def __init__(self, directory: ServedDirectory) -> None:
        super().__init__(directory)
        # Sweep soon, in case a server was killed before it could.
        self.sweep_at = time.monotonic() + _LEASE_CHECK_SECONDS
        self.lease_check_at = time.monotonic() + _LEASE_CHECK_SECONDS
        self.new_files = 0
        self.sweep_interval = _MIN_SWEEP_INTERVAL
        self._sweeping = threading.Lock()
        # What was pinned at the last sweep.
        self._pins: set[Kept | None] = set()

    def sweep(self) -> None:
        with self._sweeping:
            self.sweep_at, self.new_files = math.inf, 0
            began = time.monotonic()
            # List before reading the head. A file that was stored after the head was read would
            # look like garbage.
            nodes, files = self.directory.names(NODES), self.directory.names(DATA)
            # A copy into this directory keeps everything, and may end while the head is read.
            earlier = pinned(self.directory)
            _, head = self.directory.read_head()
            self._pins = earlier | pinned(self.directory)
            if None in self._pins:
                return
            reachable, needed = self._mark(head)
            self.sweep_interval = max(
                _MIN_SWEEP_INTERVAL, _INTERVAL_PER_MARK_TIME * (time.monotonic() - began)
            )
            self.directory.remove(
                DATA, (f for f in files if f not in needed and _is_finished(f, head))
            )
            self.directory.remove(
                NODES, (node for node in nodes if _is_dead(node, reachable, head))
            )

    def expire_sessions(self, now: float) -> bool:
        """Ends the sessions whose leases have lapsed.

        Returns whether there were any sessions or pins.
        """
        self.lease_check_at = now + _LEASE_CHECK_SECONDS
        _, head = self.directory.read_head()
        if dead := self.directory.lapsed(head.sessions, _SESSION_LEASE_TIMES):
            self.update(
                lambda h, _: shared.abort_waiting_for(h, dead, "died").with_sessions(
                    dict.fromkeys(dead)
                )
            )
            self.sweep_at = now
        if any(session.writer and id not in dead for id, session in head.sessions.items()):
            self._put_off_expiry()
        if self._pins and self._pins != pinned(self.directory):
            self.sweep_at = now
        return bool(head.sessions or self._pins)

    def _put_off_expiry(self) -> None:
        """Stores the head again when half of a ttl has passed, so a live writer keeps its work."""
        stat = self.directory.client.stat(self.directory.head_path)
        if stat.expires is not None and time.time() > (stat.mtime + stat.expires) / 2:
            self.update(lambda head, _: head._replace())

    def _mark(self, head: Head) -> tuple[set[bytes], set[str]]:
        """Returns the nodes and the data files that are needed."""
        marks = Marks(self.directory, self._references_of)
        marks.add(head.open_versions(), head.snapshots)
        for kept in filter(None, self._pins):
            # The pin may be from a container that was at this path before.
            try:
                marks.add([kept.version], kept.snapshots)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return marks.nodes, marks.files

    def _references_of(self, name: bytes, holds_objects: bool) -> References:
        """They are cached, so that a sweep reads only the nodes that are new."""
        memory = self.directory.memory
        if known := memory.references.get(name):
            return known
        with memory.work():
            node = memory.nodes.get(name) or self.directory.read_node(name)
            children, files = found = references_of(node, holds_objects)
        weight = _REFERENCE_BYTES * (3 + len(children) + len(files))
        return memory.references.add(name, found, weight)


def _is_dead(node: str, reachable: set[bytes], head: Head) -> bool:
    return (
        OWN_NAMES[NODES].fullmatch(node) is not None
        and bytes.fromhex(node) not in reachable
        and generation_of(node) <= head.generation
    )


def _is_finished(file: str, head: Head) -> bool:
    """Whether the transaction that wrote a data file has ended, so it cannot commit it later."""
    if (match := OWN_NAMES[DATA].fullmatch(file)) is None:
        return False
    session = head.sessions.get(match[1])
    return session is None or int(match[2]) < session.uploads


class Collector:
    """Holds the containers that are in use, and does their sweeps and lease checks when due."""

    def __init__(self, client: Client, memory: ServerMemory | None = None) -> None:
        self._memory = memory or ServerMemory(memory_limit())
        self._client = client
        self._containers: dict[str, CollectedContainer] = {}
        self._wake = threading.Event()

    def container(self, path: str) -> CollectedContainer:
        path = normalize(path)
        container = self._containers.get(path)
        if container is None:
            container = self._containers.setdefault(
                path, CollectedContainer(ServedDirectory(self._client, path, self._memory))
            )
        return container

    def expect_garbage(self, container: CollectedContainer, new_files: int = 0) -> None:
        """Schedules a sweep. It comes sooner if much data has been written since the last one."""
        container.new_files += new_files
        interval = (
            container.sweep_interval / _INTERVAL_PER_MARK_TIME
            if container.new_files >= _URGENT_FILES
            else container.sweep_interval
        )
        if (at := time.monotonic() + interval) < container.sweep_at:
            container.sweep_at = at
            self._wake.set()

    def run(self) -> None:
        while True:
            self._wake.clear()
            for container in list(self._containers.values()):
                self._run_due_work(container, time.monotonic())
            due = min(
                (min(w.sweep_at, w.lease_check_at) for w in list(self._containers.values())),
                default=1e18,
            )
            self._wake.wait(min(max(due - time.monotonic(), 0.005), _LEASE_CHECK_SECONDS))

    def _run_due_work(self, container: CollectedContainer, now: float) -> None:
        path = container.directory.path
        try:
            if container.sweep_at <= now:
                container.sweep()
            if container.lease_check_at <= now and not container.expire_sessions(now):
                container.forget_head()
                is_crowded = len(self._containers) > _MOST_CONTAINERS
                idle_seconds = 0 if is_crowded else _IDLE_SECONDS
                if now - container.last_used > idle_seconds and container.sweep_at == math.inf:
                    del self._containers[path]
        except Exception as error:
            code = getattr(error, "errno", None)
            # The container is gone, or is not one that this server can read.
            if code in (errno.ENOENT, errno.EINVAL, errno.ENOTDIR, errno.ENOTSUP):
                if container.last_used < now:
                    del self._containers[path]
                return
            # ESTALE only means that another replica has swept a later generation meanwhile.
            if code != errno.ESTALE:
                log.warning("cannot collect in %s: %s", path, describe(error))
            container.sweep_at = now + _LEASE_CHECK_SECONDS
