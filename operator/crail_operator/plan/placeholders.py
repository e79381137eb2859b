"""Keeps a pending pod for each member that fits on no node, so that an autoscaler adds one.

The scheduler may find a node for it that we would not use, such as one that its CrailNode
withholds. The placeholder is then made anew, and avoids that node.
"""

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import annotation, controller_uid, dig, is_deleting
from crail_operator.manifests.placeholders import names_one_node, placeholder
from crail_operator.plan.actions import Create, Delete
from crail_operator.plan.messages import one_line
from crail_operator.plan.resource_plan import ResourcePlan

_MOST_PLACEHOLDERS = 20
_MOST_AVOIDED = 100


def keep_placeholders(plan: ResourcePlan) -> None:
    helped = [(n, terms) for n, terms in plan.wanted_nodes.items() if not names_one_node(terms)]
    wanted = dict(sorted(helped)[:_MOST_PLACEHOLDERS])
    for ordinal, pod in plan.placeholders.items():
        if is_deleting(pod):
            continue
        if ordinal not in wanted or _is_stale(plan, pod):
            # It goes before any member is made, since it may hold that member's room or quota.
            plan.actions.insert(0, Delete(pod, force=True))
        elif (avoids := _hosts_to_avoid(plan, pod)) != annotation(pod, names.AVOIDS).split():
            again = placeholder(plan.template, ordinal, wanted[ordinal], avoids)
            plan.actions += [Delete(pod, force=True), Create(again)]
    missing = [ordinal for ordinal in wanted if ordinal not in plan.placeholders]
    if not missing or (admission := plan.admission) is None:
        return
    if not admission.refusal:
        plan.actions += [Create(placeholder(plan.template, n, wanted[n], [])) for n in missing]
    elif not plan.placeholders:
        why = one_line(admission.refusal)
        plan.block("NotAdmitted", f"no pod can ask an autoscaler for a node: {why}")


def _is_stale(plan: ResourcePlan, pod: Manifest) -> bool:
    if annotation(pod, names.DIGEST) != plan.template.digest:
        return True
    if controller_uid(pod) != plan.resource.uid:
        return True
    if not (name := dig(pod, "spec", "nodeName")):
        return False
    node = plan.placer.nodes.get(name)
    # Its anti-affinity would keep a member off the node.
    return node is None or bool(node.workers)


def _hosts_to_avoid(plan: ResourcePlan, pod: Manifest) -> list[str]:
    nodes, avoids = plan.observed.nodes, annotation(pod, names.AVOIDS).split()
    node = nodes.get(dig(pod, "spec", "nodeName"))
    # If a kubelet has refused the member, a new node might well do so too, and so on without end.
    if node and node.name not in plan.refusals and len(avoids) < _MOST_AVOIDED:
        avoids.append(node.labels.get(names.HOSTNAME, ""))
    existing = (
        each.labels[names.HOSTNAME] for each in nodes.values() if names.HOSTNAME in each.labels
    )
    return sorted(set(avoids).intersection(existing)) if avoids else []
