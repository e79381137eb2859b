"""The planner's input: a snapshot of Kubernetes and of the stores."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from crail.wire.status import Status
from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, dig
from crail_operator.api.resource import InstallSettings, prefix_of
from crail_operator.plan.admission import Admission
from crail_operator.ras.info import NodeInfo, PodInfo

ByOrdinal = dict[tuple[str, str], dict[int, Manifest]]
"""Objects by namespace and name prefix, and then by the number that ends their name."""


@dataclass(frozen=True)
class Observed:
    settings: InstallSettings
    now: float
    entropy: str = ""  # Random bytes for new tokens, since the planner may draw none itself.
    resources: Mapping[Ref, Manifest] = field(default_factory=dict)
    crailnodes: Mapping[str, Manifest] = field(default_factory=dict)
    nodes: Mapping[str, NodeInfo] = field(default_factory=dict)
    pods: Sequence[PodInfo] = ()
    claims: Sequence[Manifest] = ()
    # The node selector terms of each PersistentVolume, by its name.
    volumes: Mapping[str, Sequence[Manifest]] = field(default_factory=dict)
    # The Secrets, Services, budgets and network policies that the roles asked for.
    supporting: Mapping[Ref, Manifest] = field(default_factory=dict)
    # For each NameNode that is ready, its status or the error that came instead.
    stores: Mapping[Ref, Status | str] = field(default_factory=dict)
    # What running servers give as the reason for not being ready, by their pod's uid.
    unready_reasons: Mapping[str, str] = field(default_factory=dict)
    # The error of each resource that is backing off after a failed request, by its uid.
    failures: Mapping[str, str] = field(default_factory=dict)
    # The token that each NameNode had in the last round, by its uid.
    last_tokens: Mapping[str, str] = field(default_factory=dict)
    # The uids of the pods whose servers have accepted their cluster's pending token.
    accept_pending: frozenset[str] = frozenset()
    # The outcomes of recent dry runs, by the key of their pod's template.
    admissions: Mapping[str, Admission] = field(default_factory=dict)

    def resources_of(self, namenode: Ref) -> list[Manifest]:
        """A cluster's resources, with the NameNode first."""
        return self._cluster_resources.get(namenode, [])

    def pods_of(self, resource: Ref) -> dict[int, Manifest]:
        """The pods that have the names of a resource's members, whoever owns them."""
        return self._member_pods.get((resource.namespace, prefix_of(resource)), {})

    def pods_in(self, namenode: Ref, resources: Iterable[Manifest]) -> list[Manifest]:
        """The pods of these resources that belong to the cluster."""
        return [
            pod
            for resource in resources
            for _, pod in sorted(self.pods_of(Ref.to(resource)).items())
            if pod["metadata"]["labels"][names.CLUSTER] == namenode.name
        ]

    def claims_of(self, resource: Ref) -> dict[int, Manifest]:
        return self._member_claims.get((resource.namespace, prefix_of(resource)), {})

    def placeholders_of(self, resource: Ref) -> dict[int, Manifest]:
        prefix = f"{prefix_of(resource)}-placeholder"
        return self._placeholders.get((resource.namespace, prefix), {})

    def hosts_of(self, namenode: Ref, component: str) -> set[str]:
        """The nodes on which a cluster has pods with this component label."""
        return self._member_hosts.get((namenode.namespace, namenode.name, component), set())

    def node_is_lost(self, name: str) -> bool:
        """Whether a node has been dead for the grace period.

        A deleted node is not, since Kubernetes removes its pods without our help.
        """
        node = self.nodes.get(name)
        if node is None or node.dead_since is None:
            return False
        return self.now - node.dead_since >= self.settings.dead_node_grace

    @cached_property
    def _cluster_resources(self) -> dict[Ref, list[Manifest]]:
        found: dict[Ref, list[Manifest]] = {}
        for ref in sorted(self.resources, key=lambda ref: ref.kind is not Kind.NameNode):
            manifest = self.resources[ref]
            name = dig(manifest, "spec", "nameNode") or ref.name
            found.setdefault(Ref(Kind.NameNode, ref.namespace, name), []).append(manifest)
        return found

    @cached_property
    def _member_pods(self) -> ByOrdinal:
        return _by_ordinal(pod.member for pod in self.pods if pod.member)

    @cached_property
    def _placeholders(self) -> ByOrdinal:
        return _by_ordinal(pod.placeholder for pod in self.pods if pod.placeholder)

    @cached_property
    def _member_claims(self) -> ByOrdinal:
        return _by_ordinal(self.claims)

    @cached_property
    def _member_hosts(self) -> dict[tuple[str, str, str], set[str]]:
        hosts: dict[tuple[str, str, str], set[str]] = {}
        for pod in self.pods:
            if pod.member:
                metadata = pod.member["metadata"]
                labels = metadata["labels"]
                key = metadata["namespace"], labels[names.CLUSTER], labels.get(names.COMPONENT, "")
                hosts.setdefault(key, set()).add(pod.node)
        return hosts


def _by_ordinal(objects: Iterable[Manifest]) -> ByOrdinal:
    index: ByOrdinal = defaultdict(dict)
    for manifest in objects:
        metadata = manifest["metadata"]
        prefix, _, number = metadata["name"].rpartition("-")
        if number.isdecimal() and number == str(int(number)):
            index[metadata["namespace"], prefix][int(number)] = manifest
    return dict(index)
