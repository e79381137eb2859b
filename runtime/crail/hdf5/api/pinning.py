"""The pickled form of an open file, from which another process opens the same version."""

import errno
import os
import weakref
from typing import NamedTuple, Self

from crail.client.blocking.client import Client
from crail.hdf5.api.session import ContainerSession, ObjectClasses
from crail.wire.errors import path_error

_shared_sessions = weakref.WeakValueDictionary[tuple[str, str, int], ContainerSession]()
os.register_at_fork(after_in_child=_shared_sessions.clear)


class PinnedVersion(NamedTuple):
    """Identifies one version of one container. It does not keep that version from collection."""

    client: Client
    path: str
    container: str
    version: int
    classes: ObjectClasses

    @classmethod
    def of(cls, session: ContainerSession) -> Self:
        if session.writable or session.closed:
            raise TypeError("only a file that is open for reading can be pickled")
        client, number = session.directory.client, session.version.number
        return cls(client, session.path, session.container, number, session.classes)

    def new_session(self) -> ContainerSession:
        session = ContainerSession(self.client, self.path, "read", self.classes, self.version)
        if session.container != self.container:
            session.close()
            raise path_error(errno.ESTALE, self.path, "another container has taken its place")
        return session

    def shared_session(self) -> ContainerSession:
        """Reuses a session of this process, so that a worker with many tasks opens only one."""
        key = self.path, self.container, self.version
        session = _shared_sessions.get(key)
        if session is None or session.closed or session.version.number != self.version:
            session = _shared_sessions[key] = self.new_session()
        return session
