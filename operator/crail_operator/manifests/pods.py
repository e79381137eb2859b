"""Builds the pods of every kind of member.

A pod whose digest differs from its template's is replaced, and a cluster with one in-memory copy
has nowhere to drain to. So a new operator must compute the same digest as the last release for the
same spec. Whatever goes into `PodTemplate.pod` changes the digest. What `PodTemplate.member` adds
does not, and reaches only new pods.
"""

import copy
from typing import Any

from crail.wire.quantities import parse_quantity
from crail_operator.api import names
from crail_operator.api.fields import byte_quantity
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import dig
from crail_operator.api.resource import InstallSettings, Resource
from crail_operator.api.specs import MemberSpec, Rdma
from crail_operator.manifests import failover, tokens
from crail_operator.manifests.merge import merge
from crail_operator.manifests.servers import (
    DATA_DIR,
    HTTP_PORTS,
    PORTS,
    SOCKET_DIR,
    ServerProfile,
    check_memory,
    process_memory,
    profile_of,
)
from crail_operator.manifests.supporting import client_secret_name, digest

CONTAINER = "crail"
USER = 10001
# A copy of the interpreter with the file capability that lets a user other than root lock memory.
RDMA_PYTHON = "/opt/crail/bin/python3-rdma"

_POD_INFO = "/etc/podinfo"
_MULTUS = "k8s.v1.cni.cncf.io"
_LOCKED_DOWN = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


class PodTemplate:
    """What the pods of a resource have in common. A spec that cannot run raises ValueError."""

    def __init__(self, resource: Resource, settings: InstallSettings) -> None:
        self.resource = resource
        self.server = profile_of(resource)
        self._priority_class = settings.priority_class
        self.pod = _with_overrides(_base(resource, self.server, settings), resource.spec)
        container = main_container(self.pod)
        check_memory(self.server, dig(container, "resources", "limits", "memory"))
        self.image: str = container["image"]
        self.digest = self.digest_with()
        self.key = f"{resource.uid} {self.digest} {self.image}"  # Equal where the pods would be.

    def digest_with(self, token: str = "") -> str:
        """0.1.0 hashed the token into the digest of a NameNode's pod."""
        return _digest(self.pod, token)

    @property
    def spec_text(self) -> str:
        return self.resource.spec.model_dump_json(by_alias=True, exclude_unset=True)

    def member(
        self, ordinal: int, node: str, slot: int, rack: str = "", cluster_id: str | None = None
    ) -> Manifest:
        """The pod of one member, pinned to its node."""
        resource = self.resource
        namenode = resource.sibling(Kind.NameNode, resource.cluster)
        pod = merge(copy.deepcopy(self.pod), tokens.pod_patch(namenode, CONTAINER))
        name, spec, container = resource.member_name(ordinal), pod["spec"], main_container(pod)
        annotations = {
            names.NODE: node,
            names.SLOT: str(slot),
            names.DIGEST: self.digest,
            names.IMAGE: self.image,
            names.SPEC: self.spec_text,
        }
        args = container.setdefault("args", [])
        if rack and self.server.takes_rack:
            args.append(f"--rack={rack}")
        if cluster_id and self.server.takes_cluster_id:
            args.append(f"--cluster-id={cluster_id}")
        elif cluster_id:
            annotations[names.CLUSTER_ID] = cluster_id
        for volume in spec.get("volumes", ()):
            if volume["name"] == "data" and self.server.claim_size:
                volume["persistentVolumeClaim"] = {"claimName": name}
        for helper in spec.get("initContainers", ()):
            helper.setdefault("image", self.image)
        if spec.get("hostNetwork"):
            # Such a pod would ask the host's DNS, which does not know the NameNode's Service.
            spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        if self.server.grace_seconds:
            spec.setdefault("terminationGracePeriodSeconds", self.server.grace_seconds)
        if self._priority_class:
            spec.setdefault("priorityClassName", self._priority_class)
        _pin(spec, node)
        metadata = merge(pod["metadata"], resource.metadata(name) | {"annotations": annotations})
        if resource.ref.kind is Kind.NameNode:
            metadata["labels"][names.ORDINAL] = str(ordinal)
        return Kind.Pod.manifest(metadata, spec=spec)


