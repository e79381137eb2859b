"""Pods that were refused, have failed, or are on a dead node."""

from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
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
from crail_operator.plan.departures import JOIN_TIME, may_go, node_is_lost
from crail_operator.plan.draft import Draft
from crail_operator.plan.members import Member, one_line
from crail_operator.ras.fit import matches

FIRST_BACK_OFF = 10
LONGEST_BACK_OFF = 300
_REMEMBERED = 600  # For this long after its back-off, a node that refused is tried last.
_MOST_REFUSALS = 100
_SCHEDULER_LAG = 3  # The scheduler may not have seen the room that we have.


def recent_refusals(resource: Manifest, now: float) -> dict[str, Refusal]:
    refusals = map(Refusal.model_validate, dig(resource, "status", "refusals") or ())
    return {r.node: r for r in refusals if now < parse_time(r.retry_at) + _REMEMBERED}


def plan_upkeep(draft: Draft) -> None:
    for member in draft.members:
        if member.pod is None:
            continue
        status = member.pod.get("status", {})
        if member.active and status.get("phase") in ("Failed", "Succeeded"):
            said = f"{status.get('reason', 'the pod ended')}: {status.get('message', '')}"
            _refuse(draft, member, said.removesuffix(": "))
        elif member.active and not member.bound:
            _check_pending(draft, member)
        elif node_is_lost(draft, member):
            _abandon(draft, member)
        if member.active and member.listed:
            _record_silence(draft, member)
        if member.active and member.connected:
            _record_joining(draft, member)


def _check_pending(draft: Draft, member: Member) -> None:
    node = draft.seen.nodes.get(member.node)
    if node is None or node.dead_since is not None:
        return draft.remove(member, f"{member.node} died before the pod was scheduled")
    if draft.template.server.claim_size and (member.claim is None or is_deleting(member.claim)):
        return draft.remove(member, "its claim was deleted before the pod was scheduled")
    if not matches(draft.volume_terms(member), node):
        return draft.remove(member, f"its claim was bound to a volume away from {member.node}")
    verdict = condition(member.pod, "PodScheduled")
    said = verdict.get("message", "")
    if (
        verdict.get("reason") == "Unschedulable"
        and draft.seen.now - parse_time(verdict.get("lastTransitionTime")) > _SCHEDULER_LAG
        and not dig(member.pod, "status", "nominatedNodeName")
        # No other node would do better while its claim is not there, or not bound.
        and "persistentvolumeclaim" not in said.lower()
    ):
        _refuse(draft, member, said.partition("available: ")[2].partition(". ")[0] or said)
    return None


def _refuse(draft: Draft, member: Member, said: str) -> None:
    earlier = draft.refusals.pop(member.node, None)
    count = earlier.count + 1 if earlier else 1
    pause = min(FIRST_BACK_OFF << min(count - 1, 16), LONGEST_BACK_OFF)
    said = one_line(said, 200)
    draft.refusals[member.node] = Refusal(
        node=member.node, message=said, count=count, retry_at=format_time(draft.seen.now + pause)
    )
    if len(draft.refusals) > _MOST_REFUSALS:
        del draft.refusals[next(iter(draft.refusals))]
    refused = f"{member.node} refused {member.name}"
    draft.remove(member, refused)
    draft.actions.append(Notify("Refused", f"{refused}: {said}", warning=True))


def _abandon(draft: Draft, member: Member) -> None:
    """Give up a pod whose kubelet will never confirm that it has stopped."""
    if draft.kind is Kind.NameNode:
        return  # It may still be running, and two on one journal would ruin it.
    if draft.kind is Kind.DataNode and member.active and not may_go(draft, member):
        if member.connected or draft.cluster.store is None:
            return  # It can still be drained, or may yet turn out so.
        # Every member looks dead for a moment when it or the NameNode reconnects.
        now, grace = draft.seen.now, draft.seen.settings.dead_node_grace
        missed = parse_time(annotation(member.pod, names.SILENT_SINCE)) or now
        if now - missed <= grace or now - draft.cluster.up_since <= max(grace, JOIN_TIME):
            return
        # Should it come back before its kubelet stops it, it must take no new blocks.
        draft.drain(member, f"{member.node} is dead")
    draft.remove(member, f"{member.node} is dead", force=True)


def _record_silence(draft: Draft, member: Member) -> None:
    node = draft.seen.nodes.get(member.node)
    silent = not member.connected and node is not None and node.dead_since is not None
    if member.pod and silent != bool(annotation(member.pod, names.SILENT_SINCE)):
        since = format_time(draft.seen.now) if silent else None
        draft.actions.append(annotate(member.pod, {names.SILENT_SINCE: since}))


def _record_joining(draft: Draft, member: Member) -> None:
    if member.holder and member.listed:
        notes = {names.MEMBER_ID: member.listed.id, names.CLUSTER_ID: draft.cluster.id}
        if any(annotation(member.holder, key) != value for key, value in notes.items()):
            draft.actions.append(annotate(member.holder, notes))
