"""Puts a NameNode together."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.core import Metric

from crail.namenode import garbage
from crail.namenode.cluster import ClusterService, LoneNameNode, NameNodes
from crail.namenode.gate import CommitGate
from crail.namenode.log.journal import Journal
from crail.namenode.metrics import cluster_metrics, failover_metrics
from crail.namenode.replication.arbiter import Arbiter
from crail.namenode.replication.identity import MemberFile
from crail.namenode.replication.member import Member, MemberSettings
from crail.namenode.replication.replica import Replica
from crail.namenode.replication.shipping import Shipper
from crail.namenode.service import FileService, LeaseService, SplitService
from crail.namenode.state.core import StoreSettings
from crail.namenode.writeback import WriteBackService
from crail.rpc import metrics
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.process import ServerProcess
from crail.rpc.security import ServerSecurity
from crail.rpc.server import RpcServer
from crail.wire import backing, namenode, replication, splits
from crail.wire import cluster as cluster_calls
from crail.wire.addresses import Address
from crail.wire.calls import calls_in
from crail.wire.handshake import Greeting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    listen: Address
    directory: Path
    security: ServerSecurity
    settings: StoreSettings
    sync_always: bool
    cluster_id: str | None
    rdma: str | None
    arbiter: Arbiter | None
    name: str | None
    advertise: str | None


class _Services:
    """Opens the services of a NameNode that leads."""

    def __init__(self, namenodes: NameNodes, security: ServerSecurity) -> None:
        self._security = security
        self._namenodes = namenodes
        self._serving: tuple[ClusterService, Replica] | None = None
        metrics.watch(self._metrics)

    def open(
        self, replica: Replica, shipper: Shipper | None = None
    ) -> tuple[Dispatcher, Coroutine[Any, Any, None]]:
        state, writer, compactor = replica.state, replica.writer, replica.compactor
        commits = shipper.durable if shipper else writer
        id, namenodes = replica.journal.cluster, self._namenodes
        cluster = ClusterService(state, writer, commits, compactor, id, namenodes, self._security)
        services = FileService(state), SplitService(state), LeaseService(state), cluster
        served = calls_in(namenode, splits, cluster_calls, backing)
        served += calls_in(replication) if shipper else [replication.promote]
        write_back = WriteBackService(state, cluster.backing)
        gate = CommitGate(state, writer, compactor, shipper)
        dispatcher = Dispatcher(
            served, *services, cluster.backing, write_back, shipper, namenodes, middleware=gate
        )
        return dispatcher, self._keep_up(cluster, replica)

    async def _keep_up(self, cluster: ClusterService, replica: Replica) -> None:
        self._serving = cluster, replica
        try:
            await cluster.keep_up()
        finally:
            self._serving = None

    def _metrics(self) -> Iterator[Metric]:
        if self._serving is not None:
            cluster, replica = self._serving
            yield from cluster_metrics(cluster.status(), replica.state, replica.journal)


async def serve(options: Options, process: ServerProcess) -> None:
    may_be_empty = options.arbiter is not None
    with contextlib.closing(
        Journal(options.directory, options.cluster_id, may_be_empty)
    ) as journal:
        process.unready_because = "replaying the journal"
        garbage.stop_full_collections()
        if options.arbiter is None:
            await _serve_alone(options, journal, process)
        else:
            await _serve_as_member(options, options.arbiter, journal, process)


async def _serve_alone(options: Options, journal: Journal, process: ServerProcess) -> None:
    MemberFile(options.directory).check_may_run_alone()
    replica = Replica(journal, options.settings, options.sync_always, process)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(replica.close)
        if not journal.recovery.cluster:
            where = journal.directory.absolute()
            log.warning("%s has no journal, so a new, empty cluster begins", where)
        await replica.take_lead(journal.cluster)
        me = LoneNameNode(options.name)
        dispatcher, upkeep = _Services(me, options.security).open(replica)
        stack.callback(process.task(upkeep).cancel)
        greeting = Greeting("NameNode", journal.cluster, block_size=options.settings.block_size)
        server = RpcServer(dispatcher, options.security, greeting)
        stack.callback(server.close)
        address = await server.listen(options.listen, options.rdma)
        me.address = str(Address(options.advertise or address.host, address.port))
        log.info("the NameNode of cluster %s serves at %s", journal.cluster, address)
        process.ready(address)
        await process.stopped()


async def _serve_as_member(
    options: Options, arbiter: Arbiter, journal: Journal, process: ServerProcess
) -> None:
    settings = MemberSettings(
        options.settings, options.sync_always, options.security, options.cluster_id
    )
    member = Member(settings, arbiter, process)
    metrics.watch(lambda: failover_metrics(member))
    with contextlib.closing(member.server):
        host, port = await member.server.listen(options.listen, options.rdma)
        address = str(Address(options.advertise or host, port))
        log.info("the NameNode listens at %s", address)
        services = _Services(member, options.security)
        work = member.run(journal, options.name or address, address, services.open)
        running = process.task(work)
        try:
            await process.stopped()
            await member.resign()
        finally:
            running.cancel()
            await asyncio.wait([running])
