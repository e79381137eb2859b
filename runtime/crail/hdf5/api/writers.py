"""Knows this process's writers of each path, so that links and mappings can show their work."""

import weakref
from typing import Generic, TypeVar

Session = TypeVar("Session")


class LocalWriters(Generic[Session]):
    """All sessions of one path share one of these, which lasts for as long as they do."""

    def __init__(self) -> None:
        # It grows with each version that a writer moves to, which tells a reader that it is behind.
        self.moves = 0
        self._sessions = weakref.WeakValueDictionary[str, Session]()

    def add(self, id: str, session: Session) -> None:
        self._sessions[id] = session

    def sessions(self) -> list[Session]:
        """Unlike a loop over the dictionary, this is safe while another thread adds to it."""
        found = (reference() for reference in self._sessions.valuerefs())
        return [session for session in found if session is not None]
