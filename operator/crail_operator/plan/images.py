"""Rolls out a new image by setting it in the existing pods.

The kubelet then restarts the server and keeps the pod's volumes, so no drain is needed. That makes
an upgrade to a new protocol possible: the operator cannot talk to the old NameNode, so nothing here
may depend on its answer. The NameNode restarts first. The old servers exit when they meet it, and
each then gets the new image at once, which also resets the kubelet's crash back-off.
"""

from crail_operator.api import names
from crail_operator.api.objects import annotation, dig, format_time, parse_time
from crail_operator.manifests.pods import main_container
from crail_operator.plan.actions import ExpectRestart, Notify, Patch
from crail_operator.plan.members import Member
from crail_operator.plan.messages import protocol_mismatch
from crail_operator.plan.pods import current_image
from crail_operator.plan.resource_plan import ResourcePlan

_RECENT_SECONDS = 60


def update_images(plan: ResourcePlan) -> None:
    image, now = plan.template.image, plan.observed.now
    members = [member for member in plan.members if member.active]
    done = [member for member in members if current_image(member.pod, now) == image]
    if len(done) == len(members):
        return
    outdated = [member for member in members if annotation(member.pod, names.IMAGE) != image]
    allowed = [member for member in outdated if not plan.role.image_must_wait(member)]
    progress = f"{len(done)} of {len(members)} members have restarted with {image}"
    if len(allowed) < len(outdated) and plan.role.joins_namenode:
        progress += f", waiting for {plan.cluster.ref} to run it first"
    elif len(allowed) < len(outdated):
        progress += ", waiting until all are in sync"
    elif _is_paused_midway(plan):
        progress += f", waiting until spec.paused of {plan.cluster.ref} is unset"
    plan.block("Updating", progress)

    # Restarting a server that is down costs nothing, so those do not wait for their turn.
    due = [member for member in allowed if _is_down(member, now) or plan.role.restarts_together()]
    none_restarting = len(done) + len(outdated) == len(members)
    may_go_on = none_restarting and all(member.ready for member in done)
    if allowed and not due and may_go_on and not _is_paused_midway(plan):
        due = [min(allowed, key=plan.role.roll_order)]
    for member in due:
        _set_image(plan, member, image)


def _is_paused_midway(plan: ResourcePlan) -> bool:
    namenode = plan.observed.resources.get(plan.cluster.ref)
    is_operators = plan.template.image == plan.cluster.settings.image
    return bool(
        is_operators and dig(namenode, "spec", "paused") and dig(namenode, "status", "upgrade")
    )


def _is_down(member: Member, now: float) -> bool:
    """Whether the server is not running, or runs only until the NameNode refuses it again."""
    last_exit = member.container("lastState", "terminated") or {}
    # A pod keeps its last exit for good, so an old one may be from an earlier upgrade.
    is_recent = now - parse_time(last_exit.get("finishedAt")) < _RECENT_SECONDS
    was_refused = is_recent and bool(protocol_mismatch(last_exit.get("message", "")))
    return not member.running or (not member.ready and was_refused)


def _set_image(plan: ResourcePlan, member: Member, image: str) -> None:
    if member.pod is None:
        return
    spec, main = member.pod["spec"], main_container(member.pod)
    helpers = [c for c in spec.get("initContainers", ()) if c["image"] == main["image"]]
    changes = {
        field: [{"name": container["name"], "image": image} for container in containers]
        for field, containers in (("containers", [main]), ("initContainers", helpers))
        if containers
    }
    replaced = member.container("containerID")
    annotations = {
        names.IMAGE: image,
        names.RESTARTING: f"{replaced} {format_time(plan.observed.now)}" if replaced else None,
    }
    if member.entry and member.connected:
        plan.actions.append(ExpectRestart(plan.cluster.ref, member.entry.id))
    plan.actions += [
        Patch(member.pod, {"metadata": {"annotations": annotations}, "spec": changes}),
        Notify("ImageSet", f"restarting {member.name} with {image}"),
    ]
