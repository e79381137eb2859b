"""Puts a DataNode together."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from crail.datanode import handover
from crail.datanode.arena import Arena
from crail.datanode.fence import WriteFence
from crail.datanode.jobs import Jobs
from crail.datanode.rdma import ArenaServer
from crail.datanode.session import NameNodeSession, keep_trying
from crail.datanode.storage import DiskStorage
from crail.datanode.streams import StreamServer
from crail.endpoints.base import Access
from crail.endpoints.group import EndpointGroup
from crail.net import sockets
from crail.net.rdma.settings import GroupSettings, RpcSettings
from crail.rpc.client import RpcClient
from crail.rpc.leader import ROLE, LeaderFinder
from crail.rpc.policy import TransportPolicy
from crail.rpc.process import ServerProcess
from crail.rpc.rdma import RdmaListener
from crail.rpc.security import ServerSecurity
from crail.wire import cluster as calls
from crail.wire.addresses import Address, ClusterAddress
from crail.wire.cluster import Registration
from crail.wire.handshake import Greeting
from crail.wire.records import Contact

log = logging.getLogger(__name__)

_TIMEOUT = 8.0


@dataclass(frozen=True)
class Options:
    listen: Address
    directory: Path
    capacity: int
    namenode: ClusterAddress
    security: ServerSecurity
    name: str
    location: str
    rack: str
    tier: int
    advertise: str | None
    socket_directory: Path | None
    repair_rate: int
    rdma: str | None


async def serve(options: Options, process: ServerProcess) -> None:
    settings, rdma_host = RpcSettings.from_environment(), None
    settings.take_cpus()
    if options.rdma is not None:
        process.unready_because = "looking for its RDMA device"
        GroupSettings.from_environment()  # Repairs will need them, so refuse a bad one now.
        rdma_host = await RdmaListener.find_host(options.rdma)
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(sockets.listen(options.listen))
        process.unready_because = "preparing the arena"
        arena = Arena(options.directory, options.capacity)
        member = arena.header.member
        socket_name, unix = stack.enter_context(_unix_listener(options.socket_directory, member))
        port, one_sided = tcp.getsockname()[1], None
        if rdma_host is not None:
            one_sided = ArenaServer(rdma_host, port, arena, settings)
            stack.callback(one_sided.close)

        token = options.security.token
        finder = LeaderFinder(options.namenode, token)
        namenode = RpcClient(finder, token, ROLE, _TIMEOUT)
        await process.wait_for(lambda: keep_trying(namenode.connect, process.unready))
        arena.belong_to(namenode.cluster)

        host = options.advertise or options.listen.host
        if Address(host, 0).is_wildcard:
            host = namenode.local_host
        address = Address(host, port)
        registration = Registration(
            id=member,
            name=options.name,
            location=options.location,
            rack=options.rack,
            tier=options.tier,
            capacity=arena.capacity,
            incarnation=arena.header.incarnation,
            contact=Contact(str(address), socket_name, str(one_sided.address) if one_sided else ""),
        )
        fence = WriteFence(lambda lease: namenode.call(calls.lease_is_live, lease))
        access = Access(token, namenode.cluster, _TIMEOUT / 2)
        group = EndpointGroup(TransportPolicy("auto"), access)
        jobs = Jobs(arena, namenode, group, options.repair_rate)
        session = NameNodeSession(registration, arena, fence, jobs, namenode, options.security)

        greeting = Greeting("DataNode", namenode.cluster, member)
        streams = StreamServer(arena, fence, options.security, greeting)
        for listener in tcp, unix:
            stack.callback(process.task(streams.accept(listener)).cancel)
        if one_sided:
            one_sided.serve(fence, options.security, greeting)
        log.info("DataNode %s serves at %s", member, address)

        def one_session() -> None:
            session.serve(on_online=lambda: process.ready(address))

        def sessions() -> None:
            keep_trying(one_session, process.unready, options.security.may_yet_pass)

        if isinstance(arena.storage, DiskStorage):
            process.thread("sync", arena.storage.keep_syncing)
        else:
            brief = RpcClient(finder, token, ROLE, handover.TIMEOUT, namenode.cluster)
            process.before_exit = lambda: handover.hand_over(brief, jobs)
        process.thread("jobs", jobs.work)
        process.thread("session", sessions)
        await process.stopped()


@contextlib.contextmanager
def _unix_listener(directory: Path | None, member: str) -> Iterator[tuple[str, socket.socket]]:
    """An abstract socket serves this network namespace. A file serves all who can mount it."""
    if directory is None:
        with sockets.listen_unix(name := f"@crail/{member}") as listener:
            yield name, listener
        return
    path = directory.absolute() / f"{member}.sock"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with sockets.listen_unix(str(path)) as listener:
        path.chmod(0o666)  # Jobs run as any user, and the token decides who gets in.
        try:
            yield str(path), listener
        finally:
            path.unlink(missing_ok=True)
