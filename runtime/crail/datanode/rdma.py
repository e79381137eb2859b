"""Opens the arena to one-sided access. The DataNode sees who may read and write, and no byte.

The arena is registered twice: read-only in one protection domain, and writable in another. A
connection is made in one of them, for good, and keys work only in their own. So a reader cannot
write whichever keys it knows, and someone without the token gets no connection at all. A queue
pair's access flags would be simpler, but Intel's and Broadcom's drivers ignore them.
"""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import secrets
import threading
from collections.abc import Awaitable, Callable

from crail.datanode.arena import Arena, is_in_memory
from crail.datanode.fence import WriteFence
from crail.net.rdma.settings import RpcSettings
from crail.net.rdma.verbs import LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE, Device, Region
from crail.rpc.dispatcher import Caller, Dispatcher
from crail.rpc.rdma import ConnectRequest, RdmaLink, RdmaListener
from crail.rpc.security import ServerSecurity
from crail.rpc.session import Session
from crail.wire import grants, limits
from crail.wire.calls import calls_in
from crail.wire.errors import describe
from crail.wire.handshake import WRONG_TOKEN, Greeting, Route, ServerHandshake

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
        self._writers: dict[Caller, _Writer] = {}
        self._dispatcher = Dispatcher(calls_in(grants), self)
        # The challenges that have not been answered, the oldest first. A dict keeps the order.
        self._challenges: dict[bytes, None] = {}
        self._admissions: set[asyncio.Task[None]] = set()
        with contextlib.ExitStack() as parts:
            self._listener = listener = RdmaListener(host, port, settings, grants.BUFFER_BYTES)
            parts.callback(listener.close)
            self._read_only, self._read_write = listener.device, Device(listener.device.name)
            parts.callback(self._read_write.close)
            self._grants = {
                self._read_only: self._register(self._read_only, REMOTE_READ, parts),
                self._read_write: self._register(
                    self._read_write, REMOTE_READ | REMOTE_WRITE, parts
                ),
            }
            parts.callback(listener.hang_up)
            self.close = parts.pop_all().close
        self.address = listener.address

    def serve(self, fence: WriteFence, security: ServerSecurity, greeting: Greeting) -> None:
        self._fence, self._security, self._greeting = fence, security, greeting
        security.watch(self._listener.connections.all)
        self._listener.serve(self._authenticate)

    def grant(self, *, caller: Caller) -> grants.Grant:
        return self._grants[self._read_write if caller in self._writers else self._read_only]

    def change_lease(self, lease: int, ticket: int, *, caller: Caller) -> Awaitable[bool]:
        if caller not in self._writers:
            raise PermissionError(errno.EACCES, "this connection was made for reading")
        # If the connection ends meanwhile, the NameNode's answer must still be acted on.
        return asyncio.shield(self._writers[caller].admit(lease, ticket))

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
            self._listener.refuse(
                request.connection_id, grants.CHALLENGE + self._new_challenge().hex()
            )
            return
        del self._challenges[claim.challenge]
        if not any(claim.is_proved_by(credentials, token) for token in self._security.tokens()):
            log.warning("refused a connection from %s: %s", request.caller, WRONG_TOKEN)
            self._listener.refuse(request.connection_id, WRONG_TOKEN)
        elif claim.lease:
            admission = asyncio.create_task(self._admit_writer(request, claim))
            self._admissions.add(admission)
            admission.add_done_callback(self._admissions.discard)
        else:
            self._listener.accept(request, self._read_only, self._open_session)

    def _new_challenge(self) -> bytes:
        if len(self._challenges) >= limits.CONNECTIONS:
            del self._challenges[next(iter(self._challenges))]
        challenge = secrets.token_bytes(grants.CHALLENGE_BYTES)
        self._challenges[challenge] = None
        return challenge

    async def _admit_writer(self, request: ConnectRequest, claim: grants.Claim) -> None:
        writer = self._writers[request.caller] = _Writer(self._fence)
        try:
            if not await writer.admit(claim.lease, claim.ticket):
                self._listener.refuse(request.connection_id, grants.LEASE_LAPSED)
            elif self._listener.accept(request, self._read_write, self._open_session):
                return
        except (OSError, ValueError) as error:
            self._listener.refuse(request.connection_id, describe(error))
        self._forget(request.caller)

    def _open_session(self, link: RdmaLink) -> Session:
        if writer := self._writers.get(link.caller):
            writer.abort = link.abort
        handshake = ServerHandshake(self._security, self._greeting, Route.NOT_TCP)
        forget = functools.partial(self._forget, link.caller)
        return Session(link, handshake, self._dispatcher, self._listener.connections, forget)

    def _forget(self, caller: Caller) -> None:
        if writer := self._writers.pop(caller, None):
            writer.ended()


class _Writer:
    """A connection that may write. The fence knows of it from before it is made until it ends."""

    def __init__(self, fence: WriteFence) -> None:
        # What a cut calls. Before the connection is accepted, it only makes `admit` fail.
        self.abort: Callable[[], None] = self.ended
        self._fence = fence
        self._loop = asyncio.get_running_loop()
        self._gone = threading.Event()
        self._listed_as: tuple[int, int] | None = None

    async def admit(self, lease: int, ticket: int) -> bool:
        if not await asyncio.to_thread(self._fence.admit, lease, ticket, self._cut):
            return False
        self._leave()
        self._listed_as = lease, ticket
        if self._gone.is_set():
            self._leave()
            return False
        return True

    def ended(self) -> None:
        self._gone.set()
        self._leave()

    def _leave(self) -> None:
        if self._listed_as:
            self._fence.leave(*self._listed_as)
            self._listed_as = None

    def _cut(self) -> None:
        # If the loop has ended, it closed every connection first, and `_gone` is already set.
        with contextlib.suppress(RuntimeError):
            # `abort` is looked up on the loop, since the connection may be made before that.
            self._loop.call_soon_threadsafe(lambda: self.abort())
        self._gone.wait()
