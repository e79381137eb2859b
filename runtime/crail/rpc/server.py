"""The RPC server: one dispatcher, on every transport that it listens on."""

import asyncio
import errno

from crail.net import sockets
from crail.net.rdma.settings import RpcSettings
from crail.net.spin import LoopSpin
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.rdma import RdmaListener
from crail.rpc.session import ServerLink, Session
from crail.rpc.tcp import TcpLink
from crail.wire import limits
from crail.wire.addresses import Address
from crail.wire.handshake import Greeting, ServerHandshake


class RpcServer:
    def __init__(self, dispatcher: Dispatcher, token: str, greeting: Greeting) -> None:
        self.greeting = greeting
        self._dispatcher = dispatcher
        self._token = token
        self._sessions: set[Session] = set()
        self._listeners: list[asyncio.Server | RdmaListener] = []
        self._settings = RpcSettings.from_environment()

    async def listen(self, address: Address, rdma: str | None = None) -> Address:
        """Starts serving, and returns the address with the port that it got.

        `rdma` is an IP address or "auto". Clients learn the RDMA address from the greeting.
        """
        rdma_host = None if rdma is None else await RdmaListener.find_host(rdma)
        self._settings.take_cpus()
        listener = sockets.listen(address)
        address = address._replace(port=listener.getsockname()[1])
        if rdma_host is not None:
            try:
                verbs = RdmaListener(rdma_host, address.port, self._settings)
            except BaseException:
                listener.close()
                raise
            self._listeners.append(verbs)
            self.greeting = self.greeting._replace(rdma=str(verbs.address))
            verbs.serve(lambda request: verbs.accept(request, verbs.device, self.open_session))
        loop = asyncio.get_running_loop()
        spin = LoopSpin(loop.call_soon)
        self._listeners.append(
            await loop.create_server(
                lambda: TcpLink(self.open_session, spin), sock=listener, backlog=limits.CONNECTIONS
            )
        )
        return address

    def open_session(self, link: ServerLink) -> Session:
        handshake = ServerHandshake(self._token, self.greeting)
        session = Session(link, handshake, self._dispatcher, self._sessions.discard)
        if len(self._sessions) < limits.CONNECTIONS:
            self._sessions.add(session)
        else:
            session.refuse(OSError(errno.EBUSY, f"over {limits.CONNECTIONS} connections"))
        return session

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        for session in list(self._sessions):
            session.close()
