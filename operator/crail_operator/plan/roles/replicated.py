"""NameNodes that share a Lease, of which one leads and the others stand by.

The members choose their leader themselves, and one that is told to stop hands over first. So the
operator only decides which pod may go, and when a journal may be given up. A cluster that has had
standbys keeps its Lease with one replica too, since only the Lease says which journal is complete.
"""

import contextlib
import dataclasses
from functools import cached_property

from crail.wire.leadership import Record
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, annotation, dig, is_deleting
from crail_operator.api.resource import Resource
from crail_operator.api.specs import NameNodeSpec
from crail_operator.manifests import failover
from crail_operator.plan.actions import Blocker
from crail_operator.plan.members import Member
from crail_operator.plan.observed import Observed
from crail_operator.plan.pods import is_ready
from crail_operator.plan.roles.base import SupportingObjects
from crail_operator.plan.roles.namenode import NameNodeRole

_IN_SYNC = "leader", "standby"


def is_replicated(resource: Resource, observed: Observed) -> bool:
    """Whether it is a NameNode that has standbys, is to have them, or has had them."""
    if not isinstance(resource.spec, NameNodeSpec) or resource.spec.storage.ephemeral:
        return False
    pods, claims = observed.pods_of(resource.ref).values(), observed.claims_of(resource.ref)
    return (
        resource.replicas > 1
        or bool(_record_text(resource, observed))
        or any(ordinal > 0 and resource.owns(claim) for ordinal, claim in claims.items())
        or any(failover.has_arbiter(pod) and is_ready(pod) for pod in pods)
    )


def _record_text(resource: Resource, observed: Observed) -> str:
    lease = observed.supporting.get(resource.sibling(Kind.Lease, resource.prefix))
    return annotation(lease, names.RECORD)


