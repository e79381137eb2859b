"""`crail.LocalCluster`, which starts a whole cluster as child processes."""

import atexit
import importlib.util
import os
import secrets
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, Self

from crail import Client, connect
from crail.local.processes import ProcessGroup, Server
from crail.wire import limits
from crail.wire.addresses import ClusterAddress
from crail.wire.arena import arena_size
from crail.wire.quantities import format_size, parse_size

_SHARED_MEMORY = Path("/dev/shm")
_JOURNAL_ROOM = 64 << 20
_MAX_SERVERS = 64


class LocalCluster:
    """A NameNode and `datanodes` DataNodes of `capacity` each, as processes on loopback.

    Its data lies in memory and goes with it, unless `directory` names where to keep it. It has an
    ObjectServer when the hdf5 extra is installed. Nothing outlives it or its process. With
    `namenodes` above one, the others stand by.
    """

    def __init__(
        self,
        datanodes: int = 1,
        capacity: str | int = "256Mi",
        *,
        directory: str | os.PathLike[str] | None = None,
        replication: int = 1,
        objectservers: int | None = None,
        namenodes: int = 1,
    ) -> None:
        if objectservers is None:
            objectservers = int(importlib.util.find_spec("h5py") is not None)
        _check_count("namenodes", namenodes, 1, limits.NAMENODES)
        _check_count("datanodes", datanodes, 0, _MAX_SERVERS)
        _check_count("objectservers", objectservers, 0, _MAX_SERVERS)
        _check_count("replication", replication, 1, limits.REPLICATION)
        if replication > max(datanodes, 1):
            raise ValueError(f"replication={replication} needs {replication} datanodes or more")
        size = parse_size(capacity)
        if size < limits.MIN_CAPACITY:
            least = format_size(limits.MIN_CAPACITY)
            raise ValueError(f"a capacity of {capacity!r} is too small; the least is {least}")
        if directory and (kept := len(list(Path(directory).glob("datanode-*/arena")))) > datanodes:
            raise ValueError(f"{directory} holds the blocks of {kept} DataNodes; start that many")
        if directory and (kept := 1 + len(list(Path(directory).glob("namenode-?/")))) > namenodes:
            # Any of them may be the only one that has the last changes.
            raise ValueError(f"{directory} holds the journals of {kept} NameNodes; start that many")

        self.token = secrets.token_urlsafe(24)
        scratch = None if directory else _scratch_directory(datanodes * arena_size(size))
        self._directory = scratch or Path(directory or "").absolute()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._environment = {
            "CRAIL_TOKEN": self.token,
            "CRAIL_TOKEN_FILE": "",
            "CRAIL_TRANSPORT": "auto",
        }
        self._group = ProcessGroup(scratch)
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        # Stop at exit and not when this object is collected, since its clients may outlive it.
        atexit.register(self._group.close)
        try:
            # Scratch data goes with the cluster, so syncing it would save nothing.
            sync = "always" if directory else "interval"
            settings = "--replication", str(replication), "--sync", sync
            self.url = self._environment["CRAIL_URL"] = self._start_namenodes(namenodes, settings)
            servers = [self._start_datanode(number, size) for number in range(datanodes)]
            for number in range(objectservers):
                servers.append(self._start("objectserver", f"objectserver-{number}"))
            for server in servers:
                server.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def connect(self, **options: Any) -> Client:
        """A client of this cluster. It takes the options of `crail.connect`."""
        client = connect(**{"url": self.url, "token": self.token, **options})
        self._clients.add(client)
        return client

    def close(self) -> None:
        for client in list(self._clients):
            client.close()
        self._group.close()
        atexit.unregister(self._group.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<crail.LocalCluster {self.url}>"

    def _start_namenodes(self, count: int, settings: tuple[str, ...]) -> str:
        """Returns the cluster's URL, once one leads and the others are in sync."""
        arbiter = self._directory / "arbiter"
        if count > 1:
            settings += "--arbiter", str(arbiter)
        names = ["namenode", *(f"namenode-{number}" for number in range(1, count))]
        # The first must found the cluster, since it may have run alone before. Later on, any one
        # may be needed to lead.
        groups = [names] if arbiter.exists() else [names[:1], names[1:]]
        addresses = []
        for group in groups:
            servers = [self._start("namenode", name, *self._dir(name), *settings) for name in group]
            addresses += [server.wait_until_ready() for server in servers]
        return ClusterAddress(tuple(sorted(addresses))).url

    def _start_datanode(self, number: int, capacity: int) -> Server:
        name = f"datanode-{number}"
        # Each gets a location of its own, so that copies and locality behave as on separate hosts.
        options = "--capacity", str(capacity), "--location", f"node{number}"
        return self._start("datanode", name, *self._dir(name), *options)

    def _start(self, role: str, name: str, *arguments: str) -> Server:
        command = [role, "--listen", "127.0.0.1:0", "--name", name, *arguments]
        return self._group.start(command, self._environment, self._directory / f"{name}.log")

    def _dir(self, name: str) -> tuple[str, str]:
        return "--dir", str(self._directory / name)


def _check_count(name: str, count: int, minimum: int, maximum: int) -> None:
    if not isinstance(count, int) or not minimum <= count <= maximum:
        raise ValueError(f"{name} is a number from {minimum} to {maximum}, not {count!r}")


def _scratch_directory(size: int) -> Path:
    """Makes a directory in /dev/shm, or on disk if that is too small, as in many containers."""
    usable = _SHARED_MEMORY.is_dir() and os.access(_SHARED_MEMORY, os.W_OK)
    fits = usable and shutil.disk_usage(_SHARED_MEMORY).free > size + _JOURNAL_ROOM
    return Path(tempfile.mkdtemp(prefix="crail-", dir=_SHARED_MEMORY if fits else None))
