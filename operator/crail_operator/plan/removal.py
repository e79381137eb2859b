"""Removes members that are surplus, outdated or on a node that they must leave.

A pod is deleted only when its role says that it may go, which for one that holds blocks means after
a drain. Members that are in use go one at a time. A drain lasts many rounds, and its progress is
read afresh each time from the NameNode and from an annotation, so the operator may die at any step.
"""

from enum import IntEnum
from typing import NamedTuple

from crail.wire.quantities import format_size
from crail_operator.api import names
from crail_operator.api.objects import dig
from crail_operator.plan.actions import Notify, Patch, SetDraining, annotate
from crail_operator.plan.extras import extras_to_keep, wait_for_extra
from crail_operator.plan.members import Member
from crail_operator.plan.replacement import UNCHECKED, obstacle_to_replacing
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.plan.room import describe_lack, shortfall
from crail_operator.plan.spreading import reason_to_spread

_EVICTION_TIMEOUT = 15  # kubectl drain retries an eviction every 5 s.


class Cause(IntEnum):
    """Why a member must go, the most urgent first."""

    NODE = 0
    SURPLUS = 1
    CHANGE = 2


class Removal(NamedTuple):
    member: Member
    cause: Cause
    why: str


def remove_members(plan: ResourcePlan) -> None:
    role, queue, extras = plan.role, [], extras_to_keep(plan)
    for member in plan.members:
        if member.removed or member.data_owner is None:
            continue
        if role.belongs_to_former_cluster(member):
            plan.remove(member, "its blocks are of a cluster that is gone", with_claim=True)
            continue
        removal = None if member in extras else _removal_of(plan, member)
        if removal and not role.may_be_healthy(member) and role.may_go(member):
            if _replacement_is_sure(plan, removal):
                _remove_idle(plan, removal)
            continue
        if member.pod and member.active and _evictable_since(member):
            # It is no longer idle, so the disruption budget must cover it again.
            plan.actions.append(
                Patch(member.pod, {"metadata": {"labels": {names.EVICTABLE: None}}})
            )
        if removal is None:
            _cancel_drain(plan, member)
        elif member.active:
            queue.append(removal)
    if not queue:
        return

    queue.sort(key=lambda each: (not each.member.leaving, each.cause, role.roll_order(each.member)))
    first, *others = queue
    if not first.member.leaving and (awaited := _must_wait_for(plan, first)):
        plan.block(
            "Updating", f"{first.member.name} must go ({first.why}), and waits for {awaited}"
        )
    elif _replacement_is_sure(plan, first):
        _remove_or_drain(plan, first)
    # An empty member skips the queue, so that it never holds up the drain of its node.
    for removal in others:
        entry = removal.member.entry
        if removal.cause is Cause.NODE and entry and not entry.used:
            _remove_or_drain(plan, removal)


def report_held_drains(plan: ResourcePlan) -> None:
    for member in plan.members:
        node = plan.observed.nodes.get(member.node)
        is_in_the_way = member.active and member.scheduled and node and node.cordoned
        if is_in_the_way and (why := plan.role.reason_to_hold_drain(member)):
            plan.block("DrainHeld", f"{member.name} holds the drain of {member.node}: {why}")
            if terms := plan.role.volume_terms(member):
                plan.wanted_nodes[member.ordinal] = terms


def _removal_of(plan: ResourcePlan, member: Member) -> Removal | None:
    if member.active and (why := plan.role.reason_to_leave_node(member)):
        return Removal(member, Cause.NODE, why)
    if member.ordinal >= plan.resource.replicas:
        return Removal(member, Cause.SURPLUS, f"replicas is {plan.resource.replicas}")
    if why := plan.role.reason_to_replace(member) or reason_to_spread(plan, member):
        return Removal(member, Cause.CHANGE, why)
    return None


def _must_wait_for(plan: ResourcePlan, removal: Removal) -> str | None:
    """Names the member that must be dealt with before this removal begins, if there is one."""
    member, status = removal.member, plan.cluster.status
    others = [other for other in plan.members if other is not member]
    has_blocks = member.entry is not None and member.entry.used > 0
    if has_blocks and status:
        # A cluster runs one drain at a time. Two could each count on the other's free room.
        if plan.cluster.ref in plan.drains_begun:
            return "another DataNode"
        for entry in status.datanodes:
            if entry.state == "draining" and not entry.lacking and entry is not member.entry:
                return entry.name
    if removal.cause is Cause.CHANGE and (has_blocks or plan.role.may_be_healthy(member)):
        # Go on only while all others serve, so that a broken spec costs one member and not all.
        return next((other.name for other in others if not plan.role.serves(other)), None)
    # Wait for the pod that was deleted last, unless its kubelet is dead and cannot confirm it.
    for other in others:
        node = plan.observed.nodes.get(other.node)
        if other.pod and not other.active and node and node.dead_since is None:
            return other.name
    return None


