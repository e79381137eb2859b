"""The objects that support the pods: Service, Secret, claims, budget and network policy."""

import base64
import hashlib
import json

from crail_operator.api import names
from crail_operator.api.fields import byte_quantity
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref
from crail_operator.api.resource import InstallSettings, Resource
from crail_operator.api.specs import NetworkPolicy
from crail_operator.manifests.servers import HTTP_PORTS, PORTS, ServerProfile


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def client_secret_name(cluster: str) -> str:
    return f"{cluster}-client"


def token_secret_refs(namenode: Ref) -> list[Ref]:
    """The Secret for clients, and its backup. Either brings the other back if it is deleted."""
    both = client_secret_name(namenode.name), f"{namenode.name}-token-backup"
    return [Ref(Kind.Secret, namenode.namespace, name) for name in both]


def server_secret_ref(namenode: Ref) -> Ref:
    return Ref(Kind.Secret, namenode.namespace, f"{namenode.name}-server-tokens")


def cluster_url(namenode: Resource, settings: InstallSettings) -> str:
    host = f"{namenode.prefix}.{namenode.ref.namespace}.svc.{settings.cluster_domain}"
    return f"crail://{host}:{PORTS[Kind.NameNode]}"


def secret_text(secret: Manifest | None, key: str) -> str:
    encoded = ((secret or {}).get("data") or {}).get(key, "")
    return base64.b64decode(encoded).decode(errors="replace").strip()


def token_secrets(namenode: Resource, settings: InstallSettings, token: str) -> list[Manifest]:
    values = {"CRAIL_URL": cluster_url(namenode, settings), "CRAIL_TOKEN": token}
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    return [
        Kind.Secret.manifest(namenode.metadata(ref.name, is_data=True), data=data)
        for ref in token_secret_refs(namenode.ref)
    ]


def service(namenode: Resource) -> Manifest:
    port = {"name": "crail", "port": PORTS[Kind.NameNode], "targetPort": "crail"}
    # Members and clients retry by themselves, so they need not wait for the readiness probe.
    spec = {"selector": namenode.selector, "ports": [port], "publishNotReadyAddresses": True}
    return Kind.Service.manifest(namenode.metadata(namenode.prefix), spec=spec)


def claim(
    resource: Resource, server: ServerProfile, ordinal: int, annotations: dict[str, str]
) -> Manifest:
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": byte_quantity(server.claim_size or 0)}},
    }
    named = {} if server.storage_class is None else {"storageClassName": server.storage_class}
    metadata = resource.metadata(resource.member_name(ordinal), is_data=True)
    metadata["annotations"] = annotations
    return Kind.PersistentVolumeClaim.manifest(metadata, spec=spec | named)


def budget(resource: Resource, keep: int) -> Manifest:
    """A budget that lets no eviction take the resource below `keep` pods."""
    guarded = [{"key": names.EVICTABLE, "operator": "DoesNotExist"}]
    selector = {"matchLabels": resource.selector, "matchExpressions": guarded}
    spec = {"selector": selector, "minAvailable": keep}
    return Kind.PodDisruptionBudget.manifest(resource.metadata(resource.prefix), spec=spec)


def network_policy(
    namenode: Resource, policy: NetworkPolicy, settings: InstallSettings
) -> Manifest:
    members = {"matchLabels": {names.CLUSTER: namenode.cluster, names.MANAGED_BY: names.OPERATOR}}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": names.OPERATOR}},
    }
    ingress = [
        {
            "from": [{"podSelector": members}, operator, *policy.clients],
            "ports": [{"port": port} for port in PORTS.values()],
        },
        {"ports": [{"port": port} for port in HTTP_PORTS.values()]},
    ]
    spec = {"podSelector": members, "policyTypes": ["Ingress"], "ingress": ingress}
    # The planner ignores extra fields when it compares, so only a digest reveals a removed one.
    stamp = {"annotations": {names.DIGEST: digest(spec)}}
    return Kind.NetworkPolicy.manifest(namenode.metadata(namenode.prefix) | stamp, spec=spec)
