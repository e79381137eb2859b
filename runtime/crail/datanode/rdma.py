"""Opens the arena to one-sided access. The DataNode sees who may read and write, and no byte.

The arena is registered twice: read-only in one protection domain, and writable in another. A
connection is made in one of them, for good, and keys work only in their own. So a reader cannot
write whichever keys it knows, and someone without the token gets no connection at all. A queue
pair's access flags would be simpler, but Intel's and Broadcom's drivers ignore them.
"""

import asyncio
import contextlib
import errno
import logging
import os
import secrets
import threading
from collections.abc import Awaitable, Callable

from crail.datanode.arena import Arena, is_in_memory
from crail.datanode.fence import WriteFence
from crail.net.rdma.settings import RpcSettings
from crail.net.rdma.verbs import LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE, Device, Region
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.rdma import ConnectRequest, RdmaLink, RdmaListener
from crail.rpc.session import Session
from crail.wire import grants, limits
from crail.wire.calls import calls_in
from crail.wire.errors import describe
from crail.wire.handshake import WRONG_TOKEN, Greeting, ServerHandshake

log = logging.getLogger(__name__)


class ArenaServer:
    def __init__(self, host: str, port: int, arena: Arena, settings: RpcSettings) -> None:
        if os.major(arena.path.stat().st_dev):
            # Newer kernels refuse to pin a disk's pages. Older ones do, and never write them back.
            cause = "RDMA needs an arena in memory; put --dir on tmpfs or hugetlbfs, or drop --rdma"
            raise OSError(errno.ENOTSUP, cause, str(arena.path))
        if not is_in_memory(arena.path):
            log.warning(
                "what RDMA writes to %s may not reach a disk that lies under it", arena.path
            )
        self._arena = arena
        # Those that have not been answered, the oldest first. A dict keeps the order.
        self._challenges: dict[bytes, None] = {}
        self._admissions: set[asyncio.Task[None]] = set()
        with contextlib.ExitStack() as parts:
            self._listener = listener = RdmaListener(host, port, settings, grants.BUFFER_BYTES)
            parts.callback(listener.close)
            self._readers, self._writers = listener.device, Device(listener.device.name)
            parts.callback(self._writers.close)
            self._grants = {
                self._readers: self._register(self._readers, REMOTE_READ, parts),
                self._writers: self._register(self._writers, REMOTE_READ | REMOTE_WRITE, parts),
            }
            parts.callback(listener.hang_up)
            self.close = parts.pop_all().close
        self.address = listener.address

    def serve(self, gate: WriteFence, token: str, greeting: Greeting) -> None:
        self._gate, self._token, self._greeting = gate, token, greeting
        self._listener.serve(self._authenticate)

    def _register(self, device: Device, access: int, parts: contextlib.ExitStack) -> grants.Grant:
        arena = self._arena
        try:
            region = Region(device, arena.memory, LOCAL_WRITE | access)
        except OSError as error:
            cause = describe(error)
            if error.errno == errno.EFAULT:
                cause += (
                    "; this kernel does not pin a disk's pages: put --dir on tmpfs or hugetlbfs"
                )
            elif error.errno == errno.ENOMEM:
                cause += "; a DataNode locks its arena twice, for readers and for writers"
            raise OSError(error.errno, cause, str(arena.path)) from None
        parts.callback(region.close)
        return grants.Grant(region.address, region.remote_key, arena.capacity)

    def _authenticate(self, request: ConnectRequest) -> None:
        credentials = request.hello.credentials
        claim = grants.Claim.of(credentials)
        if claim.challenge not in self._challenges:
            self._listener.refuse(request.caller, grants.CHALLENGE + self._new_challenge().hex())
            return
        del self._challenges[claim.challenge]
        if not claim.is_proved_by(credentials, self._token):
            log.warning("refused an RDMA connection: %s", WRONG_TOKEN)
            self._listener.refuse(request.caller, WRONG_TOKEN)
        elif claim.lease:
            admission = asyncio.create_task(self._admit_writer(request, claim))
            self._admissions.add(admission)
            admission.add_done_callback(self._admissions.discard)
        else:
            self._accept(request, self._readers, _Reader(self._grants[self._readers]))

    def _new_challenge(self) -> bytes:
        if len(self._challenges) >= limits.CONNECTIONS:
            del self._challenges[next(iter(self._challenges))]
        challenge = secrets.token_bytes(grants.CHALLENGE_BYTES)
        self._challenges[challenge] = None
        return challenge

    async def _admit_writer(self, request: ConnectRequest, claim: grants.Claim) -> None:
        writer = _Writer(self._grants[self._writers], self._gate)
        try:
            if not await writer.admit(claim.lease, claim.ticket):
                self._listener.refuse(request.caller, grants.LEASE_LAPSED)
            elif self._accept(request, self._writers, writer):
                return
        except (OSError, ValueError) as error:
            self._listener.refuse(request.caller, describe(error))
        writer.ended()

    def _accept(self, request: ConnectRequest, device: Device, peer: "_Reader") -> bool:
        def open_session(link: RdmaLink) -> Session:
            peer.abort = link.abort
            handshake = ServerHandshake(self._token, self._greeting)
            return Session(link, handshake, Dispatcher(calls_in(grants), peer), peer.ended)

        return self._listener.accept(request, device, open_session)


class _Reader:
    """Answers the calls of one connection."""

    def __init__(self, grant: grants.Grant) -> None:
        self._grant = grant
        # Ends the connection or, until there is one, makes sure that it is not made.
        self.abort: Callable[[], None] = self.ended

    def grant(self) -> grants.Grant:
        return self._grant

    def change_lease(self, lease: int, ticket: int) -> Awaitable[bool]:
        raise PermissionError(errno.EACCES, "this connection was made for reading")

    def ended(self, _: Session | None = None) -> None:
        pass


class _Writer(_Reader):
    """It is listed at the gate, and so can be cut, from before its connection until after it."""

    def __init__(self, grant: grants.Grant, gate: WriteFence) -> None:
        super().__init__(grant)
        self._gate = gate
        self._loop = asyncio.get_running_loop()
        self._gone = threading.Event()
        self._listed_as: tuple[int, int] | None = None

    def change_lease(self, lease: int, ticket: int) -> Awaitable[bool]:
        # If the connection ends meanwhile, the gate's answer must still be acted on.
        return asyncio.shield(self.admit(lease, ticket))

    async def admit(self, lease: int, ticket: int) -> bool:
        if not await asyncio.to_thread(self._gate.admit, lease, ticket, self._cut):
            return False
        self._leave()
        self._listed_as = lease, ticket
        if self._gone.is_set():
            self._leave()
            return False
        return True

    def ended(self, _: Session | None = None) -> None:
        self._gone.set()
        self._leave()

    def _leave(self) -> None:
        if self._listed_as:
            self._gate.leave(*self._listed_as)
            self._listed_as = None

    def _cut(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop ends only after its connections.
            # `abort` is looked up on the loop, since the connection may be made before that.
            self._loop.call_soon_threadsafe(lambda: self.abort())
        self._gone.wait()
