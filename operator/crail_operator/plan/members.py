"""One resource's members, each seen from Kubernetes and from the store at once."""

from dataclasses import dataclass, field
from typing import Any

from crail.wire.records import MemberStatus, Status
from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import (
    Ref,
    annotation,
    condition,
    controller_uid,
    dig,
    is_deleting,
    parse_time,
)
from crail_operator.api.resource import Resource
from crail_operator.manifests.pods import CONTAINER
from crail_operator.plan.observed import Observed
from crail_operator.ras.facts import node_of


@dataclass(frozen=True)
class Cluster:
    """The NameNode that a resource is, or joins."""

    ref: Ref
    exists: bool
    id: str | None = None
    store: Status | None = None  # Only from the journal that has this id.
    trouble: str = ""  # Why there is no `store`.
    journal_lost: bool = False
    up_since: float = 0
    replication: int = 1

    @classmethod
    def of(cls, resource: Resource, seen: Observed) -> "Cluster":
        ref = resource.beside(Kind.NameNode, resource.cluster)
        manifest = seen.resources.get(ref)
        if manifest is None or is_deleting(manifest):
            return cls(ref, False, trouble=f"there is no {ref} in namespace {ref.namespace}")
        recorded, answer = dig(manifest, "status", "clusterId"), seen.stores.get(ref)
        if answer is None:
            return cls(ref, True, recorded, trouble=f"{ref} is not ready")
        if isinstance(answer, str):
            return cls(ref, True, recorded, trouble=f"{ref} does not answer: {one_line(answer)}")
        ephemeral = dig(manifest, "spec", "storage", "ephemeral")
        if recorded not in (None, answer.cluster_id) and not ephemeral:
            trouble = f"{ref} has lost the journal of cluster {recorded}"
            return cls(ref, True, recorded, trouble=trouble, journal_lost=True)
        up_since = parse_time(condition(namenode_pod(ref, seen), "Ready").get("lastTransitionTime"))
        copies = dig(manifest, "spec", "replication") or 1
        return cls(ref, True, answer.cluster_id, answer, up_since=up_since, replication=copies)


@dataclass
class Member:
    ordinal: int
    name: str
    pod: Manifest | None
    claim: Manifest | None
    obstacle: str = ""  # Something else has its name.
    namesakes: list[MemberStatus] = field(default_factory=list)  # Itself and its forerunners.
    listed: MemberStatus | None = None
    removed: bool = False  # By this plan.

    @property
    def holder(self) -> Manifest | None:
        """The object with which its arena lives and dies, and so the one that we annotate."""
        return self.claim or self.pod

    @property
    def active(self) -> bool:
        return self.pod is not None and not self.removed and not is_deleting(self.pod)

    @property
    def ready(self) -> bool:
        return self.active and condition(self.pod, "Ready").get("status") == "True"

    @property
    def node(self) -> str:
        return node_of(self.pod) if self.pod else ""

    @property
    def bound(self) -> bool:
        return bool(dig(self.pod, "spec", "nodeName"))

    @property
    def connected(self) -> bool:
        return self.listed is not None and self.listed.state in ("live", "draining")

    def container(self, *path: str) -> Any:
        return dig(container_status(self.pod), *path)


def container_status(pod: Manifest | None) -> Manifest | None:
    statuses = dig(pod, "status", "containerStatuses") or ()
    return next((entry for entry in statuses if entry["name"] == CONTAINER), None)


def namenode_pod(namenode: Ref, seen: Observed) -> Manifest | None:
    pod = seen.pods_of(namenode).get(0)
    owned = pod and controller_uid(pod) == seen.resources[namenode]["metadata"]["uid"]
    return pod if owned else None


def members_of(resource: Resource, cluster: Cluster, seen: Observed, claimed: bool) -> list[Member]:
    """The members that are wanted or that exist, in order."""
    pods, claims = seen.pods_of(resource.ref), seen.claims_of(resource.ref) if claimed else {}
    listed: dict[str, list[MemberStatus]] = {}
    if cluster.store and resource.ref.kind is Kind.DataNode:
        for entry in cluster.store.datanodes:
            listed.setdefault(entry.name, []).append(entry)

    members = []
    for ordinal in sorted({*range(resource.replicas), *pods, *claims}):
        name = resource.member_name(ordinal)
        member = Member(ordinal, name, pods.get(ordinal), claims.get(ordinal))
        if member.pod and controller_uid(member.pod) != resource.uid:
            member.obstacle, member.pod = in_the_way(member.pod), None
        # An admin may bring a journal of their own, as when restoring one.
        owners = {resource.uid, None} if resource.ref.kind is Kind.NameNode else {resource.uid}
        if member.claim and controller_uid(member.claim) not in owners:
            member.obstacle, member.claim = in_the_way(member.claim), None
        member.namesakes = listed.get(name, [])
        member.listed = _find(member)
        if ordinal < resource.replicas or member.holder:
            members.append(member)
    return members


def _find(member: Member) -> MemberStatus | None:
    """The store's entry for this member. Its forerunners may still be listed under its name."""
    namesakes = member.namesakes
    live = [entry for entry in namesakes if entry.state == "live"]
    addresses = {entry["ip"] for entry in dig(member.pod, "status", "podIPs") or ()}
    here = [e for e in namesakes if e.address.rpartition(":")[0].strip("[]") in addresses]
    recorded = annotation(member.holder, names.MEMBER_ID)
    candidates = [
        *(entry for entry in here if entry.state in ("live", "draining")),
        # It may advertise another address than its pod's. A ready pod is one that is listed.
        *(live if member.ready and len(live) == 1 else ()),
        *(entry for entry in namesakes if entry.id == recorded),
        *(entry for entry in (namesakes if member.claim else here) if entry.state == "dead"),
    ]
    return candidates[0] if candidates and member.holder else None


def in_the_way(manifest: Manifest) -> str:
    if controller_uid(manifest) or is_deleting(manifest):
        return f"waiting for {Ref.to(manifest)}, which an earlier or other owner made, to go"
    return f"{Ref.to(manifest)} exists and is not the operator's: delete it, or use another name"


def one_line(text: str, limit: int = 400) -> str:
    """Another program's words, fit for a condition."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."
