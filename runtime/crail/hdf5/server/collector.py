"""The garbage collector, which frees the nodes and data files that no kept version needs.

A version is kept while it is the newest, has a name, or is read by a session. The collector marks
and sweeps in a thread of its own, so commits need no reference counts, and a server that is killed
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
    ContainerDirectory,
    generation_of,
)
from crail.hdf5.container.head import Head
from crail.hdf5.iod.view import files_in
from crail.hdf5.server import shared
from crail.hdf5.server.updater import HeadUpdater
from crail.wire.errors import describe
from crail.wire.paths import normalize

log = logging.getLogger(__name__)

# A session is ended when it has been silent for this multiple of the lease time.
_SESSION_LEASE_TIMES = 1.5
_LEASE_CHECK_SECONDS = 2.0
_IDLE_SECONDS = 60.0
_MIN_SWEEP_INTERVAL = 0.25
_INTERVAL_PER_MARK_TIME = 10
# Once this many data files have been written since the last sweep, the next comes sooner.
_URGENT_FILES = 4


class CollectedContainer(HeadUpdater):
    """A container that this server has used lately, with the times of its next sweep and check."""

    def __init__(self, directory: ContainerDirectory) -> None:
        super().__init__(directory)
        # Sweep soon, in case a server was killed before it could.
        self.sweep_at = time.monotonic() + _LEASE_CHECK_SECONDS
        self.lease_check_at = time.monotonic() + _LEASE_CHECK_SECONDS
        self.new_files = 0
        self.sweep_interval = _MIN_SWEEP_INTERVAL
        self._sweeping = threading.Lock()
        # Each node's children and data files, so that a sweep reads only the nodes that are new.
        self._reachable: dict[bytes, tuple[tuple[bytes, ...], frozenset[str]]] = {}

    def sweep(self) -> None:
        with self._sweeping:
            self.sweep_at, self.new_files = math.inf, 0
            began = time.monotonic()
            # List before reading the head. A file that was stored after the head was read would
            # look like garbage.
            nodes, files = self.directory.names(NODES), self.directory.names(DATA)
            _, head = self.directory.read_head()
            self._mark(head)
            self.sweep_interval = max(
                _MIN_SWEEP_INTERVAL, _INTERVAL_PER_MARK_TIME * (time.monotonic() - began)
            )
            needed = {file for _, own in self._reachable.values() for file in own}
            self.directory.remove(
                DATA, (f for f in files if f not in needed and _is_finished(f, head))
            )
            self.directory.remove(NODES, (node for node in nodes if self._is_dead(node, head)))

    def expire_sessions(self, now: float) -> bool:
        """Ends the sessions whose leases have lapsed.

        Returns whether there were any sessions.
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
        return bool(head.sessions)

    def _mark(self, head: Head) -> None:
        named = [version for _, version in self.directory.snapshots(head)]
        waiting = [version.root for version in (*head.open_versions(), *named)]
        reachable = {}
        for names, holds_objects in (waiting, True), ([head.snapshots], False):
            while names:
                if (name := names.pop()) and name not in reachable:
                    reachable[name] = self._reachable.get(name) or self._references_of(
                        name, holds_objects
                    )
                    names += reachable[name][0]
        self._reachable = reachable

    def _references_of(
        self, name: bytes, holds_objects: bool
    ) -> tuple[tuple[bytes, ...], frozenset[str]]:
        level, keys, values = self.directory.read_node(name)
        if level:
            return values, frozenset()
        rows = zip(keys, values, strict=True) if holds_objects else ()
        return (), frozenset(file for row in rows for file in files_in(*row))

    def _is_dead(self, node: str, head: Head) -> bool:
        return (
            OWN_NAMES[NODES].fullmatch(node) is not None
            and bytes.fromhex(node) not in self._reachable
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

    def __init__(self, client: Client) -> None:
        self._client = client
        self._containers: dict[str, CollectedContainer] = {}
        self._wake = threading.Event()

    def container(self, path: str) -> CollectedContainer:
        path = normalize(path)
        container = self._containers.get(path)
        if container is None:
            container = self._containers.setdefault(
                path, CollectedContainer(ContainerDirectory(self._client, path))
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
            unused = container.lease_check_at <= now and not container.expire_sessions(now)
            if (
                unused
                and now - container.last_used > _IDLE_SECONDS
                and container.sweep_at == math.inf
            ):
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
