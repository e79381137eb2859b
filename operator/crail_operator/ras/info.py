"""What accounting needs of each node and pod. The rest is dropped, to save memory."""

from typing import NamedTuple

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import (
    annotation,
    condition,
    controller_uid,
    dig,
    is_deleting,
    parse_time,
)
from crail_operator.ras.amounts import Amounts, parse_amounts, pod_requests

# Karpenter, since and before its version 1, and cluster-autoscaler mark a node so before it goes.
_REMOVAL_TAINTS = (
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
)


class NodeInfo(NamedTuple):
    name: str
    labels: dict[str, str]
    taints: list[Manifest]
    allocatable: Amounts
    cordoned: bool  # Also true of one that is being removed.
    dead_since: float | None
    being_removed: bool = False

    @classmethod
    def of(cls, node: Manifest) -> "NodeInfo":
        metadata, ready = node["metadata"], condition(node, "Ready")
        changed = ready.get("lastTransitionTime") or metadata.get("creationTimestamp")
        taints = dig(node, "spec", "taints") or []
        being_removed = is_deleting(node) or any(t["key"] in _REMOVAL_TAINTS for t in taints)
        return cls(
            name=metadata["name"],
            labels=metadata.get("labels", {}),
            taints=taints,
            allocatable=parse_amounts(dig(node, "status", "allocatable")),
            cordoned=being_removed or bool(dig(node, "spec", "unschedulable")),
            being_removed=being_removed,
            dead_since=None if ready.get("status") == "True" else parse_time(changed),
        )


class Siblings(NamedTuple):
    """Equal for users' pods that spread together, such as those of one Job."""

    namespace: str
    controller: str
    near: str

    @classmethod
    def of(cls, pod: Manifest) -> "Siblings":
        namespace = pod["metadata"]["namespace"]
        return cls(namespace, controller_uid(pod) or "", annotation(pod, names.NEAR))


class Workload(NamedTuple):
    """A user's pod that asks to be near its data, and has not ended or been deleted."""

    siblings: Siblings
    node: str  # Where it runs, or else would like to.
    gated: Manifest | None  # The whole pod, while it has our gate.
    ungated: Manifest | None = None  # The whole pod, while it is pending and never had the gate.

    @classmethod
    def of(cls, pod: Manifest) -> "Workload | None":
        if is_deleting(pod) or dig(pod, "status", "phase") in ("Succeeded", "Failed"):
            return None
        if names.GATE in gates_of(pod):
            return cls(Siblings.of(pod), "", pod)
        if node := annotation(pod, names.PREFERRED_NODE):
            return cls(Siblings.of(pod), pod["spec"].get("nodeName") or node, None)
        notes = pod["metadata"].get("annotations") or {}
        never_gated = names.NEAR in notes and names.PREFERRED_NODE not in notes
        if never_gated and dig(pod, "status", "phase") == "Pending":
            return cls(Siblings.of(pod), "", None, ungated=pod)
        return None


class PodInfo(NamedTuple):
    node: str  # Where it runs, is pinned to, or is about to be bound; else empty.
    requests: Amounts
    member: Manifest | None  # The whole pod, if it is a member of a Crail cluster.
    workload: Workload | None = None
    placeholder: Manifest | None = None  # The whole pod, if it only asks an autoscaler for a node.

    @classmethod
    def of(cls, pod: Manifest) -> "PodInfo":
        labels = pod["metadata"].get("labels", {})
        if labels.get(names.MANAGED_BY) == names.OPERATOR and names.PLACEHOLDER in labels:
            return cls("", {}, None, placeholder=pod)  # Its room is there for a member to take.
        ours = labels.get(names.MANAGED_BY) == names.OPERATOR and names.CLUSTER in labels
        node, workload = node_of(pod), Workload.of(pod)
        # A pod that was just let through takes its room, unless a gate or the scheduler holds it.
        if workload and not node and not gates_of(pod):
            refused = condition(pod, "PodScheduled").get("reason") == "Unschedulable"
            node = "" if refused else workload.node
        return cls(node, pod_requests(pod), pod if ours else None, workload)


def gates_of(pod: Manifest) -> list[str]:
    return [gate["name"] for gate in pod["spec"].get("schedulingGates") or ()]


def node_of(pod: Manifest) -> str:
    return pod["spec"].get("nodeName") or annotation(pod, names.NODE)
