"""The other containers that a session has reached through links and virtual datasets."""

import contextlib
import errno
from typing import Protocol, TypeVar


class _Session(Protocol):
    closed: bool

    def flush(self) -> None: ...

    def refresh(self) -> None: ...

    def close(self, commit: bool = True) -> None: ...


Session = TypeVar("Session", bound=_Session)


class ExternalSessions(dict[tuple[str, bool | None], Session]):
    """By path, and whether they are for writing. None is for reading a virtual dataset's source."""

    def still_open(self) -> list[Session]:
        return [session for session in list(self.values()) if not session.closed]

    def flush(self) -> None:
        for session in self.still_open():
            session.flush()

    def refresh(self) -> None:
        for session in self.still_open():
            try:
                session.refresh()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                # It was removed or replaced, so its next use must look for it again.
                session.close(commit=False)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for session in self.still_open():
                stack.callback(session.close)
