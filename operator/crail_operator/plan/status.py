"""A resource's status: whether it is Ready or Degraded, and in plain words why."""

from collections.abc import Sequence

from crail_operator.api.names import Manifest
from crail_operator.api.objects import condition, dig, format_time
from crail_operator.api.statuses import Condition, ResourceStatus
from crail_operator.plan.actions import Action, Blocker, Notify, SetStatus
from crail_operator.plan.members import Member
from crail_operator.plan.messages import one_line, protocol_mismatch
from crail_operator.plan.pods import current_image, describe_failure
from crail_operator.plan.resource_plan import ResourcePlan

# These reasons need nothing from the user. They come last in a message, and raise no warning.
_ROUTINE = ("Ready", "Starting", "Stopping", "Updating", "Draining", "NameNodeNotReady")
_BLOCKERS_SHOWN = 3


def report_status(plan: ResourcePlan, manifest: Manifest) -> None:
    not_serving = [member for member in plan.members if not plan.role.serves(member)]
    plan.blockers += filter(None, (_why_not_serving(plan, member) for member in not_serving))
    serving = len(plan.members) - len(not_serving)
    status = ResourceStatus(
        replicas=sum(member.pod is not None for member in plan.members),
        ready_replicas=serving,
        selector=",".join(f"{key}={value}" for key, value in plan.resource.selector.items()),
        refusals=list(plan.refusals.values()) or None,
    ).manifest()
    status |= plan.role.extra_status()

    reason, message = "Ready", f"{serving} of {plan.resource.replicas} members serve"
    if blockers := sorted(dict.fromkeys(plan.blockers), key=lambda b: b.reason in _ROUTINE):
        reason, message = _summary(blockers)
    notices = _set_degraded(plan, manifest, status)
    plan.actions += set_ready(manifest, status, reason, message, plan.observed.now) + notices


def set_ready(
    manifest: Manifest, status: Manifest, reason: str, message: str, now: float
) -> list[Action]:
    """The actions that write `status` with a Ready condition; none if that changes nothing."""
    generation, before = manifest["metadata"]["generation"], condition(manifest, "Ready")
    ready = make_condition(manifest, "Ready", reason == "Ready", Blocker(reason, message), now)
    others = [each for each in status.get("conditions", ()) if each["type"] != "Ready"]
    status = status | {"observedGeneration": generation, "conditions": [ready, *others]}
    if status == manifest.get("status"):
        return []
    actions: list[Action] = [SetStatus(manifest, status)]
    is_news = any(ready[key] != before.get(key) for key in ("reason", "observedGeneration"))
    if is_news and (reason == "Ready" or reason not in _ROUTINE):
        actions.append(Notify(reason, message, warning=reason != "Ready"))
    return actions


def _set_degraded(plan: ResourcePlan, manifest: Manifest, status: Manifest) -> list[Action]:
    """Puts the Degraded condition into `status`, if the kind has one. Returns its Events."""
    faults = plan.role.faults()
    if faults is None:
        return []
    cause = _summary(faults) if faults else plan.role.health()
    status["conditions"] = [
        make_condition(manifest, "Degraded", bool(faults), cause, plan.observed.now)
    ]
    before = condition(manifest, "Degraded")
    if faults and cause.reason != before.get("reason"):
        return [Notify("Degraded", cause.message, warning=True)]
    if not faults and before.get("status") == "True":
        return [Notify("Recovered", cause.message)]
    return []


def make_condition(
    manifest: Manifest, name: str, holds: bool, cause: Blocker, now: float
) -> Manifest:
    before = condition(manifest, name)
    is_unchanged = before.get("status") == str(holds)
    return Condition(
        type=name,
        status="True" if holds else "False",
        reason=cause.reason,
        message=cause.message,
        last_transition_time=before["lastTransitionTime"] if is_unchanged else format_time(now),
        observed_generation=manifest["metadata"]["generation"],
    ).manifest()


