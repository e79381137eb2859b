"""A new image is set in place, which restarts the server and keeps its pod's volumes."""

from crail_operator.api import names
from crail_operator.api.objects import annotation, format_time, parse_time
from crail_operator.manifests.pods import main_container
from crail_operator.plan.actions import Notify, Patch
from crail_operator.plan.draft import Draft
from crail_operator.plan.members import Member

_RESTART_TIME = 90  # A kubelet restarts nothing if an image is changed back before it looks.


def plan_images(draft: Draft) -> None:
    image = draft.template.image
    members = [member for member in draft.members if member.active]
    old = [member for member in members if annotation(member.pod, names.IMAGE) != image]
    new = [member for member in members if annotation(member.pod, names.IMAGE) == image]
    restarting = [member for member in new if _is_restarting(member, draft.seen.now)]
    if old or restarting:
        done = len(new) - len(restarting)
        draft.hold("Updating", f"{done} of {len(members)} members have restarted with {image}")
    # A server that is not running loses nothing, so a bad image is replaced without waiting.
    due = [member for member in old if not member.container("state", "running")]
    if old and not due and not restarting and all(member.ready for member in new):
        due = [min(old, key=lambda member: (member.ready, -member.ordinal))]
    for member in due:
        _set_image(draft, member, image)


def _is_restarting(member: Member, now: float) -> bool:
    container, _, since = annotation(member.pod, names.RESTARTING).partition(" ")
    return container == member.container("containerID") and now - parse_time(since) < _RESTART_TIME


def _set_image(draft: Draft, member: Member, image: str) -> None:
    if member.pod is None:
        return
    spec, main = member.pod["spec"], main_container(member.pod)
    helpers = [c for c in spec.get("initContainers", ()) if c["image"] == main["image"]]
    changes = {
        field: [{"name": container["name"], "image": image} for container in containers]
        for field, containers in (("containers", [main]), ("initContainers", helpers))
        if containers
    }
    running = member.container("containerID")
    notes = {
        names.IMAGE: image,
        names.RESTARTING: f"{running} {format_time(draft.seen.now)}" if running else None,
    }
    draft.actions += [
        Patch(member.pod, {"metadata": {"annotations": notes}, "spec": changes}),
        Notify("ImageSet", f"restarting {member.name} with {image}"),
    ]
