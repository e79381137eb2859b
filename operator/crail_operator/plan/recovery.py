"""Removes pods that were refused, have failed or are on a lost node, so that they are made anew."""

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import (
    annotation,
    condition,
    dig,
    format_time,
    is_deleting,
    parse_time,
)
from crail_operator.api.statuses import Refusal
from crail_operator.plan.actions import Notify, annotate
from crail_operator.plan.members import Member
from crail_operator.plan.messages import one_line
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.ras.fit import matches

_FIRST_BACK_OFF = 10
_LONGEST_BACK_OFF = 300
_REFUSAL_MEMORY = 600  # For this long after its back-off, a node that refused a pod is tried last.
_MOST_REFUSALS = 100
_SCHEDULER_LAG = 3  # The scheduler may see room on a node a little later than we do.


def recent_refusals(resource: Manifest, now: float) -> dict[str, Refusal]:
    refusals = map(Refusal.model_validate, dig(resource, "status", "refusals") or ())
    return {r.node: r for r in refusals if now < parse_time(r.retry_at) + _REFUSAL_MEMORY}


def recover_members(plan: ResourcePlan) -> None:
    for member in plan.members:
        if member.pod is None:
            continue
        status = member.pod.get("status", {})
        if member.active and status.get("phase") in ("Failed", "Succeeded"):
            message = f"{status.get('reason', 'the pod ended')}: {status.get('message', '')}"
            _record_refusal(plan, member, message.removesuffix(": "))
        elif member.active and not member.scheduled:
            _check_pending(plan, member)
        elif plan.observed.node_is_lost(member.node) and plan.role.may_force_delete(member):
            _force_delete(plan, member)
        if member.active and member.entry:
            _record_silence(plan, member)
        if member.active and member.connected:
            _record_ids(plan, member)
        if member.active and not annotation(member.pod, names.SPEC):
            _record_spec(plan, member)


def _check_pending(plan: ResourcePlan, member: Member) -> None:
    """Removes an unscheduled pod that will never run on the node that it is pinned to."""
    node = plan.observed.nodes.get(member.node)
    if node is None or node.dead_since is not None:
        return plan.remove(member, f"{member.node} died before the pod was scheduled")
    if plan.template.server.claim_size and (member.claim is None or is_deleting(member.claim)):
        return plan.remove(member, "its claim was deleted before the pod was scheduled")
    if not matches(plan.role.volume_terms(member), node):
        return plan.remove(member, f"its claim was bound to a volume away from {member.node}")
    scheduled = condition(member.pod, "PodScheduled")
    message = scheduled.get("message", "")
    if (
        scheduled.get("reason") == "Unschedulable"
        and plan.observed.now - parse_time(scheduled.get("lastTransitionTime")) > _SCHEDULER_LAG
        and not dig(member.pod, "status", "nominatedNodeName")
        # While its claim is missing or unbound, no other node would do better.
        and "persistentvolumeclaim" not in message.lower()
    ):
        cause = message.partition("available: ")[2].partition(". ")[0]
        _record_refusal(plan, member, cause or message)
    return None


def _record_refusal(plan: ResourcePlan, member: Member, message: str) -> None:
    """Removes the pod, and backs off from its node."""
    earlier = plan.refusals.pop(member.node, None)
    count = earlier.count + 1 if earlier else 1
    pause = min(_FIRST_BACK_OFF << min(count - 1, 16), _LONGEST_BACK_OFF)
    message, retry_at = one_line(message, 200), format_time(plan.observed.now + pause)
    plan.refusals[member.node] = Refusal(
        node=member.node, message=message, count=count, retry_at=retry_at
    )
    if len(plan.refusals) > _MOST_REFUSALS:
        del plan.refusals[next(iter(plan.refusals))]
    refused = f"{member.node} refused {member.name}"
    plan.remove(member, refused)
    plan.actions.append(Notify("Refused", f"{refused}: {message}", warning=True))


def _force_delete(plan: ResourcePlan, member: Member) -> None:
    """Gives up a pod whose kubelet will never confirm that it has stopped."""
    why = f"{member.node} is dead"
    if member.active and not plan.role.may_go(member):
        # If the server comes back before its kubelet stops it, it must take no new blocks.
        plan.drain(member, why)
    plan.remove(member, why, force=True)


def _record_silence(plan: ResourcePlan, member: Member) -> None:
    """Notes since when a member on a dead node has been out of touch with the NameNode."""
    node = plan.observed.nodes.get(member.node)
    silent = not member.connected and node is not None and node.dead_since is not None
    if member.pod and silent != bool(annotation(member.pod, names.SILENT_SINCE)):
        since = format_time(plan.observed.now) if silent else None
        plan.actions.append(annotate(member.pod, {names.SILENT_SINCE: since}))


def _record_ids(plan: ResourcePlan, member: Member) -> None:
    """Notes who the member is in the store, so that we still know when it is disconnected."""
    if member.data_owner and member.entry:
        ids = {names.MEMBER_ID: member.entry.id, names.CLUSTER_ID: plan.cluster.id}
        if any(annotation(member.data_owner, key) != value for key, value in ids.items()):
            plan.actions.append(annotate(member.data_owner, ids))


def _record_spec(plan: ResourcePlan, member: Member) -> None:
    """Notes the spec on a pod of an earlier release, once it is known to be the pod's own."""
    is_current = annotation(member.pod, names.DIGEST) == plan.template.digest
    if member.pod and (is_current or plan.role.only_operator_changed(member)):
        plan.actions.append(annotate(member.pod, {names.SPEC: plan.template.spec_text}))
