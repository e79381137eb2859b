"""The plan for one resource, to which each pass adds in turn."""

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref, dig, is_deleting
from crail_operator.api.statuses import Refusal
from crail_operator.plan.actions import Action, Blocker, Delete, Notify, SetDraining, annotate
from crail_operator.plan.members import Member
from crail_operator.plan.roles.base import Role
from crail_operator.ras.placer import Placer


class ResourcePlan:
    def __init__(
        self, role: Role, refusals: dict[str, Refusal], placer: Placer, drains_begun: set[Ref]
    ) -> None:
        self.role = role
        self.resource = role.resource
        self.observed = role.observed
        self.cluster = role.cluster
        self.template = role.template
        self.members = role.members

        # All plans of a round share these two, so that each counts what the earlier ones decided.
        self.placer = placer
        self.drains_begun = drains_begun  # The clusters in which this round has begun a drain.

        self.actions: list[Action] = []
        self.blockers: list[Blocker] = []
        self.refusals = refusals  # By node. They are kept in the resource's status.
        self.unplaced = 0

    def block(self, reason: str, message: str) -> None:
        """Notes a reason why the resource is not Ready."""
        self.blockers.append(Blocker(reason, message))

    def volume_terms(self, member: Member) -> list[Manifest]:
        """The node selector terms of the member's volume, once its claim is bound."""
        return list(self.observed.volumes.get(dig(member.claim, "spec", "volumeName"), ()))

    def drain(self, member: Member, why: str) -> None:
        if member.data_owner is None or member.entry is None:
            return
        # Annotate first. If the operator dies in between, the next one knows whose drain it is.
        if not member.leaving:
            notes: dict[str, str | None] = {names.LEAVING: why, names.MEMBER_ID: member.entry.id}
            self.actions += [
                annotate(member.data_owner, notes),
                Notify("Draining", f"draining {member.name}: {why}"),
            ]
        if member.entry.state in ("live", "dead"):
            self.actions.append(SetDraining(self.cluster.ref, member.entry.id, True))
            self.drains_begun.add(self.cluster.ref)

    def remove(
        self, member: Member, why: str, *, with_claim: bool = False, force: bool = False
    ) -> None:
        before = len(self.actions)
        # Delete the claim first. Kubernetes keeps it until its pod has gone, so if the operator
        # dies in between, the next one sees that both are to go.
        if with_claim and member.claim and not is_deleting(member.claim):
            self.actions.append(Delete(member.claim))
        if member.pod and (force or not is_deleting(member.pod)):
            self.actions.append(Delete(member.pod, force))
        if len(self.actions) > before:
            self.actions.append(Notify("Removed", f"removed {member.name}: {why}", warning=force))
        member.removed = True
