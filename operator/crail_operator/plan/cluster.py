"""The Crail cluster that a resource belongs to, and how to reach its NameNode."""

from dataclasses import dataclass, replace

from crail.wire.status import Status
from crail.wire.tokens import is_short
from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, annotation, condition, dig, is_deleting, parse_time
from crail_operator.api.resource import InstallSettings, Resource, is_owned, selector_of
from crail_operator.manifests.supporting import secret_text, server_secret_ref, token_secret_refs
from crail_operator.manifests.tokens import ServerTokens
from crail_operator.plan.installed import settings_of
from crail_operator.plan.messages import one_line, protocol_mismatch
from crail_operator.plan.observed import Observed
from crail_operator.plan.pods import current_image, is_ready, is_running


@dataclass(frozen=True)
class Cluster:
    ref: Ref  # The NameNode resource.
    exists: bool
    settings: InstallSettings  # What its pods are made with, which is the operator's once upgraded.
    held: bool = False  # Whether it is paused, or waits for its turn in an upgrade.
    id: str | None = None
    status: Status | None = None  # The NameNode's answer, if it runs on the journal with this id.
    problem: str = ""  # Why there is no `status`.
    mismatch: str = ""  # The NameNode's refusal, if its protocol is not the operator's.
    journal_lost: bool = False
    images: frozenset[str] = frozenset()  # The `current_image` of each NameNode pod.
    pinned_image: str | None = None  # The image in the NameNode's spec.
    up_since: float = 0
    tokens: ServerTokens | None = None
    has_short_token: bool = False  # Only a cluster that 0.1.0 made can have one.
    replication: int | None = None  # With None, the number of copies follows the hosts.

    @classmethod
    def of(cls, resource: Resource, observed: Observed) -> "Cluster":
        return cls.named(resource.sibling(Kind.NameNode, resource.cluster), observed)

    @classmethod
    def named(cls, ref: Ref, observed: Observed) -> "Cluster":
        manifest, settings = observed.resources.get(ref), settings_of(ref, observed)
        held = settings != observed.settings or bool(dig(manifest, "spec", "paused"))
        if manifest is None or is_deleting(manifest):
            problem = f"there is no {ref} in namespace {ref.namespace}"
            return cls(ref, False, settings, held, problem=problem)
        recorded_id, answer = _recorded_id(ref, observed), observed.stores.get(ref)
        images = frozenset(current_image(pod, observed.now) for pod in _own_pods(ref, observed))
        pinned = dig(manifest, "spec", "image")
        known = cls(ref, True, settings, held, recorded_id, images=images, pinned_image=pinned)
        token = current_token(ref, observed)
        known = replace(
            known,
            tokens=server_tokens(ref, observed),
            has_short_token=bool(token) and is_short(token),
        )
        if answer is None:
            return replace(known, problem=f"{ref} is not ready")
        if isinstance(answer, str):
            problem = f"{ref} does not answer: {one_line(answer)}"
            if mismatch := protocol_mismatch(answer):
                problem = f"{ref} refuses the operator: {mismatch}"
            return replace(known, problem=problem, mismatch=mismatch)
        ephemeral = dig(manifest, "spec", "storage", "ephemeral")
        if recorded_id not in (None, answer.cluster_id) and not ephemeral:
            problem = f"{ref} has lost the journal of cluster {recorded_id}"
            return replace(known, problem=problem, journal_lost=True)
        ready = [condition(pod, "Ready") for pod in serving_namenodes(ref, observed)]
        return replace(
            known,
            id=answer.cluster_id,
            status=answer,
            up_since=max((parse_time(each.get("lastTransitionTime")) for each in ready), default=0),
            replication=dig(manifest, "spec", "replication"),
        )


def serving_namenodes(namenode: Ref, observed: Observed) -> list[Manifest]:
    """The pods that are ready, among which the operator finds the leader as any client does."""
    return [pod for pod in _own_pods(namenode, observed) if is_running(pod) and is_ready(pod)]


def current_token(namenode: Ref, observed: Observed) -> str:
    """The token that the cluster's clients have been given, or "" if there is none yet."""
    for secret in filter(None, map(observed.supporting.get, token_secret_refs(namenode))):
        if _owns(namenode, secret, observed) and (token := secret_text(secret, "CRAIL_TOKEN")):
            return token
    return observed.last_tokens.get(observed.resources[namenode]["metadata"]["uid"], "")


def server_tokens(namenode: Ref, observed: Observed) -> ServerTokens | None:
    """What the servers' Secret holds now."""
    secret = observed.supporting.get(server_secret_ref(namenode))
    is_ours = secret and namenode in observed.resources and _owns(namenode, secret, observed)
    return ServerTokens.of(secret) if is_ours else None


def _recorded_id(namenode: Ref, observed: Observed) -> str | None:
    """The cluster's id, from the status or else from the claim that an earlier resource left."""
    manifest = observed.resources[namenode]
    ids = [dig(manifest, "status", "clusterId")]
    if not dig(manifest, "spec", "storage", "ephemeral"):
        for claim in observed.claims_of(namenode).values():
            if _owns(namenode, claim, observed) and not is_deleting(claim):
                ids.append(annotation(claim, names.CLUSTER_ID))
    return next(filter(None, ids), None)


def _owns(namenode: Ref, found: Manifest, observed: Observed) -> bool:
    uid = observed.resources[namenode]["metadata"]["uid"]
    return is_owned(found, uid, selector_of(namenode, namenode.name))


def _own_pods(namenode: Ref, observed: Observed) -> list[Manifest]:
    pods = sorted(observed.pods_of(namenode).items())
    return [pod for _, pod in pods if _owns(namenode, pod, observed)]
