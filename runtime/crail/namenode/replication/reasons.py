"""Why a member neither leads nor stands by, in words for its log, its probe and its clients."""

from crail.namenode.replication.protocol import Failover, Role

_ACCEPT = "`crail promote --accept-loss {address}`"


def unready_reason(failover: Failover, arbiter_error: str, leader_error: str) -> str | None:
    """For a member that does not lead. None if it is a standby that is in sync."""
    if failover.role is Role.RESIGNED:
        return "it is handing over"
    if failover.is_following:
        return None if failover.is_in_sync else "it is catching up"
    if failover.log is None:
        return "it is replaying its journal"
    if failover.role is Role.ELECTED:
        return "it is taking over"
    if arbiter_error or not failover.has_read:
        return f"it has no leader, and cannot use the arbiter: {arbiter_error or 'no answer yet'}"
    return _why_it_waits(failover, leader_error).replace("{address}", failover.me.address)


def _why_it_waits(failover: Failover, leader_error: str) -> str:
    record, found, log = failover.record, failover.found, failover.log
    assert log is not None
    if found and failover.is_foreign:
        cause = f"the arbiter is that of cluster {found.cluster}, not {(record or log).cluster}"
        return f"{cause}; give each cluster an arbiter of its own"
    if record is None:
        if found is None or log.is_empty:
            return "it waits for a NameNode that has the cluster's journal"
        cause = "its journal did not come from the cluster's other NameNodes"
        return f"{cause}; empty its directory to join them, or replace theirs by {_ACCEPT}"
    leader = record.member(record.leader)
    if found != record:
        cause = "the arbiter's record was deleted or replaced"
        wanted = "every NameNode that was in sync"
    elif failover.is_in_sync:
        cause = leader_error or "no answer yet"
        is_me = leader.id == failover.me.id
        return "it is starting" if is_me else f"it has no contact with {leader.name}: {cause}"
    else:
        cause = "it may lack acknowledged changes"
        if leader.name == failover.me.name:
            cause += " (its journal was emptied, copied or cut, or lost power before a sync)"
        elif leader_error:
            cause += f", and cannot follow {leader.name} ({leader_error})"
        else:
            return f"it is connecting to {leader.name}"
        wanted = " or ".join(record.member(id).name for id in record.in_sync) + ", with its journal"
    remedy = f"bring back {wanted}"
    if not log.is_empty:
        remedy += f", or give up what this one lacks by {_ACCEPT}"
    return f"it may not lead: {cause}; {remedy}"
