"""Members that must go: one at a time, and only once they hold nothing."""

from enum import IntEnum
from typing import NamedTuple

from crail.wire.quantities import format_size
from crail.wire.records import MemberStatus
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import annotation, dig, is_deleting, parse_time
from crail_operator.api.specs import DataNodeSpec, NameNodeSpec
from crail_operator.plan.actions import Notify, Patch, SetDraining, annotate
from crail_operator.plan.draft import Draft
from crail_operator.plan.members import Member

JOIN_TIME = 15  # A running DataNode that has not joined by then is not about to.
EVICTION_TIME = 15  # kubectl drain tries again every 5 s.


class Urgency(IntEnum):
    NODE = 0
    SURPLUS = 1
    CHANGE = 2


class Departure(NamedTuple):
    member: Member
    urgency: Urgency
    why: str


def plan_departures(draft: Draft) -> None:
    waiting = []
    for member in draft.members:
        if member.removed or member.holder is None:
            continue
        if _has_other_blocks(draft, member):
            draft.remove(member, "its blocks are of a cluster that is gone", with_claim=True)
            continue
        departure = _departure(draft, member)
        idle = not (draft.serves(member) or _may_be_waiting_for_namenode(draft, member))
        if departure and idle and may_go(draft, member):
            _let_go(draft, departure)
            continue
        if member.pod and member.active and _evictable_since(member):
            draft.actions.append(
                Patch(member.pod, {"metadata": {"labels": {names.EVICTABLE: None}}})
            )
        if departure is None:
            _call_off(draft, member)
        elif member.active:
            waiting.append(departure)
    if not waiting:
        return

    waiting.sort(
        key=lambda d: (not _marked(d.member), d.urgency, d.member.ready, -d.member.ordinal)
    )
    first, *others = waiting
    if not _marked(first.member) and (awaited := _awaited(draft, first)):
        draft.hold(
            "Updating", f"{first.member.name} must go ({first.why}), and waits for {awaited}"
        )
    else:
        _send_off(draft, first)
    # An empty member never holds up its node's drain.
    for departure in others:
        listed = departure.member.listed
        if departure.urgency is Urgency.NODE and listed and not listed.used:
            _send_off(draft, departure)


def may_go(draft: Draft, member: Member) -> bool:
    """Whether the member's pod can go, and its arena with it, without loss."""
    spec, cluster = draft.resource.spec, draft.cluster
    if isinstance(spec, NameNodeSpec):
        empty = not cluster.store.files if cluster.store else not _has_run(member)
        return empty or not spec.storage.ephemeral
    if draft.kind is Kind.ObjectServer or not cluster.exists:
        return True
    if member.listed:
        return member.listed.state == "drained"
    if member.ready or any(e.used and e.state != "dead" for e in member.namesakes):
        return False
    if cluster.store is None:
        return not annotation(member.holder, names.MEMBER_ID) and not _has_run(member)
    started = member.container("state", "running", "startedAt")
    since = parse_time(started or dig(member.pod, "metadata", "creationTimestamp"))
    return not member.bound or draft.seen.now - max(since, cluster.up_since) > JOIN_TIME


def node_is_lost(draft: Draft, member: Member) -> bool:
    """Whether its node has been dead for the grace time. Kubernetes clears deleted nodes itself."""
    node, seen = draft.seen.nodes.get(member.node), draft.seen
    if node is None or node.dead_since is None:
        return False
    return seen.now - node.dead_since >= seen.settings.dead_node_grace


def claim_capacity(draft: Draft, member: Member) -> int | None:
    """The capacity of the arena on the member's claim, if the spec now asks for another."""
    spec, capacity = draft.resource.spec, annotation(member.claim, names.CAPACITY)
    if isinstance(spec, DataNodeSpec) and capacity.isdecimal() and int(capacity) != spec.capacity:
        return int(capacity)
    return None


def _departure(draft: Draft, member: Member) -> Departure | None:
    node = draft.seen.nodes.get(member.node)
    if draft.kind is Kind.DataNode and member.active:
        if node and node.cordoned:
            return Departure(member, Urgency.NODE, f"{member.node} is cordoned")
        if node_is_lost(draft, member):
            return Departure(member, Urgency.NODE, f"{member.node} is dead")
    if member.ordinal >= draft.resource.replicas:
        return Departure(member, Urgency.SURPLUS, f"replicas is {draft.resource.replicas}")
    if _claim_is_spent(draft, member):
        return Departure(member, Urgency.CHANGE, "it needs a new claim")
    if member.active and annotation(member.pod, names.DIGEST) != draft.template.digest:
        return Departure(member, Urgency.CHANGE, "its pod has changed")
    if draft.kind is Kind.NameNode and member.active and draft.cluster.journal_lost:
        # Only a cluster's first pod can do this. The next is given the id, and refuses to start.
        return Departure(member, Urgency.CHANGE, "it started on an empty journal")
    return None


def _claim_is_spent(draft: Draft, member: Member) -> bool:
    return (
        draft.kind is Kind.DataNode
        and member.claim is not None
        and (
            member.ordinal >= draft.resource.replicas
            or is_deleting(member.claim)
            or claim_capacity(draft, member) is not None
        )
    )


def _has_other_blocks(draft: Draft, member: Member) -> bool:
    if draft.kind is Kind.NameNode or draft.cluster.store is None or member.connected:
        return False
    return annotation(member.holder, names.CLUSTER_ID) not in ("", draft.cluster.id)


