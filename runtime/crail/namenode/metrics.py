"""What a scrape of the NameNode reports about the cluster."""

import typing
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric

from crail.namenode.log.journal import Journal
from crail.namenode.replication.member import Member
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
    yield CounterMetricFamily(
        "crail_evictions",
        "Entries that evictable directories have lost to writes.",
        status.evictions,
    )
    yield gauge("crail_journal_bytes", "What a restart would read.", journal.size)
    in_sync = sum(namenode.role in ("leader", "standby") for namenode in status.namenodes)
    yield gauge("crail_namenodes", "NameNodes, with those that are away.", len(status.namenodes))
    yield gauge("crail_namenodes_in_sync", "The leader and its standbys.", in_sync)


def failover_metrics(member: Member) -> Iterator[Metric]:
    record = member.record
    yield gauge("crail_namenode_leader", "1 if this NameNode serves.", member.is_serving())
    yield gauge("crail_namenode_epoch", "Rises at each takeover.", record.epoch if record else 0)
