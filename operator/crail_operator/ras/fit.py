"""Whether a member fits on a node, by the scheduler's rules and ours, and if not, why."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from crail_operator.api.names import Manifest
from crail_operator.api.objects import dig
from crail_operator.ras.amounts import UNIT, Amounts, is_extended, pod_requests, rounded
from crail_operator.ras.info import NodeInfo
from crail_operator.ras.nodes import SLOTS, RasNode

REQUIRED_AFFINITY = ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")

_SINGULAR = {"are": "is", "have": "has", "lack": "lacks", "do": "does"}


class FitFailure(NamedTuple):
    """Why a node does not fit, worded to follow a count of nodes, as in "3 are cordoned"."""

    verb: str
    rest: str
    short_of: str = ""  # The resource of which the node has too little.


@dataclass
class PlacementRequest:
    """What the members of one resource ask of their nodes."""

    cluster: str
    pod: Manifest
    pack: bool = False
    max_per_node: int | None = None
    siblings: Counter[str] = field(default_factory=Counter)  # The resource's members, by node.
    volume_terms: Sequence[Manifest] = ()
    refused: Mapping[str, str] = field(default_factory=dict)  # Nodes to avoid, with the reason.

    def __post_init__(self) -> None:
        self.requests = {name: amount for name, amount in pod_requests(self.pod).items() if amount}
        self.needs: Amounts = self.requests | {SLOTS: UNIT}

    def exclusion(self, node: RasNode) -> FitFailure | None:
        """What keeps a member off the node, however much room it has."""
        spec, info = self.pod["spec"], node.info
        if info is None or not node.alive:
            return FitFailure("are", "dead")
        if info.cordoned:
            return FitFailure("are", "being removed" if info.being_removed else "cordoned")
        if node.unschedulable:
            return FitFailure("have", "an unschedulable CrailNode")
        if not (spec.get("nodeSelector") or {}).items() <= info.labels.items():
            return FitFailure("do", "not match the node selector")
        if not matches(dig(spec, *REQUIRED_AFFINITY, "nodeSelectorTerms") or (), info):
            return FitFailure("do", "not match the node affinity")
        if not matches(self.volume_terms, info):
            return FitFailure("are", "out of reach of its volume")
        for taint in info.taints:
            if not _tolerated(taint, spec.get("tolerations") or ()):
                return FitFailure("have", f"the taint {taint['key']}")
        if self.max_per_node and self.siblings[node.name] >= self.max_per_node:
            return FitFailure("have", f"reached maxPerNode ({self.max_per_node})")
        if node.name in self.refused:
            return FitFailure("have", f"refused it ({self.refused[node.name]})")
        return None

    def fit_failure(self, node: RasNode) -> FitFailure | None:
        if exclusion := self.exclusion(node):
            return exclusion
        room = node.room
        for name in sorted(self.needs, key=lambda name: (not is_extended(name), name)):
            if self.needs[name] <= room.get(name, 0):
                continue
            if name == SLOTS:
                return FitFailure("have", "no free slot")
            if not node.total.get(name):
                return FitFailure("lack", name)
            return FitFailure(
                "have", f"of the {rounded(name, self.needs[name])} {name} needed", name
            )
        return None

    def explain(self, nodes: Iterable[RasNode]) -> str:
        """Why none of the nodes fits, with the reasons counted."""
        groups: dict[FitFailure, list[RasNode]] = {}
        for node in nodes:
            if failure := self.fit_failure(node):
                groups.setdefault(failure, []).append(node)
        reasons = []
        for (verb, rest, name), group in sorted(groups.items(), key=lambda g: (-len(g[1]), g[0])):
            if name:
                amounts = [node.free[name] for node in group]
                most = rounded(name, max(amounts))
                rest = (
                    f"{most if rounded(name, min(amounts)) == most else f'at most {most}'} {rest}"
                )
            reasons.append(f"{len(group)} {_SINGULAR[verb] if len(group) == 1 else verb} {rest}")
        count = sum(map(len, groups.values()))
        return f"0/{count} nodes fit: {', '.join(reasons) or 'no Node is Ready'}"


def matches(terms: Sequence[Manifest], node: NodeInfo) -> bool:
    """Whether the node satisfies any of a NodeSelector's terms, or there are none."""
    fields = {"metadata.name": node.name}
    return not terms or any(
        (term.get("matchExpressions") or term.get("matchFields"))
        and all(_holds(rule, node.labels) for rule in term.get("matchExpressions") or ())
        and all(_holds(rule, fields) for rule in term.get("matchFields") or ())
        for term in terms
    )


def _holds(rule: Manifest, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(rule["key"]), rule.get("values") or []
    match rule["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    raise ValueError(f"{rule['operator']!r} is not a node selector operator")


def _tolerated(taint: Manifest, tolerations: Iterable[Manifest]) -> bool:
    return taint["effect"] == "PreferNoSchedule" or any(
        toleration.get("effect") in (None, "", taint["effect"])
        and toleration.get("key") in (None, "", taint["key"])
        and (
            toleration.get("operator") == "Exists"
            or toleration.get("value", "") == taint.get("value", "")
        )
        for toleration in tolerations
    )
