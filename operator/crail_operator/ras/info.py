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


class NodeInfo(NamedTuple):
    name: str
    labels: dict[str, str]
    taints: list[Manifest]
    allocatable: Amounts
    cordoned: bool
    dead_since: float | None

    @classmethod
    def of(cls, node: Manifest) -> "NodeInfo":
        metadata, ready = node["metadata"], condition(node, "Ready")
        changed = ready.get("lastTransitionTime") or metadata.get("creationTimestamp")
        return cls(
            name=metadata["name"],
            labels=metadata.get("labels", {}),
            taints=dig(node, "spec", "taints") or [],
            allocatable=parse_amounts(dig(node, "status", "allocatable")),
            cordoned=bool(dig(node, "spec", "unschedulable")),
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

    @classmethod
    def of(cls, pod: Manifest) -> "PodInfo":
        labels = pod["metadata"].get("labels", {})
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
