"""The RPC server: one dispatcher, on every transport that it listens on."""

import asyncio
import functools
from collections.abc import Container

from crail.net import sockets
from crail.net.rdma.settings import RpcSettings
from crail.net.spin import LoopSpin
from crail.rpc.admission import ConnectionLimits, ConnectionTable
from crail.rpc.dispatcher import Caller, Dispatcher
from crail.rpc.rdma import RdmaListener
from crail.rpc.security import ServerSecurity
from crail.rpc.session import ServerLink, Session
from crail.rpc.tcp import TcpLink
from crail.wire import limits
from crail.wire.addresses import Address
from crail.wire.handshake import Greeting, Route, ServerHandshake


class RpcServer:
    def __init__(
        self, dispatcher: Dispatcher, security: ServerSecurity, greeting: Greeting
    ) -> None:
        self.greeting = greeting
        self._dispatcher = dispatcher
        self._security = security
        self._tcp = ConnectionTable[Session](
            ConnectionLimits.for_sockets(watched=limits.WATCHED_CONNECTIONS)
        )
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
            over_rdma = functools.partial(
                self._open_session, verbs.connections, route=Route.NOT_TCP
            )
            self._security.watch(verbs.connections.all)
            verbs.serve(lambda request: verbs.accept(request, verbs.device, over_rdma))
        loop = asyncio.get_running_loop()
        spin = LoopSpin(loop.call_soon)
        over_tcp = functools.partial(self._open_session, self._tcp)
        self._security.watch(self._tcp.all)
        self._listeners.append(
            await loop.create_server(
                lambda: TcpLink(over_tcp, self._security, spin),
                sock=listener,
                backlog=limits.CONNECTIONS,
            )
        )
        return address

    def switch(self, dispatcher: Dispatcher, spared: Container[Caller] = ()) -> None:
        """Serves new connections from another dispatcher, and drops the old ones unanswered."""
        self._dispatcher = dispatcher
        over_rdma = [each.connections for each in self._listeners if isinstance(each, RdmaListener)]
        for connections in self._tcp, *over_rdma:
            for session in connections.all():
                if session.caller not in spared:
                    session.abort()

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        for session in self._tcp.all():
            session.close()

    def _open_session(
        self, connections: ConnectionTable[Session], link: ServerLink, route: Route
    ) -> Session:
        handshake = ServerHandshake(self._security, self.greeting, route)
        return Session(link, handshake, self._dispatcher, connections)