def _evictable_since(member: Member) -> int:
    since = dig(member.pod, "metadata", "labels", names.EVICTABLE) or ""
    return int(since) if since.isdecimal() else 0


def _remove_idle(plan: ResourcePlan, removal: Removal) -> None:
    """Removes a member that holds nothing. On a cordoned node, it first waits to be evicted.

    `kubectl drain` evicts by name. If we replaced the pod between two of its attempts, it would
    try for ever to evict the new one, which is on another node.
    """
    member, now = removal.member, plan.observed.now
    running = member.active and dig(member.pod, "status", "phase") == "Running"
    if member.pod and running and removal.cause is Cause.NODE:
        if not (since := _evictable_since(member)):
            labels = {names.EVICTABLE: str(since := int(now))}
            plan.actions.append(Patch(member.pod, {"metadata": {"labels": labels}}))
        if now - since < _EVICTION_TIMEOUT:
            return plan.block("Draining", f"{member.name} holds nothing, and may be evicted")
    return plan.remove(member, removal.why, with_claim=plan.role.claim_must_go(member))


def _remove_or_drain(plan: ResourcePlan, removal: Removal) -> None:
    member, _, why = removal
    entry, must_go = member.entry, f"{member.name} must go ({why})"
    if plan.role.may_go(member):
        return plan.remove(member, why)
    if stay := plan.role.reason_to_stay(member):
        return plan.block(stay.reason, f"{must_go}, but {stay.message}")
    if entry is None:
        problem = plan.cluster.problem or "it may be about to join"
        return plan.block("Draining", f"{must_go}, but cannot be drained yet: {problem}")
    # A draining member takes no writes, so we do not begin a drain that cannot finish.
    begun = entry.state == "draining" or (entry.state == "dead" and member.leaving)
    if not begun and (lack := shortfall(plan.cluster, plan.observed, entry)):
        lack_even_so = shortfall(plan.cluster, plan.observed, entry, plan.role.capacity)
        return _make_room(plan, removal, lack, not lack_even_so)
    plan.drain(member, why)
    if entry.lacking:
        lack = describe_lack(entry.lacking)
        return _make_room(plan, removal, lack, entry.lacking <= plan.role.capacity)
    if entry.state == "dead":
        wait = "it stays until it is back, or its blocks have copies elsewhere"
        return plan.block("Draining", f"{must_go}, but is not connected; {wait}")
    return plan.block("Draining", f"{must_go}: {format_size(entry.used)} left to move")


def _make_room(plan: ResourcePlan, removal: Removal, lack: str, extra_would_help: bool) -> None:
    reason, message = wait_for_extra(plan, removal.member, lack, extra_would_help)
    joint = "but" if reason == "NoRoom" else "and"
    plan.block(reason, f"{removal.member.name} must go ({removal.why}), {joint} {message}")


def _replacement_is_sure(plan: ResourcePlan, removal: Removal) -> bool:
    """If it is not, this says why. A member that is surplus or must leave its node needs none."""
    member, cause, why = removal
    if cause is not Cause.CHANGE or (
        not plan.role.may_go(member) and plan.role.reason_to_stay(member)
    ):
        return True
    if (obstacle := obstacle_to_replacing(plan, member)) is None:
        return True
    plan.block(obstacle.reason, f"{member.name} must go ({why}), but {obstacle.message}")
    if obstacle is not UNCHECKED:
        _cancel_drain(plan, member)
    return False


def _cancel_drain(plan: ResourcePlan, member: Member) -> None:
    """Undoes our drain of a member that is to stay after all, or has a new pod on its claim."""
    if member.data_owner and member.active and member.leaving and plan.cluster.status:
        if member.entry:
            plan.actions.append(SetDraining(plan.cluster.ref, member.entry.id, False))
        plan.actions += [
            annotate(member.data_owner, {names.LEAVING: None}),
            Notify("Undrained", f"{member.name} takes blocks again"),
        ]
