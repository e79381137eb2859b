"""Gives each member that lacks them a node, a pod and a claim."""

from collections import Counter

from crail.wire.quantities import parse_quantity
from crail_operator.api import names
from crail_operator.api.fields import byte_quantity
from crail_operator.api.objects import dig, is_deleting, parse_time
from crail_operator.manifests import supporting
from crail_operator.manifests.pods import PodTemplate
from crail_operator.plan.actions import Blocker, Create, Notify, Patch
from crail_operator.plan.members import Member
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.ras.nodes import RasNode


def place_members(plan: ResourcePlan) -> None:
    if not plan.cluster.exists:
        return
    due = [
        member
        for member in plan.members
        if not (member.pod or member.removed or member.name_conflict or is_deleting(member.claim))
        and plan.role.may_start(member)
    ]
    siblings = Counter(member.node for member in plan.members if member.pod)
    # Members that are tied to a volume have the least choice, so they go first.
    for member in due:
        if member.claim:
            _place(plan, siblings, [member])
    if fresh := [member for member in due if not member.claim]:
        _place(plan, siblings, fresh)


def grow_claims(plan: ResourcePlan) -> None:
    size = plan.template.server.claim_size
    if not size or not plan.role.grows_claims:
        return
    larger = {"spec": {"resources": {"requests": {"storage": byte_quantity(size)}}}}
    for claim in (member.claim for member in plan.members if member.claim):
        bound = dig(claim, "status", "phase") == "Bound"
        if bound and parse_quantity(claim["spec"]["resources"]["requests"]["storage"]) < size:
            plan.actions.append(Patch(claim, larger))


def _place(plan: ResourcePlan, siblings: Counter[str], members: list[Member]) -> None:
    """Places members that all ask the same of a node."""
    template, terms = plan.role.template_for(members[0]), plan.role.volume_terms(members[0])
    request = plan.placement_request(template.pod, siblings, terms)
    waiting = {member.name: member for member in members}
    # First avoid every node that has refused a pod lately, then only those still in back-off.
    refusals = list(plan.refusals.values())
    backing_off = [each for each in refusals if plan.observed.now < parse_time(each.retry_at)]
    for avoided in (refusals, backing_off):
        request.refused = {refusal.node: refusal.message for refusal in avoided}
        for name, node, slot in plan.placer.place(request, iter(list(waiting))):
            _create(plan, template, waiting.pop(name), node, slot)
        if not waiting:
            return
    plan.unplaced += len(waiting)
    plan.wanted_nodes |= {member.ordinal: terms for member in waiting.values()}
    who = next(iter(waiting)) + (f" and {len(waiting) - 1} more" if len(waiting) > 1 else "")
    why = request.explain(plan.placer.nodes.values())
    plan.blockers.insert(0, Blocker("Unplaced", f"{who}: {why}"))


def _create(
    plan: ResourcePlan, template: PodTemplate, member: Member, node: RasNode, slot: int
) -> None:
    cluster_id = plan.role.cluster_id_for_new_pod()
    marks = {names.EXTRA: "true"} if member.is_new_extra else {}
    if template.server.claim_size and not member.claim:
        annotations = plan.role.claim_annotations() | marks
        if cluster_id:
            annotations[names.CLUSTER_ID] = cluster_id
        claim = supporting.claim(plan.resource, template.server, member.ordinal, annotations)
        plan.actions.append(Create(claim))
    pod = template.member(member.ordinal, node.name, slot, node.rack, cluster_id)
    pod["metadata"]["annotations"] |= plan.role.pod_annotations() | marks
    plan.actions += [
        Create(pod),
        Notify("Placed", f"placed {member.name} on {node.name}, slot {slot}"),
    ]