def _has_run(member: Member) -> bool:
    return bool(member.container("containerID") or member.container("lastState"))


def _marked(member: Member) -> bool:
    return bool(annotation(member.holder, names.LEAVING))


def _may_be_waiting_for_namenode(draft: Draft, member: Member) -> bool:
    """Whether an ObjectServer that does not serve may be sound all the same."""
    cluster = draft.cluster
    unsettled = cluster.store is None or draft.seen.now - cluster.up_since < JOIN_TIME
    runs = draft.kind is Kind.ObjectServer and member.container("state", "running")
    return bool(runs) and cluster.exists and unsettled


def _awaited(draft: Draft, departure: Departure) -> str | None:
    """The member that must be dealt with before this one starts to leave."""
    leaver, store = departure.member, draft.cluster.store
    others = [member for member in draft.members if member is not leaver]
    has_blocks = leaver.listed is not None and leaver.listed.used > 0
    if has_blocks and store:
        # One drain at a time in the whole cluster, or two could count on each other's room.
        if draft.cluster.ref in draft.drains_begun:
            return "another DataNode"
        for entry in store.datanodes:
            if entry.state == "draining" and not entry.lacking and entry is not leaver.listed:
                return entry.name
    sound = has_blocks or draft.serves(leaver) or _may_be_waiting_for_namenode(draft, leaver)
    if departure.urgency is Urgency.CHANGE and sound:
        # A spec that does not work must cost one member, not all.
        return next((member.name for member in others if not draft.serves(member)), None)
    # The last one to go is awaited, unless it waits for a dead kubelet.
    for member in others:
        node = draft.seen.nodes.get(member.node)
        if member.pod and not member.active and node and node.dead_since is None:
            return member.name
    return None


def _evictable_since(member: Member) -> int:
    since = dig(member.pod, "metadata", "labels", names.EVICTABLE) or ""
    return int(since) if since.isdecimal() else 0


def _let_go(draft: Draft, departure: Departure) -> None:
    """Remove a member that holds nothing, unless whoever drains its node does so first.

    `kubectl drain` evicts by name. Had we replaced the pod between two of its attempts, it would
    go on for ever against the new one, on another node.
    """
    member, now = departure.member, draft.seen.now
    running = member.active and dig(member.pod, "status", "phase") == "Running"
    if member.pod and running and departure.urgency is Urgency.NODE:
        if not (since := _evictable_since(member)):
            labels = {names.EVICTABLE: str(since := int(now))}
            draft.actions.append(Patch(member.pod, {"metadata": {"labels": labels}}))
        if now - since < EVICTION_TIME:
            return draft.hold("Draining", f"{member.name} holds nothing, and may be evicted")
    return draft.remove(member, departure.why, with_claim=_claim_is_spent(draft, member))


def _send_off(draft: Draft, departure: Departure) -> None:
    member, _, why = departure
    listed, must_go = member.listed, f"{member.name} must go ({why})"
    if may_go(draft, member):
        return draft.remove(member, why)
    if draft.kind is Kind.NameNode:
        remedy = "undo the change, or delete the pod to lose them"
        return draft.hold("Ephemeral", f"{must_go}, but all files would go with it: {remedy}")
    if listed is None:
        cause = draft.cluster.trouble or "it may be about to join"
        return draft.hold("Draining", f"{must_go}, but cannot be drained yet: {cause}")
    # A draining member takes no writes, so a drain that is sure to stick is not begun.
    begun = listed.state == "draining" or (listed.state == "dead" and _marked(member))
    if not begun and (shortfall := _shortfall(draft, listed)):
        return draft.hold("NoRoom", f"{must_go}, but {shortfall}")
    draft.drain(member, why)
    if listed.lacking:
        return draft.hold("NoRoom", f"{must_go}, but {_no_room(listed.lacking)}")
    if listed.state == "dead":
        wait = "it stays until it is back, or its blocks have copies elsewhere"
        return draft.hold("Draining", f"{must_go}, but is not connected; {wait}")
    return draft.hold("Draining", f"{must_go}: {format_size(listed.used)} left to move")


def _no_room(size: int) -> str:
    return (
        f"{format_size(size)} of its blocks have no room elsewhere: add DataNodes or remove files"
    )


def _shortfall(draft: Draft, leaver: MemberStatus) -> str | None:
    """Why the other members are sure not to take its blocks. The NameNode may find more."""
    cluster = draft.cluster
    others = [
        entry
        for entry in (cluster.store.datanodes if cluster.store else ())
        if entry.state == "live"
        and entry is not leaver
        and not ((node := draft.seen.nodes.get(entry.location)) and node.cordoned)
    ]
    if (lacking := leaver.used - sum(entry.capacity - entry.used for entry in others)) > 0:
        return _no_room(lacking)
    if leaver.used and len(others) < cluster.replication:
        left = f"only {len(others)} would be left"
        return f"replication is {cluster.replication} and {left}: add DataNodes"
    return None


def _call_off(draft: Draft, member: Member) -> None:
    """Undo our drain of a member that is to stay after all, or is back on its claim."""
    if member.holder and member.active and _marked(member) and draft.cluster.store:
        if member.listed:
            draft.actions.append(SetDraining(draft.cluster.ref, member.listed.id, False))
        draft.actions += [
            annotate(member.holder, {names.LEAVING: None}),
            Notify("Undrained", f"{member.name} takes blocks again"),
        ]
