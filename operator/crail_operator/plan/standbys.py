"""Replaces a standby whose node or volume is lost. The new one starts empty, and catches up.

A journal is given up only while another member leads without it, and only if a new member has a
node to go to. Otherwise the old one may as well come back.
"""

from collections import Counter

from crail_operator.api import names
from crail_operator.api.objects import annotation, condition, dig, is_deleting, parse_time
from crail_operator.plan.actions import ForgetNameNode, annotate
from crail_operator.plan.members import Member
from crail_operator.plan.pods import current_image
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.plan.roles.base import JOIN_TIMEOUT
from crail_operator.plan.roles.replicated import ReplicatedNameNodeRole
from crail_operator.ras.fit import matches

_LEAST_START_SECONDS = 60  # Attaching a volume can take this long.


def keep_standbys(plan: ResourcePlan) -> None:
    role = plan.role
    if not isinstance(role, ReplicatedNameNodeRole):
        return
    for member in plan.members:
        if member.claim is None or member.removed or is_deleting(member.claim):
            continue
        if role.serves(member) and not annotation(member.claim, names.JOINED):
            plan.actions.append(annotate(member.claim, {names.JOINED: "true"}))
        elif role.is_behind(member) and (why := _why_lost(plan, member)):
            _replace(plan, member, why)
    for name in sorted(role.roles.keys() - {member.name for member in plan.members}):
        if role.roles[name] == "away":
            plan.actions.append(ForgetNameNode(plan.cluster.ref, name))
    _report_no_leader(plan, role.recorded_in_sync)


def _why_lost(plan: ResourcePlan, member: Member) -> str | None:
    observed = plan.observed
    if dig(member.claim, "status", "phase") == "Lost":
        return "its volume is lost"
    if member.pod is not None:
        if observed.node_is_lost(member.node):
            return f"{member.node} is dead"
        return "it cannot start on its volume" if _fails_on_its_volume(plan, member) else None
    terms = plan.role.volume_terms(member)
    if not terms or member.ordinal not in plan.wanted_nodes:
        return None
    # A node that has only just died, or has just refused the pod, is given its time.
    may_return = any(
        node.name in plan.refusals
        or (node.dead_since is not None and not observed.node_is_lost(node.name))
        for node in observed.nodes.values()
        if matches(terms, node)
    )
    return None if may_return else "no node that can take it reaches its volume"


def _fails_on_its_volume(plan: ResourcePlan, member: Member) -> bool:
    """Whether it has long failed to start, although the leader runs in a pod just like it.

    Only a claim that once worked is blamed, so a fault of another kind costs one claim at most.
    """
    now = plan.observed.now
    twins = (other for other in plan.members if other is not member and other.ready)
    since = parse_time(condition(member.pod, "Ready").get("lastTransitionTime"))
    return (
        member.active
        and bool(annotation(member.claim, names.JOINED))
        and member.container("state", "waiting", "reason")
        in ("ContainerCreating", "CrashLoopBackOff")
        and member.container("lastState", "terminated", "reason") != "OOMKilled"
        and now - since > max(plan.observed.settings.dead_node_grace, _LEAST_START_SECONDS)
        and any(
            annotation(twin.pod, names.DIGEST) == annotation(member.pod, names.DIGEST)
            and current_image(twin.pod, now) == current_image(member.pod, now)
            for twin in twins
        )
    )


def _replace(plan: ResourcePlan, member: Member, why: str) -> None:
    siblings = Counter(other.node for other in plan.members if other.pod and other is not member)
    request = plan.placement_request(plan.template.pod, siblings, [])
    is_dead = plan.observed.node_is_lost(member.node)
    frees_its_node = member.pod is not None and not is_dead
    if frees_its_node or not all(map(request.fit_failure, plan.placer.nodes.values())):
        plan.remove(member, why, with_claim=True, force=is_dead)
    else:
        plan.wanted_nodes[member.ordinal] = []


def _report_no_leader(plan: ResourcePlan, in_sync: list[str]) -> None:
    if not in_sync or any(member.ready for member in plan.members):
        return
    changes = [
        condition(m.pod, "Ready").get("lastTransitionTime") for m in plan.members if m.running
    ]
    if changes and plan.observed.now - max(map(parse_time, changes)) > JOIN_TIMEOUT:
        who = " or ".join(in_sync)
        cause = f"only {who} may lead, with the journal that holds every acknowledged change"
        plan.block("NoLeader", f"{cause}: bring it back, or see docs/standbys.md")
