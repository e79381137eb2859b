"""Opens the arena to one-sided access. The DataNode sees who may read and write, and no byte."""

import asyncio
import contextlib
import errno
import logging
import os
import threading
from collections.abc import Awaitable

from crail.datanode.arena import Arena, is_in_memory
from crail.datanode.gate import Gate
from crail.net.rdma.settings import RpcSettings
from crail.net.rdma.verbs import LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE, Region
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.rdma import RdmaLink, RdmaListener
from crail.rpc.session import Session
from crail.wire import grants
from crail.wire.calls import calls_in
from crail.wire.errors import describe
from crail.wire.handshake import Doorman, Greeting

log = logging.getLogger(__name__)


class ArenaServer:
    """There is one key to the arena. What it opens is set on each connection: at first, nothing."""

    def __init__(self, host: str, port: int, arena: Arena, settings: RpcSettings) -> None:
        if os.major(arena.path.stat().st_dev):
            # Newer kernels refuse to pin a disk's pages. Older ones do, and never write them back.
            cause = "RDMA needs an arena in memory; put --dir on tmpfs or hugetlbfs, or drop --rdma"
            raise OSError(errno.ENOTSUP, cause, str(arena.path))
        if not is_in_memory(arena.path):
            log.warning(
                "what RDMA writes to %s may not reach a disk that lies under it", arena.path
            )
        self._listener = RdmaListener(host, port, settings, grants.BUFFER_BYTES)
        self.address = self._listener.address
        access = LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE
        try:
            self._region = Region(self._listener.device, arena.memory, access)
        except OSError as error:
            self._listener.close()
            cause = describe(error)
            if error.errno == errno.EFAULT:
                cause += (
                    "; this kernel does not pin a disk's pages: put --dir on tmpfs or hugetlbfs"
                )
            raise OSError(error.errno, cause, str(arena.path)) from None
        self._grant = grants.Grant(self._region.address, self._region.remote_key, arena.capacity)

    def serve(self, gate: Gate, token: str, greeting: Greeting) -> None:
        def open_session(link: RdmaLink) -> Session:
            guest = _Guest(link, gate, self._grant)
            dispatcher = Dispatcher(calls_in(grants), guest)
            return Session(link, Doorman(token, greeting), dispatcher, guest.ended)

        self._listener.serve(open_session)

    def close(self) -> None:
        self._listener.hang_up()
        self._region.close()
        self._listener.close()


class _Guest:
    """One connection's rights."""

    def __init__(self, link: RdmaLink, gate: Gate, grant: grants.Grant) -> None:
        self._link, self._gate, self._grant = link, gate, grant
        self._loop = asyncio.get_running_loop()
        self._gone = threading.Event()
        self._pass: tuple[int, int] | None = None

    def grant_reads(self) -> grants.Grant:
        self._read_only()
        return self._grant

    def grant_writes(self, lease: int, ticket: int) -> Awaitable[bool]:
        self._read_only()
        # If the connection ends meanwhile, the gate's answer must still be acted on.
        return asyncio.shield(self._admit(lease, ticket))

    def ended(self, _: Session) -> None:
        self._gone.set()
        self._leave()

    async def _admit(self, lease: int, ticket: int) -> bool:
        if not await asyncio.to_thread(self._gate.admit, lease, ticket, self._cut):
            return False
        self._pass = lease, ticket
        if self._gone.is_set():
            self._leave()
            return False
        self._link.pair.allow(REMOTE_READ | REMOTE_WRITE)
        return True

    def _read_only(self) -> None:
        self._link.pair.allow(REMOTE_READ)
        self._leave()

    def _leave(self) -> None:
        if self._pass:
            self._gate.leave(*self._pass)
            self._pass = None

    def _cut(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop ends only after its connections.
            self._loop.call_soon_threadsafe(self._link.abort)
        self._gone.wait()
