"""Kinds, labels and annotations."""

from enum import Enum
from typing import Any

Manifest = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""

GROUP = "crail.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

COMPONENT = "app.kubernetes.io/component"
INSTANCE = "app.kubernetes.io/instance"
MANAGED_BY = "app.kubernetes.io/managed-by"
CLUSTER = f"{GROUP}/cluster"
ORDINAL = f"{GROUP}/ordinal"  # A NameNode pod's number, by which the Service selects the leader.
EVICTABLE = f"{GROUP}/evictable"  # Exempts a pod from its budget. The value is when it was set.
PLACEHOLDER = f"{GROUP}/placeholder"  # On a pod that asks for a node. Its resource's uid.
OPERATOR = "crail-operator"
HOSTNAME = "kubernetes.io/hostname"  # On a Node.

# On users' pods.
GATE = f"{GROUP}/placement"  # The scheduling gate that asks for a node near the pod's data.
NEAR = f"{GROUP}/near"  # The annotation that names the data.
PREFERRED_NODE = f"{GROUP}/preferred-node"  # Set as the gate is lifted; empty for no choice.

# The operator remembers nothing but these annotations and the resources' status.
SLOT = f"{GROUP}/slot"
NODE = f"{GROUP}/node"  # The node that a pod is pinned to.
DIGEST = f"{GROUP}/digest"  # A hash of everything in a pod that only a new pod can change.
SPEC = f"{GROUP}/spec"  # The spec that a pod was made from.
EXTRA = f"{GROUP}/extra"  # Marks a member that was started to make room for a drain.
STAYS = f"{GROUP}/stays"  # On a pod whose drain for the sake of spreading found no room.
AVOIDS = f"{GROUP}/avoids"  # The hostnames that a placeholder keeps away from.
IMAGE = f"{GROUP}/image"  # The image that we set. An admission webhook may rewrite the pod's own.
RESTARTING = f"{GROUP}/restarting"  # The id of the container that a new image replaces, and a time.
CAPACITY = f"{GROUP}/capacity"  # The capacity of the arena on a claim.
CLUSTER_ID = f"{GROUP}/cluster-id"  # The cluster whose data a pod or claim holds.
MEMBER_ID = f"{GROUP}/member-id"  # The id under which the NameNode lists a DataNode.
SILENT_SINCE = f"{GROUP}/silent-since"  # When a member on a dead node lost touch with the NameNode.
TOKENS = f"{GROUP}/tokens"  # The revision of the servers' Secret that a pod was last told of.
SECRET_DIGEST = f"{GROUP}/secret-digest"  # A hash of the Secret that gave a pod its variables.
JOINED = f"{GROUP}/joined"  # On a NameNode's claim that has been in sync.
RECORD = f"{GROUP}/record"  # On a Lease: who leads, and who is in sync. The NameNodes write it.
LEAVING = f"{GROUP}/leaving"  # Why the operator drains a member. An admin's drain has none.


class Kind(Enum):
    """Every kind of object that the operator touches."""

    NameNode = (API_VERSION, "namenodes")
    DataNode = (API_VERSION, "datanodes")
    ObjectServer = (API_VERSION, "objectservers")
    Backing = (API_VERSION, "backings")
    CrailNode = (API_VERSION, "crailnodes")
    Node = ("v1", "nodes")
    Pod = ("v1", "pods")
    Service = ("v1", "services")
    Secret = ("v1", "secrets")
    ConfigMap = ("v1", "configmaps")
    PersistentVolume = ("v1", "persistentvolumes")
    PersistentVolumeClaim = ("v1", "persistentvolumeclaims")
    ResourceQuota = ("v1", "resourcequotas")
    PodDisruptionBudget = ("policy/v1", "poddisruptionbudgets")
    NetworkPolicy = ("networking.k8s.io/v1", "networkpolicies")
    Event = ("events.k8s.io/v1", "events")
    ServiceAccount = ("v1", "serviceaccounts")
    Role = ("rbac.authorization.k8s.io/v1", "roles")
    RoleBinding = ("rbac.authorization.k8s.io/v1", "rolebindings")
    Lease = ("coordination.k8s.io/v1", "leases")

    def __init__(self, api_version: str, plural: str) -> None:
        self.api_version = api_version
        self.plural = plural

    def manifest(self, metadata: Manifest, **fields: Any) -> Manifest:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}
