"""One mount, from mounting it to unmounting it."""

import ctypes
import errno
import os
from collections.abc import Callable

from crail.client.blocking.client import Client
from crail.mount import libfuse, mountpoint
from crail.mount.filesystem import FileSystem
from crail.mount.handlers import Handlers
from crail.mount.nodes import Node
from crail.mount.processes import LocalProcesses, Processes
from crail.mount.spill import SpillFile
from crail.mount.workers import Workers
from crail.wire.errors import path_error

_LAST_CALLS_SECONDS = 5.0


class Mount:
    def __init__(
        self,
        client: Client,
        path: str,
        directory: str,
        is_read_only: bool,
        processes: Processes | None = None,
        spill_file: SpillFile | None = None,
    ) -> None:
        """Raises if `path` is no directory of the store, or `directory` cannot be mounted on."""
        filesystem = FileSystem(
            client, path, self._refresh, processes or LocalProcesses(), spill_file or SpillFile()
        )
        self.directory = mountpoint.prepare(directory)
        handlers = Handlers(filesystem, is_read_only, mountpoint.is_descriptor(directory))
        self._write_behind = handlers.write_behind
        table, self._callbacks = libfuse.handler_table(handlers.table())
        options = (
            f"fsname=crail,subtype={mountpoint.SUBTYPE},noatime,{'ro' if is_read_only else 'rw'}"
        )
        values = (ctypes.c_char_p * 4)(b"crail", b"-o", options.encode(), None)
        arguments = ctypes.byref(libfuse.Arguments(3, values, 0))
        self._session = libfuse.session_new(arguments, table, ctypes.sizeof(table), None)
        if not self._session:
            raise OSError(errno.EINVAL, "libfuse refused to start")

    def serve(self, on_ready: Callable[[], object]) -> None:
        """Returns once it is unmounted. If a signal's handler raises, it unmounts first."""
        if libfuse.session_mount(self._session, os.fsencode(self.directory)):
            remedy = "in a container, it needs the capability SYS_ADMIN or a CSI volume"
            raise path_error(errno.EPERM, self.directory, f"the mount was refused; {remedy}")
        workers = Workers(self._session, self._write_behind)
        try:
            # The kernel's greeting resets how far it reads ahead.
            workers.serve_one()
            mountpoint.read_further_ahead(self.directory)
            workers.start()
            on_ready()
            workers.watch()
        finally:
            workers.stop(_LAST_CALLS_SECONDS)
            libfuse.session_unmount(self._session)

    def _refresh(self, node: Node) -> None:
        # A negative offset leaves the pages alone, so the kernel waits for no lock.
        libfuse.invalidate(self._session, node.number, -1, 0)
