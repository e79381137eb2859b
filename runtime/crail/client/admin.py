"""What operators and admins ask of a cluster."""

from typing import Self

from crail.client.blocking.session import ClientSession
from crail.client.settings import resolve
from crail.wire import backing
from crail.wire import cluster as cluster_calls
from crail.wire import namenode as calls
from crail.wire.paths import normalize
from crail.wire.status import Locality, Status


class Admin:
    """Every call may be repeated, and a change is on disk when it returns."""

    def __init__(self, url: str | None = None, token: str | None = None, timeout: float = 30):
        self._session = ClientSession(resolve(url, token, "tcp", None, timeout))
        self._session.namenode.connect()

    def status(self) -> Status:
        return self._session.namenode.call(cluster_calls.status)

    def locality(self, path: str) -> Locality:
        return self._session.namenode.call(cluster_calls.locality, path)

    def drain(self, member: str) -> None:
        """Starts moving a member's blocks away. It is `drained` when it holds none."""
        self._session.namenode.call(cluster_calls.set_draining, member, True)

    def undrain(self, member: str) -> None:
        self._session.namenode.call(cluster_calls.set_draining, member, False)

    def expect_restart(self, member: str) -> None:
        """Lets a member that is about to restart on its arena stop without moving any block."""
        self._session.namenode.call(cluster_calls.expect_restart, member)

    def forget_namenode(self, name: str) -> None:
        """Stops listing a NameNode that is away. It raises EBUSY for one that runs."""
        self._session.namenode.call(cluster_calls.forget_namenode, name)

    def detach(self, path: str, keep_dirty: bool = False) -> int:
        """Makes a backed directory an ordinary one, and returns how many files are left in it.

        Clean files go, and the bucket is left as it is. It raises EBUSY while a backing server is
        connected or, without `keep_dirty`, while the bucket lacks any change.
        """
        path = normalize(path)
        self._session.ask(path, backing.detach, path, keep_dirty)
        try:
            return self._session.ask(path, calls.usage, path).files
        except FileNotFoundError:
            return 0

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