def main_container(pod: Manifest) -> Manifest:
    for container in pod["spec"].get("containers", ()):
        if container["name"] == CONTAINER:
            found: Manifest = container
            return found
    raise ValueError(f"podTemplate must keep the container {CONTAINER}")


def _base(resource: Resource, server: ServerProfile, settings: InstallSettings) -> Manifest:
    spec, kind = resource.spec, resource.ref.kind
    args = [resource.component, f"--http=:{HTTP_PORTS[kind]}"]
    ports = [{"name": "http", "containerPort": HTTP_PORTS[kind]}]
    if listens := kind in PORTS:
        args.insert(1, f"--listen=:{PORTS[kind]}")
        ports.insert(0, {"name": "crail", "containerPort": PORTS[kind]})
    container = {
        "name": CONTAINER,
        "image": spec.image or settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["crail"],
        "args": args + server.args,
        "env": _environment(resource),
        "ports": ports,
        "readinessProbe": {
            "httpGet": {"path": "/readyz", "port": "http"},
            "periodSeconds": 2,
            "timeoutSeconds": 5,
        },
        "resources": _resources(spec, server),
        "securityContext": _LOCKED_DOWN,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # Without these, Kubernetes would evict a pod from an unreachable node before it is drained.
    tolerations = [
        {"key": f"node.kubernetes.io/{condition}", "operator": "Exists", "effect": "NoExecute"}
        for condition in ("not-ready", "unreachable")
    ]
    tolerations += [
        toleration.model_dump(by_alias=True, exclude_none=True)
        for toleration in spec.placement.tolerations
    ]
    pod: Manifest = {
        "metadata": {"annotations": {"kubectl.kubernetes.io/default-container": CONTAINER}},
        "spec": {
            "automountServiceAccountToken": False,
            # A Service named crail would set CRAIL_* variables.
            "enableServiceLinks": False,
            "containers": [container],
            "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
            "nodeSelector": spec.placement.node_selector,
            "tolerations": tolerations,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }
    pod = merge(pod, _mount("tmp", "/tmp", emptyDir={}))
    if server.empty_dir is not None:
        pod = merge(pod, _mount("data", DATA_DIR, emptyDir=server.empty_dir))
    if server.claim_size:
        pod = merge(pod, _mount("data", DATA_DIR))
    if server.secret:
        pod = merge(pod, _in_container(envFrom=[{"secretRef": {"name": server.secret}}]))
    if server.service_account:
        pod["spec"]["serviceAccountName"] = server.service_account
    if resource.has_arbiter:
        pod = _with_arbiter(pod, resource)
    if server.mounts_socket_dir:
        pod = _with_local_access(pod, settings)
    return _with_rdma(pod, spec.rdma, listens) if spec.rdma else pod


def _environment(resource: Resource) -> list[Manifest]:
    secret = client_secret_name(resource.cluster)
    env: list[Manifest] = [
        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "CRAIL_LOCATION", "value": "$(NODE_NAME)"},
    ]
    for key in ("CRAIL_URL", "CRAIL_TOKEN"):
        env.append({"name": key, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    for setting, value in resource.spec.rpc.model_dump(exclude_none=True).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value).lower()
        env.append({"name": f"CRAIL_RPC_{setting.upper()}", "value": text})
    return env


def _resources(spec: MemberSpec, server: ServerProfile) -> Manifest:
    requests, limits = dict(spec.resources.requests), dict(spec.resources.limits)
    requests["memory"], limits["memory"] = map(byte_quantity, process_memory(spec, server.memory))
    requests.setdefault("cpu", limits.get("cpu", "100m"))
    for name, size in server.arena.items():
        for amounts in (requests, limits):
            amounts[name] = byte_quantity(int(parse_quantity(amounts.get(name, 0))) + size)
    if spec.rdma:
        device = spec.rdma.resource_name
        requests[device] = limits[device] = limits.get(device, requests.get(device, "1"))
    return {"requests": requests, "limits": limits}


def _in_container(**fields: Any) -> Manifest:
    return {"spec": {"containers": [{"name": CONTAINER, **fields}]}}


def _mount(name: str, path: str, **source: Manifest) -> Manifest:
    patch = _in_container(volumeMounts=[{"name": name, "mountPath": path}])
    patch["spec"]["volumes"] = [{"name": name, **source}]
    return patch


def _with_arbiter(pod: Manifest, resource: Resource) -> Manifest:
    patch = _in_container(
        args=[*main_container(pod)["args"], *failover.arguments(resource)],
        env=[{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
    )
    patch["spec"] |= {"serviceAccountName": resource.prefix, "automountServiceAccountToken": True}
    return merge(pod, patch)


def _with_local_access(pod: Manifest, settings: InstallSettings) -> Manifest:
    patch = _mount(
        "sockets", SOCKET_DIR, hostPath={"path": SOCKET_DIR, "type": "DirectoryOrCreate"}
    )
    # The kubelet creates the directory as root, so an init container hands it to the server's user.
    as_root = {"runAsNonRoot": False, "runAsUser": 0, "capabilities": {"add": ["CHOWN"]}}
    patch["spec"]["initContainers"] = [
        {
            "name": "own-sockets",
            "imagePullPolicy": settings.image_pull_policy,
            "command": ["chown", f"{USER}:{USER}", SOCKET_DIR],
            "resources": {
                "requests": {"cpu": "10m"},
                "limits": {"cpu": "10m", "memory": "32Mi"},
            },
            "securityContext": merge(_LOCKED_DOWN, as_root),
            "volumeMounts": main_container(patch)["volumeMounts"],
        }
    ]
    return merge(pod, patch)


def _with_rdma(pod: Manifest, rdma: Rdma, listens: bool) -> Manifest:
    env = {"CRAIL_RDMA_RESOURCE": rdma.resource_name}
    if rdma.network:
        env["CRAIL_RDMA_NETWORK"] = rdma.network
        env["CRAIL_RDMA_NETWORK_STATUS"] = f"{_POD_INFO}/network-status"
        answer = {"fieldPath": f"metadata.annotations['{_MULTUS}/network-status']"}
        files = {"items": [{"path": "network-status", "fieldRef": answer}]}
        pod = merge(pod, _mount("podinfo", _POD_INFO, downwardAPI=files))
        pod = merge(pod, {"metadata": {"annotations": {f"{_MULTUS}/networks": rdma.network}}})
    patch = _in_container(
        command=[RDMA_PYTHON, "-m", "crail"],
        args=[*main_container(pod)["args"], *["--rdma=auto"] * listens],
        env=[{"name": name, "value": value} for name, value in env.items()],
        securityContext={"capabilities": {"add": ["IPC_LOCK"]}},
    )
    return merge(pod, patch)


def _with_overrides(pod: Manifest, spec: MemberSpec) -> Manifest:
    if unknown := sorted(spec.pod_template.keys() - {"metadata", "spec"}):
        raise ValueError(f"podTemplate takes metadata and spec, not {', '.join(unknown)}")
    merged: Manifest = {"metadata": {}, "spec": {}} | merge(pod, spec.pod_template)
    for field in ("affinity", "nodeSelector"):
        if not isinstance(merged["spec"].get(field, {}), dict):
            raise ValueError(f"podTemplate.spec.{field} must be a map")
    if "nodeName" in merged["spec"]:
        raise ValueError("podTemplate cannot set nodeName: use placement.nodeSelector")
    # A strategic merge replaces the tolerations, but the pod still needs ours.
    if dig(spec.pod_template, "spec", "tolerations"):
        merged["spec"]["tolerations"] = pod["spec"]["tolerations"] + merged["spec"]["tolerations"]
    return merged


def _pin(spec: Manifest, node: str) -> None:
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
    for term in required["nodeSelectorTerms"]:
        here = {"key": "metadata.name", "operator": "In", "values": [node]}
        term.setdefault("matchFields", []).append(here)


def _digest(pod: Manifest, salt: str) -> str:
    """Hashes all but the image, which can be changed in place."""
    pod = copy.deepcopy(pod)
    del main_container(pod)["image"]
    return digest([_canonical(pod), salt])


def _canonical(value: Any, key: str = "") -> Any:
    """`value` with one spelling for each quantity, so that `1000m` for `1` restarts nothing."""
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if key == "sizeLimit":
        return str(parse_quantity(value))
    if not isinstance(value, dict):
        return value
    if key in ("requests", "limits", "overhead"):
        return {name: str(parse_quantity(amount)) for name, amount in value.items()}
    return {name: _canonical(item, name) for name, item in value.items()}
