"""Plans how the gates of users' pods are lifted: each with a node near its data, or with a reason.

As in a round, nothing is remembered. A pod that was let through carries its node in an annotation,
by which the accounting counts it until the scheduler has bound it.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from crail.wire.paths import normalize
from crail.wire.status import Locality
from crail_operator.api import names
from crail_operator.api.fields import DNS_LABEL
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, annotation, dig
from crail_operator.plan.actions import Notify
from crail_operator.plan.messages import one_line
from crail_operator.plan.observed import Observed
from crail_operator.ras.amounts import pod_requests
from crail_operator.ras.info import Siblings, gates_of
from crail_operator.ras.locality import Choice, WorkloadPlacer, WorkloadRequest
from crail_operator.ras.nodes import RasNodes

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# The scheduler scales the best node's sum to 100, and adds its own scores, such as for free room.
# So the lesser weights are small. They decide when the chosen node is full or is not looked at.
_NODE_WEIGHT, _RUNNER_UP_WEIGHT, _RACK_WEIGHT = 100, 20, 10


class Target(NamedTuple):
    """The data that a pod wants to be near."""

    namenode: Ref
    path: str

    @classmethod
    def of(cls, pod: Manifest) -> "Target":
        """Raises ValueError for a bad annotation. A good one cannot name another namespace."""
        text = annotation(pod, names.NEAR).strip()
        form = 'a NameNode in this namespace and a path, as in "demo:/data/train"'
        if not text:
            raise ValueError(f"the pod, or its template, needs the annotation {names.NEAR}: {form}")
        name, _, path = text.partition(":")
        if not (re.fullmatch(DNS_LABEL, name) and path.startswith("/")) or path.startswith("//"):
            raise ValueError(f"{names.NEAR} is {one_line(text, 100)!r}, but must be {form}")
        try:
            return cls(Ref(Kind.NameNode, pod["metadata"]["namespace"], name), normalize(path))
        except (OSError, ValueError) as error:
            raise ValueError(f"{names.NEAR} has a bad path: {error}") from None

    def __str__(self) -> str:
        return one_line(f"{self.namenode.name}:{self.path}", 200)


class Release(NamedTuple):
    """The patch that lifts a pod's gate, and the Event that follows it."""

    pod: Manifest
    changes: Manifest
    notice: Notify


def without_preference(pod: Manifest, reason: str, why: str, warning: bool = True) -> Release:
    notice = Notify(reason, f"{one_line(why, 800)}; lifted the gate with no preference", warning)
    return Release(pod, _lift(pod, ""), notice)


MISSING_GATE = Notify(
    "NoGate",
    f"{names.NEAR} has no effect unless the pod is created with the scheduling gate {names.GATE}",
    warning=True,
)


def plan_releases(
    pods: Sequence[Manifest], observed: Observed, answers: Mapping[Target, Locality | Notify]
) -> list[Release]:
    """`answers` has what the NameNodes said, or why not. A pod whose target has neither waits."""
    releases: list[Release] = []
    located: list[tuple[Manifest, Target, Locality]] = []
    for pod in pods:
        try:
            target = Target.of(pod)
        except ValueError as error:
            releases.append(without_preference(pod, "BadAnnotation", str(error)))
            continue
        match answers.get(target):
            case Notify(reason, message):
                releases.append(without_preference(pod, reason, message))
            case Locality() as locality if locality.hosts:
                located.append((pod, target, locality))
            case Locality():
                why = f"no live DataNode holds any of {target}; small files are in the NameNode"
                releases.append(without_preference(pod, "NoBlocks", why, warning=False))
    if not located:
        return releases

    # A CrailNode's spec limits only members, so users' pods may have all that the Node offers.
    nodes = RasNodes(observed.nodes.values(), observed.pods, {}, observed.settings.rack_label)
    planner = _Planner(observed, WorkloadPlacer(nodes))
    located.sort(key=lambda entry: (-entry[0]["spec"].get("priority", 0), Siblings.of(entry[0])))
    for _, run in itertools.groupby(located, key=lambda entry: _demands(entry[0])):
        entries = list(run)
        alike, (_, target, locality) = [pod for pod, _, _ in entries], entries[0]
        try:
            releases += list(planner.place(alike, target, locality))
        except Exception as error:  # A pod can hold anything, and must not keep others waiting.
            releases += (without_preference(pod, "CannotPlan", repr(error)) for pod in alike)
    return releases


