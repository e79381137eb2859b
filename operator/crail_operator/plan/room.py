"""Whether a cluster has the room to drain a DataNode, as far as its figures tell."""

from crail.wire.quantities import format_size
from crail.wire.status import MemberStatus
from crail_operator.plan.cluster import Cluster
from crail_operator.plan.observed import Observed


def shortfall(
    cluster: Cluster, observed: Observed, leaving: MemberStatus, extra: int = 0
) -> str | None:
    """Why the other members surely cannot take its blocks. The NameNode may find more reasons.

    `extra` is the capacity of one more, empty member to reckon with.
    """
    others = [
        entry
        for entry in (cluster.status.datanodes if cluster.status else ())
        if entry.shown_state == "live"
        and entry is not leaving
        and not ((node := observed.nodes.get(entry.location)) and node.cordoned)
    ]
    hosts_left = {entry.location for entry in others}
    room = extra + sum(entry.capacity for entry in others)
    # On a last host one copy will be enough, and what it holds are those very blocks.
    if cluster.replication or len(hosts_left) != 1 or leaving.location in hosts_left:
        room -= sum(entry.needed for entry in others)
    if leaving.needed > room:
        return describe_lack(leaving.needed - room)
    if cluster.replication and leaving.needed and len(others) + bool(extra) < cluster.replication:
        left = f"only {len(others)} would be left"
        return f"replication is {cluster.replication} and {left}: add DataNodes"
    return None


def describe_lack(size: int) -> str:
    return f"{format_size(size)} of its blocks have no room elsewhere: add DataNodes"
