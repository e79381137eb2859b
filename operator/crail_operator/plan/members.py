"""A resource's members. Each joins what Kubernetes knows of it to what the NameNode knows.

A member keeps its name when its pod is replaced, and the NameNode lists the earlier DataNodes of
that name for a while. Taking a drained predecessor's entry for the member's own would let a pod go
that holds data, so entries are matched by address and recorded id as well as by name.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from crail.wire.status import MemberStatus
from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import annotation, controller_uid, dig, is_deleting
from crail_operator.api.resource import Resource
from crail_operator.manifests.tokens import has_token_file
from crail_operator.plan.messages import describe_name_conflict
from crail_operator.plan.pods import container_status, is_ready
from crail_operator.ras.info import node_of


@dataclass
class Member:
    ordinal: int
    name: str
    pod: Manifest | None
    claim: Manifest | None
    name_conflict: str = ""  # Set if a pod or claim of another owner or cluster has its name.
    entry: MemberStatus | None = None  # Its entry in the NameNode's status.
    same_name_entries: list[MemberStatus] = field(default_factory=list)  # With its predecessors'.
    removed: bool = False  # Whether an earlier pass of this round has removed it.
    is_new_extra: bool = False  # Whether an earlier pass has added it, to make room for a drain.

    @property
    def data_owner(self) -> Manifest | None:
        """The object that lasts as long as the member's data. Notes on that data go here."""
        return self.claim or self.pod

    @property
    def active(self) -> bool:
        """Whether it has a pod that is not being deleted."""
        return self.pod is not None and not self.removed and not is_deleting(self.pod)

    @property
    def ready(self) -> bool:
        return self.active and is_ready(self.pod)

    @property
    def node(self) -> str:
        return node_of(self.pod) if self.pod else ""

    @property
    def scheduled(self) -> bool:
        return bool(dig(self.pod, "spec", "nodeName"))

    @property
    def running(self) -> bool:
        return bool(self.container("state", "running"))

    @property
    def has_run(self) -> bool:
        return bool(self.container("containerID") or self.container("lastState"))

    @property
    def connected(self) -> bool:
        return self.entry is not None and self.entry.state in ("live", "draining")

    @property
    def leaving(self) -> bool:
        """Whether the operator, and not an admin, has begun to drain it."""
        return bool(annotation(self.data_owner, names.LEAVING))

    def container(self, *path: str) -> Any:
        """A field of the status of the server's container, or None."""
        return dig(container_status(self.pod), *path)


def members_of(
    resource: Resource,
    pods: dict[int, Manifest],
    claims: dict[int, Manifest],
    entries: Iterable[MemberStatus],
) -> list[Member]:
    """The members that are wanted or that exist, by ordinal."""
    by_name: dict[str, list[MemberStatus]] = {}
    for entry in entries:
        by_name.setdefault(entry.name, []).append(entry)

    members = []
    for ordinal in sorted({*range(resource.replicas), *pods, *claims}):
        name = resource.member_name(ordinal)
        member = Member(ordinal, name, pods.get(ordinal), claims.get(ordinal))
        if member.pod and not resource.owns(member.pod):
            member.name_conflict, member.pod = describe_name_conflict(member.pod), None
        if member.claim and not resource.owns(member.claim) and not _runs_on_claim(member):
            member.name_conflict, member.claim = _describe_claim(member.claim, resource), None
        member.same_name_entries = by_name.get(name, [])
        member.entry = _own_entry(member)
        if ordinal < resource.replicas or member.data_owner:
            members.append(member)
    return members


def _runs_on_claim(member: Member) -> bool:
    """0.1.0 ran a NameNode on any unowned claim with its name. An upgrade must keep that one."""
    is_old = member.pod is not None and not has_token_file(member.pod)
    return is_old and member.claim is not None and not controller_uid(member.claim)


def _describe_claim(claim: Manifest, resource: Resource) -> str:
    conflict = describe_name_conflict(claim)
    if controller_uid(claim) or is_deleting(claim):
        return conflict
    labels = " ".join(f"{key}={value}" for key, value in resource.labels.items())
    command = f"kubectl label --overwrite pvc {claim['metadata']['name']} {labels}"
    return f"{conflict}, or hand the claim over with `{command}`"


def _own_entry(member: Member) -> MemberStatus | None:
    """Picks the member's entry from those with its name, by the strongest evidence first."""
    entries = member.same_name_entries
    live = [entry for entry in entries if entry.state == "live"]
    addresses = {entry["ip"] for entry in dig(member.pod, "status", "podIPs") or ()}
    at_address = [e for e in entries if e.address.rpartition(":")[0].strip("[]") in addresses]
    recorded_id = annotation(member.data_owner, names.MEMBER_ID)
    candidates = [
        *(entry for entry in at_address if entry.state in ("live", "draining")),
        # It may advertise an address other than its pod's, but a ready pod has surely joined.
        *(live if member.ready and len(live) == 1 else ()),
        *(entry for entry in entries if entry.id == recorded_id),
        *(entry for entry in (entries if member.claim else at_address) if entry.state == "dead"),
    ]
    return candidates[0] if candidates and member.data_owner else None
