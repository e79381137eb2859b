"""What a scrape of the NameNode reports about the cluster."""

import typing
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric

from crail.namenode.log.journal import Journal
from crail.namenode.state.core import State
from crail.rpc.metrics import gauge, gauges
from crail.wire.records import ShownState, Status


def cluster_metrics(status: Status, state: State, journal: Journal) -> Iterator[Metric]:
    members = status.datanodes
    counts = Counter(member.shown_state for member in members)
    states = {name: counts[name] for name in typing.get_args(ShownState)}
    capacity = {member.id: member.capacity for member in members if member.state != "dead"}
    used = {member.id: member.used for member in members if member.state != "dead"}
    yield gauge("crail_files", "Files in the store.", status.files)
    yield gauges("crail_datanodes", "DataNodes in each state.", "state", states)
    yield gauges("crail_capacity_bytes", "Room for blocks, unless dead.", "member", capacity)
    yield gauges("crail_used_bytes", "Room that blocks take, unless dead.", "member", used)
    yield gauge("crail_blocks_under_replicated", "Blocks short of copies.", status.under_replicated)
    yield gauge("crail_blocks_missing", "Blocks with no copy in reach.", status.missing)
    yield gauge(
        "crail_namenode_memory_bytes", "Names, maps and small values.", state.footprint.in_use
    )
    yield gauge("crail_namenode_memory_limit_bytes", "Its --memory.", state.settings.memory)
    yield gauge("crail_journal_bytes", "What a restart would read.", journal.size)
