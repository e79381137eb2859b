"""Keeping a resource's Secret, Service, budget and network policy as they should be."""

import hashlib
from typing import Any

from crail.wire.quantities import parse_quantity
from crail_operator.api import names
from crail_operator.api.fields import byte_quantity
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, annotation, controller_uid, dig
from crail_operator.api.resource import Resource
from crail_operator.api.specs import NameNodeSpec
from crail_operator.manifests import companions
from crail_operator.manifests.companions import client_secret_name, secret_text
from crail_operator.plan.actions import Create, Delete, Patch
from crail_operator.plan.departures import may_go
from crail_operator.plan.draft import Draft
from crail_operator.plan.members import in_the_way
from crail_operator.plan.observed import Observed


def companion_refs(resource: Resource) -> list[Ref]:
    """What must be looked up before this resource is planned."""
    spec, budget = resource.spec, resource.beside(Kind.PodDisruptionBudget, resource.prefix)
    if not isinstance(spec, NameNodeSpec):
        return [budget] if resource.ref.kind is Kind.DataNode else []
    secrets = [client_secret_name(resource.cluster)]
    if spec.token_secret_ref:
        secrets.append(spec.token_secret_ref.name)
    return [
        budget,
        *(resource.beside(kind, resource.prefix) for kind in (Kind.Service, Kind.NetworkPolicy)),
        *(resource.beside(Kind.Secret, name) for name in secrets),
    ]


def current_token(namenode: Ref, seen: Observed) -> str:
    secret = seen.companions.get(
        Ref(Kind.Secret, namenode.namespace, client_secret_name(namenode.name))
    )
    owned = secret and controller_uid(secret) == seen.resources[namenode]["metadata"]["uid"]
    return secret_text(secret, "CRAIL_TOKEN") if owned else ""


def wanted_token(resource: Resource, seen: Observed) -> str:
    """The token that a NameNode should have. Empty for other kinds, and if it is not to be had."""
    if not isinstance(resource.spec, NameNodeSpec):
        return ""
    if resource.spec.token_secret_ref:
        return _own_token(resource, resource.spec, seen) or current_token(resource.ref, seen)
    fresh = hashlib.sha256(f"{seen.entropy}{resource.uid}".encode()).hexdigest()
    return current_token(resource.ref, seen) or fresh


def _own_token(resource: Resource, spec: NameNodeSpec, seen: Observed) -> str:
    if not (key := spec.token_secret_ref):
        return ""
    return secret_text(seen.companions.get(resource.beside(Kind.Secret, key.name)), key.key)


def plan_companions(draft: Draft, token: str) -> bool:
    """False if pods must not be made yet."""
    resource, spec, seen = draft.resource, draft.resource.spec, draft.seen
    if draft.kind is Kind.DataNode:
        pods = sum(member.pod is not None for member in draft.members)
        return _ensure(draft, companions.budget(resource, max(pods, resource.replicas)))
    if not isinstance(spec, NameNodeSpec):
        return True

    if (key := spec.token_secret_ref) and not _own_token(resource, spec, seen):
        draft.hold("NoToken", f"tokenSecretRef: no Secret {key.name} with a key {key.key} is here")
    if not token:
        return False
    # DataNodes beside it need the NameNode for their drain, so it leaves its node last.
    namenode = draft.members[0]
    needed = (resource.ref.namespace, resource.cluster, namenode.node) in seen.datanode_hosts
    if spec.storage.ephemeral and annotation(namenode.pod, names.DIGEST) not in (
        "",
        draft.template.digest,
    ):
        # That pod may have to stay, and knows only the token that it started with.
        token = current_token(resource.ref, seen) or token
    wanted = [
        companions.client_secret(resource, seen.settings, token),
        companions.service(resource),
        companions.budget(resource, int(needed or not may_go(draft, namenode))),
    ]
    policy = seen.companions.get(resource.beside(Kind.NetworkPolicy, resource.prefix))
    if spec.network_policy:
        wanted.append(companions.network_policy(resource, spec.network_policy, seen.settings))
    elif policy and controller_uid(policy) == resource.uid:
        draft.actions.append(Delete(policy))
    return all(_ensure(draft, manifest) for manifest in wanted)


def grow_journal(draft: Draft) -> None:
    claim, size = draft.members[0].claim, draft.template.server.claim_size
    if not claim or not size or dig(claim, "status", "phase") != "Bound":
        return
    if parse_quantity(claim["spec"]["resources"]["requests"]["storage"]) < size:
        larger = {"spec": {"resources": {"requests": {"storage": byte_quantity(size)}}}}
        draft.actions.append(Patch(claim, larger))


def _ensure(draft: Draft, wanted: Manifest) -> bool:
    found = draft.seen.companions.get(Ref.to(wanted))
    if found is None:
        draft.actions.append(Create(wanted))
    elif controller_uid(found) != draft.resource.uid:
        draft.hold("NameInUse", in_the_way(found))
        return False
    elif not _covers(found, wanted):
        draft.actions.append(Patch(found, wanted))
    return True


def _covers(found: Any, wanted: Any) -> bool:
    """Whether `found` is `wanted` but for what the API server adds, or leaves out as empty."""
    if isinstance(wanted, dict):
        return all(_covers((found or {}).get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(found or ()) == len(wanted) and all(map(_covers, found or (), wanted))
    return bool(found == wanted)
