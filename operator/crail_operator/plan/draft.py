"""The plan for one resource, while it is being written."""

from dataclasses import dataclass, field

from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, annotation, dig, is_deleting
from crail_operator.api.resource import Resource
from crail_operator.api.statuses import Refusal
from crail_operator.manifests.pods import PodTemplate
from crail_operator.plan.actions import Action, Delete, Hold, Notify, SetDraining, annotate
from crail_operator.plan.members import Cluster, Member
from crail_operator.plan.observed import Observed


@dataclass
class Draft:
    resource: Resource
    seen: Observed
    cluster: Cluster
    template: PodTemplate
    members: list[Member]
    refusals: dict[str, Refusal]
    drains_begun: set[Ref]  # The clusters in which this round has begun one.
    actions: list[Action] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    unplaced: int = 0

    @property
    def kind(self) -> Kind:
        return self.resource.ref.kind

    def hold(self, reason: str, message: str) -> None:
        self.holds.append(Hold(reason, message))

    def serves(self, member: Member) -> bool:
        if self.kind is Kind.DataNode:
            return member.ready and member.listed is not None and member.listed.state == "live"
        return member.ready and self.cluster.store is not None

    def volume_terms(self, member: Member) -> list[Manifest]:
        """The nodes that can reach the member's volume, once its claim is bound."""
        return list(self.seen.volumes.get(dig(member.claim, "spec", "volumeName"), ()))

    def drain(self, member: Member, why: str) -> None:
        if member.holder is None or member.listed is None:
            return
        # The mark goes first, so that an operator that dies here can still undo the drain.
        if not annotation(member.holder, names.LEAVING):
            notes: dict[str, str | None] = {names.LEAVING: why, names.MEMBER_ID: member.listed.id}
            self.actions += [
                annotate(member.holder, notes),
                Notify("Draining", f"draining {member.name}: {why}"),
            ]
        if member.listed.state in ("live", "dead"):
            self.actions.append(SetDraining(self.cluster.ref, member.listed.id, True))
            self.drains_begun.add(self.cluster.ref)

    def remove(
        self, member: Member, why: str, *, with_claim: bool = False, force: bool = False
    ) -> None:
        before = len(self.actions)
        # The claim first: it outlasts its pod, and tells the next round that both are to go.
        if with_claim and member.claim and not is_deleting(member.claim):
            self.actions.append(Delete(member.claim))
        if member.pod and (force or not is_deleting(member.pod)):
            self.actions.append(Delete(member.pod, force))
        if len(self.actions) > before:
            self.actions.append(Notify("Removed", f"removed {member.name}: {why}", warning=force))
        member.removed = True
