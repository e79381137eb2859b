"""A file being written. Nothing of it is visible until `close`."""

import threading
import warnings

from crail.client.blocking.closing import PublishedOnClose
from crail.client.blocking.session import ClientSession
from crail.client.core.buffers import Buffer, readable_bytes
from crail.client.core.writing import PendingFile
from crail.endpoints.blocking import run
from crail.wire.records import Condition, Policy


class Writer(PublishedOnClose):
    """Leaving `with` by an exception, or dropping it unclosed, discards what was written."""

    def __init__(
        self,
        session: ClientSession,
        path: str,
        mode: str,
        policy: Policy | None,
        condition: Condition | None,
    ) -> None:
        super().__init__()
        self.name = path
        self.mode = mode
        self._session = session
        self._pid = session.pid
        self._lock = threading.Lock()
        self._file = PendingFile(session, path, policy, condition)
        self._has_ended = False

    def tell(self) -> int:
        """How many bytes have been written."""
        return self._file.size

    def write(self, data: Buffer, /) -> int:
        view = readable_bytes(data)
        if self._is_inherited:
            raise ValueError(f"{self.name} was opened before a fork, and is the parent's to write")
        with self._lock:
            if self.closed:
                raise ValueError(f"{self.name} is closed")
            if not self._file.buffer(view):
                run(self._file.write(view))
        return len(view)

    def __del__(self) -> None:
        if not self._has_ended and not self._is_inherited:
            message = f"{self.name} was never closed, so it was not published"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _end(self, publish: bool) -> None:
        super()._end(publish)
        if self._is_inherited:
            return
        with self._lock:
            if not self._has_ended:
                self._has_ended = True
                run(self._file.publish() if publish else self._file.discard())

    @property
    def _is_inherited(self) -> bool:
        return self._pid != self._session.pid