def _demands(pod: Manifest) -> tuple[object, ...]:
    """Equal for pods that can share one ranking."""
    spec = pod["spec"]
    rules = (spec.get(field) for field in ("nodeSelector", "affinity", "tolerations"))
    return Siblings.of(pod), pod_requests(pod), gates_of(pod), _claim_names(pod), *rules


def _claim_names(pod: Manifest) -> list[str]:
    volumes = pod["spec"].get("volumes") or ()
    return [name for each in volumes if (name := dig(each, "persistentVolumeClaim", "claimName"))]


class _Planner:
    def __init__(self, observed: Observed, placer: WorkloadPlacer) -> None:
        self._placer = placer
        self._rack_label = observed.settings.rack_label
        self._siblings: dict[Siblings, Counter[str]] = defaultdict(Counter)
        for workload in (pod.workload for pod in observed.pods):
            if workload and workload.node:
                self._siblings[workload.siblings][workload.node] += 1
        self._volume_terms = {
            Ref.to(claim): observed.volumes.get(dig(claim, "spec", "volumeName"), ())
            for claim in observed.claims
        }

    def place(self, pods: list[Manifest], target: Target, locality: Locality) -> Iterator[Release]:
        first, namespace = pods[0], target.namenode.namespace
        claims = (Ref(Kind.PersistentVolumeClaim, namespace, name) for name in _claim_names(first))
        request = WorkloadRequest(
            cluster=f"{namespace}/{target.namenode.name}",
            pod=first,
            siblings=self._siblings[Siblings.of(first)],
            volumes=[self._volume_terms.get(claim, ()) for claim in claims],
        )
        # Another gate may hold a pod for hours, during which it must not keep room from others.
        takes_room = gates_of(first) == [names.GATE]
        choices = self._placer.choose(request, locality.hosts, takes_room)
        placed = 0
        for pod, choice in zip(pods, choices, strict=False):
            placed += 1
            name = choice.node.name
            share = locality.hosts.get(name, 0) / max(1, locality.size)
            message = f"prefers {name}, which holds {share:.0%} of {target}"
            if name not in locality.hosts:
                message = f"prefers {name}, since no node that holds any of {target} fits"
            changes = _lift(pod, name)
            own = dig(pod, "spec", "affinity", "nodeAffinity", _PREFERRED) or []
            terms = [*own, *self._terms(choice)]
            changes["spec"]["affinity"] = {"nodeAffinity": {_PREFERRED: terms}}
            yield Release(pod, changes, Notify("Placed", message))
        if rest := pods[placed:]:
            why = request.explain(self._placer.nodes.values())
            yield from (without_preference(pod, "Unplaced", why) for pod in rest)

    def _terms(self, choice: Choice) -> Iterator[Manifest]:
        def term(
            weight: int, key: str, values: list[str], by: str = "matchExpressions"
        ) -> Manifest:
            rule = {"key": key, "operator": "In", "values": values}
            return {"weight": weight, "preference": {by: [rule]}}

        node, *others = choice.node, *choice.runners_up
        # The label is used where there is one, since Karpenter may pass over `matchFields`.
        if node.info and names.HOSTNAME in node.info.labels:
            yield term(_NODE_WEIGHT, names.HOSTNAME, [node.info.labels[names.HOSTNAME]])
        else:
            yield term(_NODE_WEIGHT, "metadata.name", [node.name], by="matchFields")
        hostnames = (other.info.labels.get(names.HOSTNAME) for other in others if other.info)
        if runners_up := list(filter(None, hostnames)):
            yield term(_RUNNER_UP_WEIGHT, names.HOSTNAME, runners_up)
        if node.rack and choice.rack_has_data:
            yield term(_RACK_WEIGHT, self._rack_label, [node.rack])


def _lift(pod: Manifest, node: str) -> Manifest:
    """A strategic merge patch. It fails if the pod has changed, so it undoes nobody's edit."""
    return {
        "metadata": {
            "resourceVersion": pod["metadata"]["resourceVersion"],
            "annotations": {names.PREFERRED_NODE: node},
        },
        "spec": {"schedulingGates": [{"name": names.GATE, "$patch": "delete"}]},
    }
