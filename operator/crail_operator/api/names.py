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
EVICTABLE = f"{GROUP}/evictable"  # Takes a pod out of its budget. Its value says since when.
OPERATOR = "crail-operator"

# The operator's only memory is these annotations, and the resources' status.
SLOT = f"{GROUP}/slot"
NODE = f"{GROUP}/node"  # The node that a pod is pinned to.
DIGEST = f"{GROUP}/digest"  # Of all that cannot change without a new pod.
IMAGE = f"{GROUP}/image"  # As asked for: an admission webhook may respell the pod's own.
RESTARTING = f"{GROUP}/restarting"  # The container that a new image is to replace, and since when.
CAPACITY = f"{GROUP}/capacity"  # Of the arena on a claim.
CLUSTER_ID = f"{GROUP}/cluster-id"  # Whose blocks an arena holds.
MEMBER_ID = f"{GROUP}/member-id"
SILENT_SINCE = f"{GROUP}/silent-since"  # When a member on a dead node was first missed.
LEAVING = f"{GROUP}/leaving"  # Tells the operator's drains from an admin's.


class Kind(Enum):
    """Every kind of object that the operator touches."""

    NameNode = (API_VERSION, "namenodes")
    DataNode = (API_VERSION, "datanodes")
    ObjectServer = (API_VERSION, "objectservers")
    CrailNode = (API_VERSION, "crailnodes")
    Node = ("v1", "nodes")
    Pod = ("v1", "pods")
    Service = ("v1", "services")
    Secret = ("v1", "secrets")
    PersistentVolume = ("v1", "persistentvolumes")
    PersistentVolumeClaim = ("v1", "persistentvolumeclaims")
    PodDisruptionBudget = ("policy/v1", "poddisruptionbudgets")
    NetworkPolicy = ("networking.k8s.io/v1", "networkpolicies")
    Event = ("events.k8s.io/v1", "events")
    Lease = ("coordination.k8s.io/v1", "leases")

    def __init__(self, api_version: str, plural: str) -> None:
        self.api_version = api_version
        self.plural = plural

    def manifest(self, metadata: Manifest, **fields: Any) -> Manifest:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}
