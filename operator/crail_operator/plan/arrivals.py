"""Members that need a pod."""

import dataclasses
from collections import Counter

from crail_operator.api import names
from crail_operator.api.objects import is_deleting, parse_time
from crail_operator.api.specs import DataNodeSpec, NameNodeSpec
from crail_operator.manifests import companions
from crail_operator.manifests.pods import PodTemplate
from crail_operator.plan.actions import Create, Hold, Notify
from crail_operator.plan.departures import claim_capacity
from crail_operator.plan.draft import Draft
from crail_operator.plan.members import Member
from crail_operator.ras.fit import Demand
from crail_operator.ras.nodes import RasNode
from crail_operator.ras.placer import Placer


def plan_arrivals(draft: Draft, placer: Placer) -> None:
    due = [
        member
        for member in draft.members
        if not (member.pod or member.removed or member.obstacle or is_deleting(member.claim))
    ]
    siblings = Counter(member.node for member in draft.members if member.pod)
    # Members that are tied to a volume have least choice, so they go first.
    for member in due:
        if member.claim:
            _place(draft, placer, siblings, [member])
    if fresh := [member for member in due if not member.claim]:
        _place(draft, placer, siblings, fresh)


def _place(draft: Draft, placer: Placer, siblings: Counter[str], alike: list[Member]) -> None:
    resource, template, placement = draft.resource, draft.template, draft.resource.spec.placement
    if capacity := claim_capacity(draft, alike[0]):
        # Its old arena must be served once more, to be drained.
        spec = resource.spec.model_copy(update={"capacity": capacity})
        template = PodTemplate(dataclasses.replace(resource, spec=spec), draft.seen.settings)
    demand = Demand(
        cluster=f"{resource.ref.namespace}/{resource.cluster}",
        pod=template.pod,
        pack=placement.strategy == "Pack",
        max_per_node=placement.max_per_node,
        siblings=siblings,
        volume_terms=draft.volume_terms(alike[0]),
    )
    waiting = {member.name: member for member in alike}
    refusals = list(draft.refusals.values())
    paused = [refusal for refusal in refusals if draft.seen.now < parse_time(refusal.retry_at)]
    for avoided in (refusals, paused):
        demand.refused = {refusal.node: refusal.message for refusal in avoided}
        for name, node, slot in placer.place(demand, iter(list(waiting))):
            _create(draft, template, waiting.pop(name), node, slot)
        if not waiting:
            return
    draft.unplaced += len(waiting)
    who = next(iter(waiting)) + (f" and {len(waiting) - 1} more" if len(waiting) > 1 else "")
    draft.holds.insert(0, Hold("Unplaced", f"{who}: {demand.explain(placer.nodes.values())}"))


def _create(draft: Draft, template: PodTemplate, member: Member, node: RasNode, slot: int) -> None:
    spec, cluster = draft.resource.spec, draft.cluster
    if isinstance(spec, NameNodeSpec):
        cluster_id = None if spec.storage.ephemeral else cluster.id
    else:
        cluster_id = cluster.id if cluster.store else None
    if template.server.claim_size and not member.claim:
        notes = {names.CAPACITY: str(spec.capacity)} if isinstance(spec, DataNodeSpec) else {}
        if cluster_id:
            notes[names.CLUSTER_ID] = cluster_id
        claim = companions.claim(draft.resource, template.server, member.ordinal, notes)
        draft.actions.append(Create(claim))
    draft.actions += [
        Create(template.member(member.ordinal, node.name, slot, node.rack, cluster_id)),
        Notify("Placed", f"placed {member.name} on {node.name}, slot {slot}"),
    ]