class ReplicatedNameNodeRole(NameNodeRole):
    def __init__(self, resource: Resource, observed: Observed) -> None:
        super().__init__(dataclasses.replace(resource, has_arbiter=True), observed)
        if dig(self.template.pod, "spec", "automountServiceAccountToken") is False:
            cause = "NameNodes with standbys need a token for their Lease"
            raise ValueError(f"{cause}: take automountServiceAccountToken out of podTemplate")
        entries = self.cluster.status.namenodes if self.cluster.status else ()
        # What the leader says of each member, by name.
        self.roles = {entry.name: entry.role for entry in entries}

    @cached_property
    def recorded_in_sync(self) -> list[str]:
        """The members that the Lease shows in sync, as of some seconds ago. Empty if unknown."""
        with contextlib.suppress(ValueError):
            record = Record.from_json(_record_text(self.resource, self.observed))
            return sorted(record.member(each).name for each in record.in_sync)
        return []

    # What it is made of.

    def supporting_objects(self) -> SupportingObjects:
        objects, resource = super().supporting_objects(), self.resource
        lease = failover.lease(resource)
        is_new = self.cluster.id is None and not any(m.data_owner for m in self.members)
        if is_new and _record_text(resource, self.observed):
            # It was kept with an earlier cluster's claims, and those have since been deleted.
            return objects._replace(
                unwanted=[*objects.unwanted, Ref.to(lease)], pods_must_wait=True
            )
        if Ref.to(lease) not in self.observed.supporting:
            # The rights are looked up only along with the Lease, so they wait for the next round.
            return objects._replace(wanted=[*objects.wanted, lease], pods_must_wait=True)
        pods = [self.template.pod, *(m.pod for m in self.members if failover.has_arbiter(m.pod))]
        accounts = {dig(pod, "spec", "serviceAccountName") or "default" for pod in pods}
        wanted = [*objects.wanted, lease, *failover.rights(resource, accounts)]
        return objects._replace(wanted=wanted)

    def pods_to_keep(self) -> int:
        """A budget counts ready pods, and a pod stays ready for a while after its node dies.

        So it allows an eviction only once a drain has begun, and the leader vouches for the others.
        """
        if self.resource.replicas == 1:
            return super().pods_to_keep()
        pods = max(self.resource.replicas, sum(member.active for member in self.members))
        return pods - any(self._is_cordoned(m) and self._others_serve(m) for m in self.members)

    def may_start(self, member: Member) -> bool:
        if any(map(self._runs_alone, self.members)):
            return False
        if member.claim:
            return True
        # The others wait for the first. An empty journal with no id would found a second cluster,
        # and until the Lease is in use, `replicas` can be put back to go on without it.
        is_first = member is self.members[0] and not any(m.data_owner for m in self.members)
        return is_first or bool(self.cluster.id and (self.cluster.status or self.recorded_in_sync))

    # What its status says.

    def leader(self) -> str | None:
        if any(map(self._runs_alone, self.members)):
            return super().leader()
        return next((name for name, role in self.roles.items() if role == "leader"), None)

    def in_sync(self) -> int:
        return sum(role in _IN_SYNC for role in self.roles.values())

    def faults(self) -> list[Blocker]:
        count = self.in_sync() if self.cluster.status else sum(m.ready for m in self.members)
        if self.resource.replicas == 1 or self.cluster.id is None or count > 1:
            return super().faults()
        cause = "no standby is in sync, so none can take over; the Ready condition says why"
        return [*super().faults(), Blocker("NoStandby", cause)]

    # Whether a member serves.

    def serves(self, member: Member) -> bool:
        is_in_sync = self._runs_alone(member) or self.roles.get(member.name) in _IN_SYNC
        return super().serves(member) and is_in_sync

    def may_be_healthy(self, member: Member) -> bool:
        # No standby can join one that runs alone, so there is none to wait for.
        return member.ready and not self._runs_alone(member)

    # Whether a member must go, and whether it may.

    def reason_to_replace(self, member: Member) -> str | None:
        if member.active and self._runs_alone(member):
            # A server of an earlier release would not start with an arbiter.
            may_be_old = member.ready or self.cluster.held or self.cluster.pinned_image
            is_current = self.cluster.status or not may_be_old
            return "it needs the Lease, to have standbys" if is_current else None
        if member.active and is_deleting(member.claim):
            return "its claim is being deleted"
        return super().reason_to_replace(member)

    def claim_must_go(self, member: Member) -> bool:
        return is_deleting(member.claim) or (self._is_surplus(member) and self.is_behind(member))

    def may_go(self, member: Member) -> bool:
        if not self._is_surplus(member) and not is_deleting(member.claim):
            return True  # Its journal stays.
        kept = (m for m in self.members if not self._is_surplus(m) and not is_deleting(m.claim))
        return any(map(self.serves, kept))

    def reason_to_stay(self, member: Member) -> Blocker | None:
        return Blocker("Updating", "no member that stays is in sync yet")

    def has_nowhere_to_put_data(self, member: Member) -> bool:
        return False

    def reason_to_hold_drain(self, member: Member) -> str | None:
        if self.resource.replicas == 1:
            return super().reason_to_hold_drain(member)
        if member.ready and not self._others_serve(member):
            return "it waits until the other NameNodes are in sync"
        return None

    def may_force_delete(self, member: Member) -> bool:
        return self.claim_must_go(member)  # No other pod will then open its journal.

    def is_behind(self, member: Member) -> bool:
        """Whether the leader and the Lease agree that the cluster goes on without its journal."""
        return (
            self.leader() in self.recorded_in_sync
            and member.name not in self.recorded_in_sync
            and self.roles.get(member.name) not in _IN_SYNC
        )

    # In what order to roll.

    def image_must_wait(self, member: Member) -> bool:
        if not member.ready or self.restarts_together() or self._runs_alone(member):
            return False
        return not all(other.ready for other in self.members if not self._is_surplus(other))

    def restarts_together(self) -> bool:
        return bool(self.cluster.mismatch)  # A standby with the new protocol could never join.

    def roll_order(self, member: Member) -> tuple[int, ...]:
        """The leader goes last, so that the lead moves only once."""
        return member.ready, member.name == self.leader(), -member.ordinal

    def _is_cordoned(self, member: Member) -> bool:
        node = self.observed.nodes.get(member.node)
        return member.active and node is not None and node.cordoned

    def _others_serve(self, member: Member) -> bool:
        serving = sum(self.serves(other) for other in self.members if other is not member)
        return serving >= self.resource.replicas - 1

    def _is_surplus(self, member: Member) -> bool:
        return member.ordinal >= self.resource.replicas

    @staticmethod
    def _runs_alone(member: Member) -> bool:
        return member.pod is not None and not failover.has_arbiter(member.pod)
