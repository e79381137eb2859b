"""What accounting needs of each node and pod. The rest is dropped, to save memory."""

from typing import NamedTuple

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import annotation, condition, dig, parse_time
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


class PodInfo(NamedTuple):
    node: str  # Where it runs, or is pinned to; empty if neither.
    requests: Amounts
    member: Manifest | None  # The whole pod, if it is a member of a Crail cluster.

    @classmethod
    def of(cls, pod: Manifest) -> "PodInfo":
        labels = pod["metadata"].get("labels", {})
        ours = labels.get(names.MANAGED_BY) == names.OPERATOR and names.CLUSTER in labels
        return cls(node_of(pod), pod_requests(pod), pod if ours else None)


def node_of(pod: Manifest) -> str:
    return pod["spec"].get("nodeName") or annotation(pod, names.NODE)
