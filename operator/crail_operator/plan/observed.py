"""All that a round has seen."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from crail.wire.records import Status
from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref
from crail_operator.api.resource import InstallSettings, prefix_of
from crail_operator.ras.facts import NodeFacts, PodFacts

ByOrdinal = dict[tuple[str, str], dict[int, Manifest]]
"""By namespace and prefix, then by the number that ends the name."""


@dataclass(frozen=True)
class Observed:
    settings: InstallSettings
    now: float
    entropy: str = ""  # The secret from which new tokens are made.
    resources: Mapping[Ref, Manifest] = field(default_factory=dict)
    crailnodes: Mapping[str, Manifest] = field(default_factory=dict)
    nodes: Mapping[str, NodeFacts] = field(default_factory=dict)
    pods: Sequence[PodFacts] = ()
    claims: Sequence[Manifest] = ()
    volumes: Mapping[str, Sequence[Manifest]] = field(default_factory=dict)  # Node selector terms.
    companions: Mapping[Ref, Manifest] = field(default_factory=dict)
    stores: Mapping[Ref, Status | str] = field(default_factory=dict)  # An answer, or the error.
    excuses: Mapping[str, str] = field(default_factory=dict)  # By a pod's uid: why it is not ready.
    failures: Mapping[str, str] = field(default_factory=dict)  # By a resource's uid: a late error.

    def pods_of(self, resource: Ref) -> dict[int, Manifest]:
        """The pods that have the names of a resource's members, whoever owns them."""
        return self._member_pods.get((resource.namespace, prefix_of(resource)), {})

    def claims_of(self, resource: Ref) -> dict[int, Manifest]:
        return self._member_claims.get((resource.namespace, prefix_of(resource)), {})

    @cached_property
    def _member_pods(self) -> ByOrdinal:
        return by_ordinal(pod.member for pod in self.pods if pod.member)

    @cached_property
    def _member_claims(self) -> ByOrdinal:
        return by_ordinal(self.claims)

    @cached_property
    def datanode_hosts(self) -> set[tuple[str, str, str]]:
        """The namespace, cluster and node of each DataNode pod."""
        return {
            (metadata["namespace"], metadata["labels"][names.CLUSTER], pod.node)
            for pod in self.pods
            if pod.member
            and (metadata := pod.member["metadata"])["labels"].get(names.COMPONENT) == "datanode"
        }


def by_ordinal(objects: Iterable[Manifest]) -> ByOrdinal:
    index: ByOrdinal = defaultdict(dict)
    for manifest in objects:
        metadata = manifest["metadata"]
        prefix, _, number = metadata["name"].rpartition("-")
        if number.isdecimal() and number == str(int(number)):
            index[metadata["namespace"], prefix][int(number)] = manifest
    return dict(index)
