"""Puts an ObjectServer together. It keeps nothing of its own, so it can be killed at any time."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from crail.client.blocking.client import Client
from crail.client.internal import session_of
from crail.hdf5.container import calls
from crail.hdf5.server.collector import Collector
from crail.hdf5.server.handlers import Handlers
from crail.rpc.process import ServerProcess
from crail.rpc.security import ServerSecurity
from crail.rpc.server import RpcServer
from crail.rpc.threads import ThreadedDispatcher
from crail.wire import cluster as cluster_calls
from crail.wire.addresses import Address, ClusterAddress
from crail.wire.calls import calls_in
from crail.wire.errors import describe
from crail.wire.handshake import Greeting

log = logging.getLogger(__name__)

_THREADS = 32
_ANNOUNCE_SECONDS = 1.0


@dataclass(frozen=True)
class ObjectServerOptions:
    listen: Address
    namenode: ClusterAddress
    security: ServerSecurity
    name: str
    advertise: str | None
    rdma: str | None


async def serve(options: ObjectServerOptions, process: ServerProcess) -> None:
    # It finds the same token, or the same file, in the environment.
    client = Client(options.namenode.url)
    link = session_of(client).namenode

    def reach_namenode() -> None:
        while not _succeeds(link.connect, process):
            time.sleep(_ANNOUNCE_SECONDS)

    await process.wait_for(reach_namenode)
    collector = Collector(client)
    dispatcher = ThreadedDispatcher(calls_in(calls), Handlers(collector), _THREADS)
    server = RpcServer(
        dispatcher, options.security, Greeting(calls.ROLE, link.cluster, options.name)
    )
    try:
        address = await server.listen(options.listen, options.rdma)
        address = address._replace(host=options.advertise or address.host)
        if address.is_wildcard:
            address = address._replace(host=link.local_host)
        log.info("an ObjectServer of cluster %s serves at %s", link.cluster, address)

        def announce() -> None:
            link.call(cluster_calls.announce, str(address), options.security.tls)

        def keep_announcing() -> None:
            while True:
                try:
                    if _succeeds(announce, process):
                        process.ready(address)
                except PermissionError as refusal:
                    if not options.security.may_yet_pass(refusal):
                        raise
                    process.unready(describe(refusal))
                time.sleep(_ANNOUNCE_SECONDS)

        process.thread("collector", collector.run)
        process.thread("announcements", keep_announcing)
        await process.stopped()
    finally:
        server.close()
        client.close()
        dispatcher.close()


def _succeeds(attempt: Callable[[], object], process: ServerProcess) -> bool:
    """Returns False while the NameNode is unreachable. A refusal is raised, and ends the server."""
    try:
        attempt()
    except (ConnectionError, TimeoutError) as error:
        process.unready(describe(error))
        return False
    return True
