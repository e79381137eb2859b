"""Puts a NameNode together."""

import asyncio
import contextlib
import gc
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from crail.namenode.cluster import ClusterService, LoneNameNode
from crail.namenode.gate import CommitGate
from crail.namenode.log.compaction import Compactor
from crail.namenode.log.journal import Journal
from crail.namenode.log.replay import replay
from crail.namenode.log.writer import JournalWriter
from crail.namenode.metrics import cluster_metrics
from crail.namenode.service import FileService, LeaseService, SplitService
from crail.namenode.state.core import StoreSettings
from crail.rpc import metrics
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.process import ServerProcess
from crail.rpc.server import RpcServer
from crail.wire import namenode as calls
from crail.wire.addresses import Address
from crail.wire.calls import calls_in
from crail.wire.handshake import Greeting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    listen: Address
    directory: Path
    token: str
    settings: StoreSettings
    sync_always: bool
    cluster_id: str | None
    rdma: str | None


async def serve(options: Options, process: ServerProcess) -> None:
    with contextlib.closing(Journal(options.directory, options.cluster_id)) as journal:
        process.unready_because = "replaying the journal"
        # A full collection would walk every file's node, and stall all clients meanwhile.
        gc.set_threshold(5000, 5, 1 << 30)
        state = replay(journal, options.settings)
        writer = JournalWriter.take_lead(state, journal, time.time(), options.sync_always)
        compactor = Compactor(state, journal, writer)
        me = LoneNameNode()
        cluster = ClusterService(state, writer, compactor, journal.cluster, options.sync_always, me)
        services = FileService(state), SplitService(state), LeaseService(state), cluster
        gate = CommitGate(state, writer, compactor)
        dispatcher = Dispatcher(calls_in(calls), *services, middleware=gate)
        greeting = Greeting("NameNode", journal.cluster, block_size=options.settings.block_size)
        server = RpcServer(dispatcher, options.token, greeting)
        metrics.watch(lambda: cluster_metrics(cluster.status(), state, journal))
        syncing = writer.keep_syncing(), writer.keep_watermark_synced()
        upkeep = *syncing, compactor.keep_compacting(), cluster.keep_up()
        tasks = [process.task(work) for work in upkeep]
        try:
            address = await server.listen(options.listen, options.rdma)
            me.address = str(address)
            log.info("the NameNode of cluster %s serves at %s", journal.cluster, address)
            process.ready(address)
            await process.stopped()
        finally:
            server.close()
            for task in tasks:
                task.cancel()
            # No thread may still be writing when the journal closes.
            await asyncio.get_running_loop().shutdown_default_executor()
