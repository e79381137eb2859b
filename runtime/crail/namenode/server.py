"""Puts a NameNode together."""

import asyncio
import contextlib
import gc
import logging
from dataclasses import dataclass
from pathlib import Path

from crail.namenode.cluster import ClusterService
from crail.namenode.journal import Journal
from crail.namenode.keeper import Keeper, recover
from crail.namenode.metrics import cluster_metrics
from crail.namenode.service import FileService, SplitService
from crail.namenode.state.core import StoreSettings
from crail.rpc import metrics
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.server import RpcServer
from crail.rpc.shell import Shell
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


async def serve(options: Options, shell: Shell) -> None:
    with contextlib.closing(Journal(options.directory, options.cluster_id)) as journal:
        shell.unready_because = "replaying the journal"
        state = recover(journal, options.settings)
        # A full collection would walk every file's node, and stall all clients meanwhile.
        gc.set_threshold(10_000, 10, 1 << 30)
        keeper = Keeper(state, journal, options.sync_always)
        cluster = ClusterService(state, keeper, journal.cluster)
        services = FileService(state, keeper), SplitService(state, keeper), cluster
        dispatcher = Dispatcher(calls_in(calls), *services, once=keeper.once)
        greeting = Greeting("NameNode", journal.cluster, block_size=options.settings.block_size)
        server = RpcServer(dispatcher, options.token, greeting)
        metrics.watch(lambda: cluster_metrics(cluster.status(), state, journal))
        upkeep = keeper.keep_syncing(), keeper.keep_compacting(), cluster.keep_up()
        tasks = [shell.task(work) for work in upkeep]
        try:
            address = await server.listen(options.listen, options.rdma)
            log.info("the NameNode of cluster %s serves at %s", journal.cluster, address)
            shell.ready(address)
            await shell.stopped()
        finally:
            server.close()
            for task in tasks:
                task.cancel()
            # No thread may still be writing when the journal closes.
            await asyncio.get_running_loop().shutdown_default_executor()
