"""DataNodes. A pod may hold the only copy of a block, so it stays until proven empty."""

import dataclasses
from collections.abc import Sequence
from typing import cast

from crail.wire.status import MemberStatus
from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, annotation, dig, is_deleting, parse_time
from crail_operator.api.resource import Resource
from crail_operator.api.specs import DataNodeSpec
from crail_operator.manifests import supporting
from crail_operator.manifests.pods import PodTemplate
from crail_operator.plan.health import space_figures
from crail_operator.plan.members import Member
from crail_operator.plan.roles.base import JOIN_TIMEOUT, Role, SupportingObjects
from crail_operator.plan.room import shortfall
from crail_operator.ras.fit import matches


class DataNodeRole(Role):
    @property
    def spec(self) -> DataNodeSpec:
        return cast(DataNodeSpec, self.resource.spec)

    @staticmethod
    def supporting_refs(resource: Resource) -> list[Ref]:
        return [resource.sibling(Kind.PodDisruptionBudget, resource.prefix)]

    def supporting_objects(self) -> SupportingObjects:
        # The budget allows no eviction. A drained pod is let out of it by a label.
        pods = sum(member.pod is not None for member in self.members)
        budget = supporting.budget(self.resource, max(pods, self.resource.replicas))
        return SupportingObjects([budget])

    def template_for(self, member: Member) -> PodTemplate:
        if not (capacity := self._old_capacity(member)):
            return self.template
        # The arena on its claim must be served once more at its old size, to be drained.
        spec = self.spec.model_copy(update={"capacity": capacity})
        return PodTemplate(dataclasses.replace(self.resource, spec=spec), self.cluster.settings)

    @property
    def capacity(self) -> int:
        return self.spec.capacity

    def claim_annotations(self) -> dict[str, str]:
        return {names.CAPACITY: str(self.spec.capacity)}

    def extra_status(self) -> Manifest:
        entries = [member.entry for member in self.members if member.entry]
        known = entries if self.cluster.status else None
        return space_figures(known, self.last_status, self.observed.now)

    def stake_in_failure(self, member: Member) -> str:
        if not (self.cluster.status and member.entry and member.entry.shown_state == "dead"):
            return ""
        if self.cluster.status.missing:
            holder = "claim" if member.claim else "pod"
            return f"it may hold the only copy of some blocks, so keep its {holder}"
        return "each of its blocks has a copy elsewhere"

    def store_entries(self) -> Sequence[MemberStatus]:
        return self.cluster.status.datanodes if self.cluster.status else ()

    def serves(self, member: Member) -> bool:
        return member.ready and member.entry is not None and member.entry.state == "live"

    def reason_to_leave_node(self, member: Member) -> str | None:
        node = self.observed.nodes.get(member.node)
        if node and node.cordoned:
            return f"{member.node} is {'being removed' if node.being_removed else 'cordoned'}"
        return f"{member.node} is dead" if self.observed.node_is_lost(member.node) else None

    def reason_to_replace(self, member: Member) -> str | None:
        if self.claim_must_go(member):
            return "it needs a new claim"
        return super().reason_to_replace(member)

    def has_nowhere_to_put_data(self, member: Member) -> bool:
        if member.entry is None or member.leaving:
            return False
        return bool(shortfall(self.cluster, self.observed, member.entry))

    def claim_must_go(self, member: Member) -> bool:
        if not self.cluster.exists and self.resource.retains_data:
            return False  # Nobody can say that it is empty.
        return member.claim is not None and (
            member.ordinal >= self.resource.replicas
            or is_deleting(member.claim)
            or self._old_capacity(member) is not None
            or (member.leaving and self._volume_is_stranded(member))
        )

    def may_go(self, member: Member) -> bool:
        if not self.cluster.exists and not self._journal_is_left():
            return True
        if member.entry:
            return member.entry.state == "drained"
        # We found no entry for it. It may go only if it cannot have joined, nor be about to.
        if member.ready or any(e.used and e.state != "dead" for e in member.same_name_entries):
            return False
        if self.cluster.status is None:
            # It may have taken blocks while no operator ran to note its id.
            if self.claim_must_go(member) and dig(member.claim, "status", "phase") == "Bound":
                return False
            return not (annotation(member.data_owner, names.MEMBER_ID) or member.has_run)
        started = member.container("state", "running", "startedAt")
        since = parse_time(started or dig(member.pod, "metadata", "creationTimestamp"))
        waited = self.observed.now - max(since, self.cluster.up_since)
        return not member.scheduled or waited > JOIN_TIMEOUT

    def may_force_delete(self, member: Member) -> bool:
        if not member.active or self.may_go(member):
            return True
        if member.connected or self.cluster.status is None:
            return False  # It can still be drained, or the NameNode may yet say so.
        if member.claim is None and self.cluster.status.missing and self.cluster.replication != 1:
            # Its node may only be cut off, and would wipe the last copies when it came back.
            # With `replication: 1`, the loss of a node was accepted.
            return False
        # Every member looks dead for a moment when it or the NameNode reconnects.
        now, grace = self.observed.now, self.observed.settings.dead_node_grace
        silent_since = parse_time(annotation(member.pod, names.SILENT_SINCE)) or now
        return now - silent_since > grace and now - self.cluster.up_since > max(grace, JOIN_TIMEOUT)

    def _journal_is_left(self) -> bool:
        """Whether applying the NameNode again could bring its cluster back."""
        namenode = self.cluster.ref
        return bool(self.observed.claims_of(namenode) or self.observed.pods_of(namenode))

    def _volume_is_stranded(self, member: Member) -> bool:
        """Whether every node that could reach its volume is gone, or is being removed."""
        terms = self.volume_terms(member)
        lasting = (node for node in self.observed.nodes.values() if not node.being_removed)
        return bool(terms) and not any(matches(terms, node) for node in lasting)

    def _old_capacity(self, member: Member) -> int | None:
        """The capacity of the arena on the member's claim, if the spec now asks for another."""
        capacity = annotation(member.claim, names.CAPACITY)
        if capacity.isdecimal() and int(capacity) != self.spec.capacity:
            return int(capacity)
        return None
