"""The Crail cluster that a resource belongs to, and how to reach its NameNode."""

from dataclasses import dataclass, replace

from crail.wire.records import Status
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, condition, controller_uid, dig, is_deleting, parse_time
from crail_operator.api.resource import Resource
from crail_operator.manifests.supporting import client_secret_name, secret_text
from crail_operator.plan.messages import one_line, protocol_mismatch
from crail_operator.plan.observed import Observed
from crail_operator.plan.pods import current_image, is_ready, is_running


@dataclass(frozen=True)
class Cluster:
    ref: Ref  # The NameNode resource.
    exists: bool
    id: str | None = None
    status: Status | None = None  # The NameNode's answer, if it runs on the journal with this id.
    problem: str = ""  # Why there is no `status`.
    mismatch: str = ""  # The NameNode's refusal, if its protocol is not the operator's.
    journal_lost: bool = False
    images: frozenset[str] = frozenset()  # The `current_image` of each NameNode pod.
    pinned_image: str | None = None  # The image in the NameNode's spec.
    up_since: float = 0
    replication: int | None = None  # With None, the number of copies follows the hosts.

    @classmethod
    def of(cls, resource: Resource, observed: Observed) -> "Cluster":
        ref = resource.sibling(Kind.NameNode, resource.cluster)
        manifest = observed.resources.get(ref)
        if manifest is None or is_deleting(manifest):
            return cls(ref, False, problem=f"there is no {ref} in namespace {ref.namespace}")
        recorded_id, answer = dig(manifest, "status", "clusterId"), observed.stores.get(ref)
        images = frozenset(current_image(pod, observed.now) for pod in _own_pods(ref, observed))
        pinned = dig(manifest, "spec", "image")
        known = cls(ref, True, recorded_id, images=images, pinned_image=pinned)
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
        ready = condition(serving_namenode(ref, observed), "Ready")
        return replace(
            known,
            id=answer.cluster_id,
            status=answer,
            up_since=parse_time(ready.get("lastTransitionTime")),
            replication=dig(manifest, "spec", "replication"),
        )


def serving_namenode(namenode: Ref, observed: Observed) -> Manifest | None:
    """The pod to which the operator sends its calls, if one is ready for them."""
    pods = _own_pods(namenode, observed)
    return next((pod for pod in pods if is_running(pod) and is_ready(pod)), None)


def current_token(namenode: Ref, observed: Observed) -> str:
    """The token in the cluster's client Secret, or "" if the NameNode owns no such Secret."""
    ref = Ref(Kind.Secret, namenode.namespace, client_secret_name(namenode.name))
    secret = observed.supporting.get(ref)
    owned = secret and controller_uid(secret) == observed.resources[namenode]["metadata"]["uid"]
    return secret_text(secret, "CRAIL_TOKEN") if owned else ""


def _own_pods(namenode: Ref, observed: Observed) -> list[Manifest]:
    uid = observed.resources[namenode]["metadata"]["uid"]
    pods = sorted(observed.pods_of(namenode).items())
    return [pod for _, pod in pods if controller_uid(pod) == uid]
