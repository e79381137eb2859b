"""What a scrape of the NameNode reports about the cluster."""

import typing
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from crail.namenode.log.journal import Journal
from crail.namenode.replication.member import Member
from crail.namenode.state.core import State
from crail.rpc.metrics import gauge, gauges
from crail.wire.arena import PAGE
from crail.wire.status import BackingStatus, ShownState, Status

# For each backed directory: a metric's name, the field of its status, and the help.
_BACKING_GAUGES = (
    ("crail_backing_size_bytes", "size", "The size of its files."),
    ("crail_backing_resident_bytes", "resident", "How much of that is in the store."),
    ("crail_backing_dirty_files", "dirty_files", "Files with changes that the bucket lacks."),
    ("crail_backing_dirty_bytes", "dirty", "Their size."),
    ("crail_backing_dirty_age_seconds", "dirty_seconds", "The age of the oldest such change."),
    ("crail_backing_conflicts", "conflicts", "Dirty files whose objects have changed too."),
    ("crail_backing_refused_keys", "refused", "Objects whose keys make no path."),
)
_BACKING_COUNTERS = (
    ("crail_backing_hits", "hits", "Files that were wholly resident when they were opened."),
    ("crail_backing_misses", "misses", "Files that were not."),
    ("crail_backing_fetched_bytes", "fetched", "Bytes fetched from the bucket."),
    ("crail_backing_evictions", "evictions", "Times that a clean file gave up blocks."),
)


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
    pool = [member for member in state.pool.members.values() if member.registration.id in used]
    cached = {member.registration.id: member.cached_pages * PAGE for member in pool}
    yield gauges("crail_cached_bytes", "The part that is clean or evictable.", "member", cached)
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
    # A scrape needs no token, so it shows no path.
    ids = {backing.path: str(backing.id) for backing in state.backings.by_id.values()}
    yield from _backing_metrics({each.owner or ids[each.path]: each for each in status.backings})


def _backing_metrics(backings: dict[str, BackingStatus]) -> Iterator[Metric]:
    for kind, rows in (
        (GaugeMetricFamily, _BACKING_GAUGES),
        (CounterMetricFamily, _BACKING_COUNTERS),
    ):
        for name, field, help in rows:
            family = kind(name, help, labels=["backing"])
            for label, backing in backings.items():
                family.add_metric([label], getattr(backing, field))
            yield family
    servers = {label: len(backing.servers) for label, backing in backings.items()}
    failing = {label: backing.error is not None for label, backing in backings.items()}
    yield gauges("crail_backing_servers", "Servers that are connected.", "backing", servers)
    yield gauges("crail_backing_failing", "1 while its status has an error.", "backing", failing)


def failover_metrics(member: Member) -> Iterator[Metric]:
    record = member.record
    yield gauge("crail_namenode_leader", "1 if this NameNode serves.", member.is_serving())
    yield gauge("crail_namenode_epoch", "Rises at each takeover.", record.epoch if record else 0)
