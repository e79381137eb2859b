"""A resource that has members, parsed."""

from dataclasses import dataclass

from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, controller_uid
from crail_operator.api.specs import (
    BackingSpec,
    DataNodeSpec,
    DependentSpec,
    MemberSpec,
    NameNodeSpec,
    ObjectServerSpec,
)

SPECS: dict[Kind, type[MemberSpec]] = {
    Kind.NameNode: NameNodeSpec,
    Kind.DataNode: DataNodeSpec,
    Kind.ObjectServer: ObjectServerSpec,
    Kind.Backing: BackingSpec,
}


def component_of(kind: Kind) -> str:
    """The `crail` subcommand that runs this kind of server, and its pods' component label."""
    return kind.name.lower()


def prefix_of(resource: Ref) -> str:
    """What the names of a resource's objects begin with."""
    return f"{resource.name}-{component_of(resource.kind)}"


def selector_of(resource: Ref, cluster: str) -> dict[str, str]:
    return {
        names.COMPONENT: component_of(resource.kind),
        names.INSTANCE: resource.name,
        names.CLUSTER: cluster,
    }


def is_owned(found: Manifest, uid: str, selector: dict[str, str]) -> bool:
    """Whether an object is a resource's own: by its owner, or by its labels if it has none."""
    if owner := controller_uid(found):
        return owner == uid
    labels: dict[str, str] = found["metadata"].get("labels", {})
    return labels.get(names.MANAGED_BY) == names.OPERATOR and selector.items() <= labels.items()


@dataclass(frozen=True)
class InstallSettings:
    """How the operator was installed."""

    image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: tuple[str, ...] = ()
    priority_class: str = ""
    namespace: str = "default"
    watch_namespaces: tuple[str, ...] = ()
    rack_label: str = "topology.kubernetes.io/zone"
    cluster_domain: str = "cluster.local"
    dead_node_grace: float = 120

    def watches(self, namespace: str) -> bool:
        return not self.watch_namespaces or namespace in self.watch_namespaces


@dataclass(frozen=True)
class Resource:
    ref: Ref
    uid: str
    spec: MemberSpec
    has_arbiter: bool = False  # Whether its members are NameNodes that share a Lease.

    @classmethod
    def parse(cls, manifest: Manifest) -> "Resource":
        ref = Ref.to(manifest)
        spec = SPECS[ref.kind].model_validate(manifest.get("spec", {}))
        return cls(ref, manifest["metadata"]["uid"], spec)

    @property
    def component(self) -> str:
        return component_of(self.ref.kind)

    @property
    def cluster(self) -> str:
        """The name of the NameNode resource that it is or joins."""
        return self.spec.name_node if isinstance(self.spec, DependentSpec) else self.ref.name

    @property
    def replicas(self) -> int:
        return self.spec.replicas if isinstance(self.spec, DependentSpec | NameNodeSpec) else 1

    @property
    def max_per_node(self) -> int | None:
        return 1 if self.has_arbiter else self.spec.placement.max_per_node

    @property
    def prefix(self) -> str:
        return prefix_of(self.ref)

    @property
    def selector(self) -> dict[str, str]:
        return selector_of(self.ref, self.cluster)

    @property
    def labels(self) -> dict[str, str]:
        return self.selector | {names.MANAGED_BY: names.OPERATOR}

    @property
    def retains_data(self) -> bool:
        """Whether its claims and token outlive it."""
        return getattr(self.spec, "deletion_policy", "Retain") == "Retain"

    @property
    def owner_reference(self) -> Manifest:
        return {
            "apiVersion": names.API_VERSION,
            "kind": self.ref.kind.name,
            "name": self.ref.name,
            "uid": self.uid,
            "controller": True,
        }

    def owns(self, found: Manifest) -> bool:
        return is_owned(found, self.uid, self.selector)

    def member_name(self, ordinal: int) -> str:
        """The name of a member's pod, and of its claim."""
        return f"{self.prefix}-{ordinal}"

    def sibling(self, kind: Kind, name: str) -> Ref:
        """Refers to another object in this namespace."""
        return Ref(kind, self.ref.namespace, name)

    def metadata(self, name: str, *, is_data: bool = False) -> Manifest:
        """The metadata for an object of this resource. All but retained data is deleted with it."""
        metadata = {"name": name, "namespace": self.ref.namespace, "labels": self.labels}
        if is_data and self.retains_data:
            return metadata
        return metadata | {"ownerReferences": [self.owner_reference]}
