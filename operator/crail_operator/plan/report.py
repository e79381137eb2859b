"""A resource's status: whether it is Ready, and in plain words why not."""

from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import annotation, condition, dig, format_time
from crail_operator.api.statuses import Condition, NameNodeStatus, ResourceStatus
from crail_operator.manifests.companions import cluster_url
from crail_operator.plan.actions import Action, Hold, Notify, SetStatus
from crail_operator.plan.draft import Draft
from crail_operator.plan.members import Member, one_line

_ROUTINE = ("Ready", "Starting", "Stopping", "Updating", "Draining", "NameNodeNotReady")
_SHOWN = 3


def report(draft: Draft, manifest: Manifest) -> list[Action]:
    resource, cluster = draft.resource, draft.cluster
    troubles = (_trouble(draft, member) for member in draft.members if not draft.serves(member))
    draft.holds += filter(None, troubles)
    serving = sum(map(draft.serves, draft.members))
    status = ResourceStatus(
        replicas=sum(member.pod is not None for member in draft.members),
        ready_replicas=serving,
        selector=",".join(f"{key}={value}" for key, value in resource.selector.items()),
        refusals=list(draft.refusals.values()) or None,
    ).manifest()
    if draft.kind is Kind.NameNode:
        url = cluster_url(resource, draft.seen.settings)
        status |= NameNodeStatus(url=url, cluster_id=cluster.id).manifest()
    holds = sorted(dict.fromkeys(draft.holds), key=lambda hold: hold.reason in _ROUTINE)
    if not holds:
        holds = [Hold("Ready", f"{serving} of {resource.replicas} members serve")]
    more = [f"and {len(holds) - _SHOWN} more"] * (len(holds) > _SHOWN)
    message = "; ".join([hold.message for hold in holds[:_SHOWN]] + more)
    return set_ready(manifest, status, Hold(holds[0].reason, message), draft.seen.now)


def set_ready(manifest: Manifest, status: Manifest, verdict: Hold, now: float) -> list[Action]:
    """Write `status` with a Ready condition, if that changes anything."""
    generation, before = manifest["metadata"]["generation"], condition(manifest, "Ready")
    ready = Condition(
        type="Ready",
        status="True" if verdict.reason == "Ready" else "False",
        reason=verdict.reason,
        message=verdict.message,
        last_transition_time=format_time(now),
        observed_generation=generation,
    ).manifest()
    if ready["status"] == before.get("status"):
        ready["lastTransitionTime"] = before["lastTransitionTime"]
    status = status | {"observedGeneration": generation, "conditions": [ready]}
    if status == manifest.get("status"):
        return []
    actions: list[Action] = [SetStatus(manifest, status)]
    is_news = any(ready[key] != before.get(key) for key in ("reason", "observedGeneration"))
    if is_news and (verdict.reason == "Ready" or verdict.reason not in _ROUTINE):
        actions.append(Notify(*verdict, warning=verdict.reason != "Ready"))
    return actions


def _trouble(draft: Draft, member: Member) -> Hold | None:
    name, node = member.name, draft.seen.nodes.get(member.node)
    if member.obstacle:
        return Hold("NameInUse", member.obstacle)
    if member.pod is None:
        return None if draft.unplaced else Hold("Starting", f"{name} has no pod yet")
    if node is None or node.dead_since is not None:
        return Hold("NodeDead", f"{name} is on {member.node}, which is dead")
    if not member.active:
        return Hold("Stopping", f"{name} is stopping")
    if not member.bound:
        said = condition(member.pod, "PodScheduled").get("message")
        if said:
            return Hold("Unscheduled", f"{name} is not scheduled: {one_line(said)}")
    elif not member.ready and (said := _failure(member)):
        return Hold("Failing", f"{name}: {said}")
    excuse = draft.seen.excuses.get(member.pod["metadata"]["uid"])
    if excuse and not member.ready:
        return Hold("Starting", f"{name} is not ready: {one_line(excuse)}")
    if draft.cluster.store is None and (member.ready or draft.kind is not Kind.NameNode):
        return Hold("NameNodeNotReady", draft.cluster.trouble)
    drained = member.listed and member.listed.state in ("draining", "drained")
    if drained and not annotation(member.holder, names.LEAVING):
        return Hold("Drained", f"{name} was drained by hand: delete its pod to have a new one")
    return (
        Hold("Draining", f"{name} is draining") if drained else Hold("Starting", f"{name} starts")
    )


def _failure(member: Member) -> str:
    """The last words of a server that is down, or what keeps the kubelet from starting it."""
    statuses = dig(member.pod, "status", "initContainerStatuses") or []
    for status in [*statuses, *(dig(member.pod, "status", "containerStatuses") or ())]:
        waiting = dig(status, "state", "waiting") or {}
        if waiting.get("message") and waiting.get("reason") != "CrashLoopBackOff":
            return one_line(f"{waiting.get('reason')}: {waiting['message']}")
        ended = dig(status, "lastState" if waiting else "state", "terminated")
        if ended and ended["exitCode"]:
            lines = ended.get("message", "").strip().splitlines()
            if lines and ended.get("reason") != "OOMKilled":
                return one_line(lines[-1].removeprefix("Error: "))
            return f"{ended.get('reason', 'ended')} (exit code {ended['exitCode']})"
    return ""
