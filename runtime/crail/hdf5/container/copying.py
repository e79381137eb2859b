"""What a copy of a container's files needs of it, while others may be writing it."""

import contextlib
from typing import NamedTuple

from crail.client.blocking.client import Client
from crail.hdf5.container import head as heads
from crail.hdf5.container.directory import DATA, NODES, OWN_NAMES, ContainerDirectory
from crail.hdf5.container.marks import Marks, references_of
from crail.hdf5.container.pins import Pin


class WholeVersion(NamedTuple):
    """A head that nobody has open, and for each folder the names that it needs."""

    head: bytes
    needed: dict[str, set[str]]

    def is_surplus(self, folder: str, name: str) -> bool:
        return name not in self.needed[folder] and bool(OWN_NAMES[folder].fullmatch(name))


def keep_for_copying(client: Client, path: str) -> WholeVersion:
    """Keeps the newest version and the snapshots, until the client is closed."""
    directory = ContainerDirectory(client, path)
    head, version = Pin(directory).take(with_snapshots=True)
    marks = Marks(directory, lambda name, kind: references_of(directory.read_node(name), kind))
    marks.add([version], head.snapshots)
    closed = heads.pack(head._replace(sessions={}, attempts=()))
    return WholeVersion(closed, {NODES: {name.hex() for name in marks.nodes}, DATA: marks.files})


def prepare_to_overwrite(client: Client, path: str) -> None:
    """Raises if a writer has it open. New files are then safe until the client is closed.

    They arrive before the head that needs them, so the collector would take them for garbage.
    """
    directory, head = ContainerDirectory(client, path), None
    # A head that cannot be read has no writer, and a copy is the way to mend it.
    with contextlib.suppress(OSError):
        _, head = directory.read_head()
    if head:
        directory.require_no_live_writer(head)
    Pin(directory).keep_all()
