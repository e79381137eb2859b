"""A pod that asks an autoscaler for the node that a member lacks.

A member's own pod cannot do that. It is pinned to a node that exists, by a field that Karpenter
does not support. A placeholder asks for the same but is not pinned, and runs no server.
"""

from collections.abc import Sequence

from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import dig
from crail_operator.manifests.merge import merge
from crail_operator.manifests.pods import PodTemplate

_RULES = "matchExpressions"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def placeholder(
    template: PodTemplate, ordinal: int, volume_terms: Sequence[Manifest], avoids: Sequence[str]
) -> Manifest:
    """`avoids` are hostnames. They are a last resort: Karpenter passes over a pod that has any."""
    resource, spec = template.resource, template.member(ordinal, "", 0)["spec"]
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        container |= {"command": ["true"], "args": []}
    # It mounts no claim, which would be bound to whichever node the scheduler chose for it.
    spec["volumes"] = [{"name": each["name"], "emptyDir": {}} for each in spec.get("volumes", ())]
    spec |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
    spec["affinity"] = _affinity(template, volume_terms, avoids)
    for field in ("priorityClassName", "priority", "preemptionPolicy"):
        spec.pop(field, None)  # It must preempt nobody.
    metadata = resource.metadata(f"{resource.prefix}-placeholder-{ordinal}") | {
        "labels": {names.MANAGED_BY: names.OPERATOR, names.PLACEHOLDER: resource.uid},
        "annotations": {names.DIGEST: template.digest, names.AVOIDS: " ".join(avoids)},
    }
    return Kind.Pod.manifest(merge(template.pod["metadata"], metadata), spec=spec)


def _affinity(
    template: PodTemplate, volume_terms: Sequence[Manifest], avoids: Sequence[str]
) -> Manifest:
    resource, own = template.resource, template.pod["spec"].get("affinity", {})
    # The scheduler knows nothing of slots or `maxPerNode`. Keeping away from every member makes
    # it agree that the nodes which are full by those measures will not do.
    members = {"matchExpressions": [{"key": names.CLUSTER, "operator": "Exists"}]}
    apart = [{"labelSelector": members, "namespaceSelector": {}, "topologyKey": names.HOSTNAME}]
    if resource.max_per_node == 1:
        siblings = {"matchLabels": {names.PLACEHOLDER: resource.uid}}
        apart.append({"labelSelector": siblings, "topologyKey": names.HOSTNAME})
    additions: Manifest = {
        "podAntiAffinity": {_REQUIRED: [*(dig(own, "podAntiAffinity", _REQUIRED) or ()), *apart]}
    }
    if volume_terms or avoids:
        away = (
            [{"key": names.HOSTNAME, "operator": "NotIn", "values": list(avoids)}] if avoids else []
        )
        terms = [
            term | {_RULES: [*term.get(_RULES, ()), *near.get(_RULES, ()), *away]}
            for term in dig(own, "nodeAffinity", _REQUIRED, "nodeSelectorTerms") or [{}]
            for near in volume_terms or [{}]
        ]
        additions["nodeAffinity"] = {_REQUIRED: {"nodeSelectorTerms": terms}}
    return merge(own, additions)


def names_one_node(volume_terms: Sequence[Manifest]) -> bool:
    """Whether a volume is tied to a node by name, so that no new node could reach it."""
    return any(
        term.get("matchFields")
        or any(rule["key"] == names.HOSTNAME for rule in term.get("matchExpressions", ()))
        for term in volume_terms
    )