def _summary(blockers: Sequence[Blocker]) -> Blocker:
    """The first one's reason, with the first few messages."""
    parts = [blocker.message for blocker in blockers[:_BLOCKERS_SHOWN]]
    if len(blockers) > _BLOCKERS_SHOWN:
        parts.append(f"and {len(blockers) - _BLOCKERS_SHOWN} more")
    return Blocker(blockers[0].reason, "; ".join(parts))


def _why_not_serving(plan: ResourcePlan, member: Member) -> Blocker | None:
    name, node = member.name, plan.observed.nodes.get(member.node)
    if member.name_conflict:
        return Blocker("NameInUse", member.name_conflict)
    if member.pod is None:
        return None if plan.unplaced else Blocker("Starting", f"{name} has no pod yet")
    if node is None or node.dead_since is not None:
        return Blocker("NodeDead", f"{name} is on {member.node}, which is dead")
    if not member.active:
        return Blocker("Stopping", f"{name} is stopping")
    if not member.scheduled:
        if message := condition(member.pod, "PodScheduled").get("message"):
            return Blocker("Unscheduled", f"{name} is not scheduled: {one_line(message)}")
    elif mismatch := _version_mismatch(plan, member):
        return mismatch
    elif not member.ready and (failure := describe_failure(member.pod)):
        stake = plan.role.stake_in_failure(member)
        return Blocker("Failing", f"{name}: {failure} ({stake})" if stake else f"{name}: {failure}")
    unready_reason = plan.observed.unready_reasons.get(member.pod["metadata"]["uid"])
    if unready_reason and not member.ready:
        return Blocker("Starting", f"{name} is not ready: {one_line(unready_reason)}")
    if plan.cluster.status is None and (member.ready or plan.role.joins_namenode):
        return Blocker("NameNodeNotReady", plan.cluster.problem)
    if not member.entry or member.entry.state not in ("draining", "drained"):
        return Blocker("Starting", f"{name} starts")
    if member.leaving:
        return Blocker("Draining", f"{name} is draining")
    if member.entry.state == "draining":
        return Blocker("Drained", f"{name} is being drained by hand, and still holds blocks")
    return Blocker("Drained", f"{name} was drained by hand, and takes no more blocks")


def _version_mismatch(plan: ResourcePlan, member: Member) -> Blocker | None:
    """Explains a member that cannot work with its NameNode or the operator, for its protocol."""
    cluster, image, ours = plan.cluster, plan.template.image, plan.observed.settings.image
    if member.ready:
        # A ready member speaks its NameNode's protocol, so only the operator's can differ.
        mismatch, finding = cluster.mismatch, "which cannot work with this operator"
    else:
        mismatch = protocol_mismatch(describe_failure(member.pod))
        finding = f"which {cluster.ref} refuses"
    if not mismatch:
        return None
    if image == cluster.settings.image != ours:
        held = f"{member.name} runs {image}, {finding} ({mismatch})"
        if dig(plan.observed.resources.get(cluster.ref), "spec", "paused"):
            return Blocker("VersionMismatch", f"{held}; unset spec.paused of {cluster.ref}")
        return Blocker("Updating", f"{held}; {cluster.ref} waits for its turn in the upgrade")
    on_wanted_image = current_image(member.pod, plan.observed.now) == image
    # Just after its restart with the right image, a pod still shows the old server's refusal.
    if not on_wanted_image or (image == ours and not member.ready and not cluster.mismatch):
        return Blocker("Updating", f"{member.name} has yet to restart with {image}")
    if image != ours:
        remedy = f"the spec pins that image: remove it, or set it to {ours}"
    elif cluster.images != {ours}:
        remedy = f"remove the image from the spec of {cluster.ref}, or set it to {ours}"
    else:
        remedy = "that tag has named two versions: give the new one a tag of its own"
    return Blocker(
        "VersionMismatch", f"{member.name} runs {image}, {finding} ({mismatch}); {remedy}"
    )
