"""Keeps a pending pod for each member that fits on no node, so that an autoscaler adds one."""

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import annotation, controller_uid, dig, is_deleting, parse_time
from crail_operator.manifests.placeholders import names_one_node, placeholder
from crail_operator.plan.actions import Create, Delete
from crail_operator.plan.messages import one_line
from crail_operator.plan.resource_plan import ResourcePlan

_MOST_PLACEHOLDERS = 20
# One that was scheduled to a node which we may not use has ended there. It is then made anew.
_RETRY_SECONDS = 300


def keep_placeholders(plan: ResourcePlan) -> None:
    helped = [(n, terms) for n, terms in plan.wanted_nodes.items() if not names_one_node(terms)]
    wanted = dict(sorted(helped)[:_MOST_PLACEHOLDERS])
    # These go before any member is made, since they may hold its room or its quota.
    plan.actions[:0] = [
        Delete(pod, force=True)
        for ordinal, pod in plan.placeholders.items()
        if not is_deleting(pod) and (ordinal not in wanted or _is_stale(plan, pod))
    ]
    missing = [ordinal for ordinal in wanted if ordinal not in plan.placeholders]
    if not missing or (admission := plan.admission) is None:
        return
    if not admission.refusal:
        plan.actions += [Create(placeholder(plan.template, n, wanted[n])) for n in missing]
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
    age = plan.observed.now - parse_time(pod["metadata"].get("creationTimestamp"))
    # Its anti-affinity would keep a member off the node.
    return node is None or bool(node.workers) or age > _RETRY_SECONDS
