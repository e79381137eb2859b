"""Kubernetes objects for tests and benchmarks."""

from crail_operator.api.names import Kind

VF = "nvidia.com/rdma_vf"
ZONE = "topology.kubernetes.io/zone"
OWN_TOKEN = {"name": "mine", "key": "token"}  # For a NameNode's tokenSecretRef.
LONG_AGO = "2020-01-01T00:00:00Z"


def namenode(name="demo", **spec):
    """A small one. With one copy, a member that is lost or not drained shows as a lost file."""
    defaults = {"storage": {"ephemeral": True}, "resources": {"limits": {"memory": "256Mi"}}}
    return Kind.NameNode.manifest({"name": name}, spec=defaults | {"replication": 1} | spec)


def datanode(name="demo", **spec):
    return Kind.DataNode.manifest(
        {"name": name}, spec={"nameNode": "demo", "capacity": "64Mi"} | spec
    )


def objectserver(name="demo", **spec):
    return Kind.ObjectServer.manifest({"name": name}, spec={"nameNode": "demo"} | spec)


def backing(name="demo", **spec):
    defaults = {"nameNode": "demo", "path": "/data", "url": "s3://bucket/data"}
    return Kind.Backing.manifest({"name": name}, spec=defaults | spec)


def token_secret(token):
    """The Secret that OWN_TOKEN names."""
    return Kind.Secret.manifest({"name": OWN_TOKEN["name"]}, stringData={OWN_TOKEN["key"]: token})


def node_status(ready=True, since=LONG_AGO):
    status = "True" if ready else "Unknown"
    return {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": since}]}


def node(name, amounts=None, *, rack=None, labels=None, ready=True, **spec):
    allocatable = {"cpu": "8", "memory": "32Gi", "pods": "110"} | (amounts or {})
    labels = {"kubernetes.io/hostname": name} | ({ZONE: rack} if rack else {}) | (labels or {})
    status = node_status(ready) | {"allocatable": allocatable, "capacity": allocatable}
    return Kind.Node.manifest({"name": name, "labels": labels}, spec=spec, status=status)


def container(name, requests, **fields):
    limits = {key: amount for key, amount in requests.items() if key not in ("cpu", "memory")}
    resources = {"requests": requests, "limits": limits}
    return {"name": name, "image": "none", "resources": resources, **fields}


def pod(name, node_name, requests=None, **spec):
    containers = [container("main", requests or {})]
    return Kind.Pod.manifest(
        {"name": name}, spec={"nodeName": node_name, "containers": containers} | spec
    )


def stored(manifest, namespace="default"):
    """The object with what the API server adds to its metadata."""
    metadata = manifest["metadata"]
    uid = f"{manifest['kind']}-{metadata['name']}"
    added = {"namespace": namespace, "uid": uid, "generation": 1, "creationTimestamp": LONG_AGO}
    return manifest | {"metadata": added | metadata}
