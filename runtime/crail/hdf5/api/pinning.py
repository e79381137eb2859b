"""The pickled form of an open file, from which another process opens the same version."""

import errno
import os
import weakref
from typing import NamedTuple, Self

from crail.client.blocking.client import Client
from crail.hdf5.api.session import ContainerSession, ObjectClasses
from crail.hdf5.container.head import Version
from crail.wire.errors import path_error

_shared_sessions = weakref.WeakValueDictionary[str, ContainerSession]()
os.register_at_fork(after_in_child=_shared_sessions.clear)


class PinnedVersion(NamedTuple):
    """Identifies one version of one container. It does not keep that version from collection.

    Pickles with the same `sharing` key may be read through one session. The version alone is not
    enough for that, because a session also stays at the versions of the containers it has reached.
    """

    client: Client
    path: str
    container: str
    version: Version
    classes: ObjectClasses
    sharing: str

    @classmethod
    def of(cls, session: ContainerSession) -> Self:
        if session.writable or session.closed:
            raise TypeError("only a file that is open for reading can be pickled")
        client, sharing = session.directory.client, f"{session.id}-{session.refreshes}"
        return cls(client, *session.identity, session.version, session.classes, sharing)

    def new_session(self) -> ContainerSession:
        number = self.version.number
        session = ContainerSession(self.client, self.path, "read", self.classes, number)
        # After a copy has been put back, the same number may be another version's.
        if (session.container, session.version) != (self.container, self.version):
            session.close()
            raise path_error(
                errno.ESTALE, self.path, "another container or version has taken its place"
            )
        return session

    def shared_session(self) -> ContainerSession:
        """Reuses a session of this process, so that a worker with many tasks opens only one."""
        session = _shared_sessions.get(self.sharing)
        if session is None or session.closed or session.version != self.version:
            session = _shared_sessions[self.sharing] = self.new_session()
        return session
