"""Gets a session its first version."""

import errno

from crail.hdf5.api.servers import Servers
from crail.hdf5.container import calls
from crail.hdf5.container.calls import OpenMode, ReadContext
from crail.hdf5.container.directory import ContainerDirectory
from crail.hdf5.container.pins import Pin


def open_session(
    servers: Servers,
    directory: ContainerDirectory,
    id: str,
    mode: OpenMode,
    version: int | str | None,
) -> tuple[ReadContext, Pin | None]:
    """A reader gets a pin in place of a record in the head, if that has no room or is read-only."""
    path = directory.path
    servers.hold(id)
    try:
        return servers.call(path, calls.open_container, path, id, mode, version), None
    except BlockingIOError:
        # This process may have closed the file that is in the way, and the server not have heard.
        closed = [other for other in directory.read_head()[1].sessions if other in servers.released]
        if not closed:
            raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EROFS) or mode != "read":
            raise
        servers.release(id)
        head, found = (pin := Pin(directory)).take(version)
        return ReadContext(head.id, found), pin
    for other in closed:
        servers.tell(path, calls.close_container, path, other)
    return servers.call(path, calls.open_container, path, id, mode, version), None
