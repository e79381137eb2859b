"""Makes sure, before a pod goes for a change, that its replacement will be admitted and fit."""

import dataclasses
from collections import Counter

from crail_operator.plan.actions import Blocker
from crail_operator.plan.admission import Admission
from crail_operator.plan.members import Member
from crail_operator.plan.messages import one_line
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.ras.fit import PlacementRequest

# The parts of a pod that bear on its fit, and to which admission may add.
_ADMITTED_FIELDS = "containers", "initContainers", "overhead", "nodeSelector", "tolerations"

UNCHECKED = Blocker("Updating", "its replacement is being checked")


def obstacle_to_replacing(plan: ResourcePlan, member: Member) -> Blocker | None:
    """Why the member's pod must stay for now. If it may go, room is held for its replacement."""
    if member.pod is None or not member.active or not member.scheduled:
        return None
    if (admission := plan.admission) is None:
        return UNCHECKED
    if refusal := admission.refusal_without([member.pod, *plan.placeholders.values()]):
        return Blocker("NotAdmitted", f"its replacement would be refused: {one_line(refusal)}")

    request = _request(plan, member, admission)
    nodes = dict(plan.placer.nodes)
    if home := nodes.get(member.node):
        others = {
            slot: worker
            for slot, worker in home.workers.items()
            if (worker.cluster, worker.pod) != (request.cluster, member.name)
        }
        nodes[member.node] = dataclasses.replace(home, workers=others)
        if not request.fit_failure(nodes[member.node]):
            return None
    if next(plan.placer.place(request, iter([member.name])), None):
        return None
    plan.wanted_nodes[member.ordinal] = list(request.volume_terms)
    return Blocker("Unplaced", f"its replacement has no node: {request.explain(nodes.values())}")


def _request(plan: ResourcePlan, member: Member, admission: Admission) -> PlacementRequest:
    admitted = admission.pod["spec"]
    additions = {field: admitted[field] for field in _ADMITTED_FIELDS if field in admitted}
    return plan.placement_request(
        {"spec": plan.template.pod["spec"] | additions},
        Counter(other.node for other in plan.members if other.pod and other is not member),
        [] if plan.role.claim_must_go(member) else plan.role.volume_terms(member),
    )
