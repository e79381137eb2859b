"""Moves one DataNode away when drains or dead nodes have left all of a cluster's on one node.

Blocks would otherwise keep their copies on one host for good, although the other nodes are back.
"""

from collections import Counter

from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import annotation, dig
from crail_operator.api.resource import component_of
from crail_operator.plan.actions import annotate
from crail_operator.plan.members import Member
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.plan.room import shortfall


def reason_to_spread(plan: ResourcePlan, member: Member) -> str | None:
    cluster, pod = plan.cluster, plan.template.pod
    if plan.resource.ref.kind is not Kind.DataNode or cluster.replication == 1:
        return None
    *others, last = plan.members
    if member is not last or not others or not member.active or member.entry is None:
        return None
    if plan.observed.hosts_of(cluster.ref, component_of(Kind.DataNode)) != {member.node}:
        return None
    if annotation(member.pod, names.STAYS) or (cluster.status and cluster.status.missing):
        return None  # Its drain might never end, as with a damaged last copy.
    request = plan.placement_request(pod, Counter(), plan.role.volume_terms(member))
    if request.pack or dig(pod, "spec", "affinity", "podAffinity"):
        return None  # They may be together on purpose.
    if not all(map(plan.role.serves, others)) or shortfall(cluster, plan.observed, member.entry):
        return None
    avoided = {member.node, *plan.refusals}
    candidates = (node for name, node in plan.placer.nodes.items() if name not in avoided)
    if all(map(request.fit_failure, candidates)):
        return None
    if member.pod and member.leaving and member.entry.lacking:
        # Only a drain shows that files ask for more copies. An extra member would make the move
        # look needless and be removed again, over and over.
        plan.actions.append(annotate(member.pod, {names.STAYS: "true"}))
        return None
    return f"all DataNodes are on {member.node}, and another node has room"
