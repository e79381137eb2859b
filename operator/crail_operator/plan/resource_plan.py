"""The plan for one resource, to which each pass adds in turn."""

from collections import Counter
from functools import cached_property

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref, is_deleting
from crail_operator.api.statuses import Refusal
from crail_operator.plan.actions import (
    Action,
    Blocker,
    Delete,
    DryRun,
    Notify,
    SetDraining,
    annotate,
)
from crail_operator.plan.admission import Admission
from crail_operator.plan.members import Member
from crail_operator.plan.roles.base import Role
from crail_operator.ras.fit import PlacementRequest
from crail_operator.ras.placer import Placer

_DRY_RUN_SECONDS = 5  # An older answer is still used, while a new one is asked for.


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
        self.placeholders = role.observed.placeholders_of(role.resource.ref)

        # All plans of a round share these two, so that each counts what the earlier ones decided.
        self.placer = placer
        self.drains_begun = drains_begun  # The clusters in which this round has begun a drain.

        self.actions: list[Action] = []
        self.blockers: list[Blocker] = []
        self.refusals = refusals  # By node. They are kept in the resource's status.
        self.unplaced = 0
        # By ordinal, the members that need a new node, each with what its volume asks of one.
        self.wanted_nodes: dict[int, list[Manifest]] = {}

    def block(self, reason: str, message: str) -> None:
        """Notes a reason why the resource is not Ready."""
        self.blockers.append(Blocker(reason, message))

    @cached_property
    def admission(self) -> Admission | None:
        """What the API server says to a new pod. The first use asks it, for a later round."""
        found = self.observed.admissions.get(self.template.key)
        if found is None or self.observed.now - found.at > _DRY_RUN_SECONDS:
            pod = self.template.member(0, "any", 0)
            pod["metadata"]["name"] = f"{self.resource.prefix}-dry-run"
            self.actions.append(DryRun(self.template.key, pod))
        return found

    def placement_request(
        self, pod: Manifest, siblings: Counter[str], volume_terms: list[Manifest]
    ) -> PlacementRequest:
        return PlacementRequest(
            cluster=f"{self.resource.ref.namespace}/{self.resource.cluster}",
            pod=pod,
            pack=self.resource.spec.placement.strategy == "Pack",
            max_per_node=self.resource.max_per_node,
            siblings=siblings,
            volume_terms=volume_terms,
        )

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
