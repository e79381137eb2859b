"""The questions that the planner asks of a role."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from crail.wire.status import MemberStatus
from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref, annotation, condition, dig
from crail_operator.api.resource import Resource
from crail_operator.manifests.pods import PodTemplate
from crail_operator.manifests.tokens import has_token_file
from crail_operator.plan.actions import Blocker
from crail_operator.plan.cluster import Cluster
from crail_operator.plan.members import Member, members_of
from crail_operator.plan.observed import Observed

JOIN_TIMEOUT = 15  # A running server that has not joined after this many seconds is not about to.


class SupportingObjects(NamedTuple):
    """The objects other than pods and claims that a resource should have, and should not."""

    wanted: Sequence[Manifest] = ()
    unwanted: Sequence[Ref] = ()
    blocker: Blocker | None = None
    pods_must_wait: bool = False


class Role(ABC):
    """One resource as a round sees it, with the rules of its kind.

    A role only answers questions; the passes decide on the actions. The default answers suit a
    server that joins a NameNode. A spec that cannot run raises ValueError.
    """

    placement_rank: ClassVar[int] = 1  # Among resources of one priority, the lowest goes first.
    joins_namenode: ClassVar[bool] = True
    grows_claims: ClassVar[bool] = False  # Whether a claim is resized when the spec asks for more.

    def __init__(self, resource: Resource, observed: Observed) -> None:
        self.resource = resource
        self.observed = observed
        self.cluster = Cluster.of(resource, observed)
        self.template = PodTemplate(resource, self.cluster.settings)
        self.members = members_of(
            resource,
            observed.pods_of(resource.ref),
            observed.claims_of(resource.ref) if self.template.server.claim_size else {},
            self.store_entries(),
        )

    # What it is made of.

    @staticmethod
    def supporting_refs(resource: Resource) -> list[Ref]:
        """The objects that must be read into `Observed.supporting` before it is planned."""
        return []

    def supporting_objects(self) -> SupportingObjects:
        return SupportingObjects()

    def digest_for(self, member: Member) -> str:
        """The digest that its pod has if it is up to date."""
        return self.template.digest

    def template_for(self, member: Member) -> PodTemplate:
        return self.template

    def volume_terms(self, member: Member) -> list[Manifest]:
        """The node selector terms of the member's volume, once its claim is bound."""
        return list(self.observed.volumes.get(dig(member.claim, "spec", "volumeName"), ()))

    @property
    def capacity(self) -> int:
        """How many bytes of blocks a new member would hold."""
        return 0

    def may_start(self, member: Member) -> bool:
        """For a member that has no pod, whether it is time for one."""
        return True

    def cluster_id_for_new_pod(self) -> str | None:
        """The id of the cluster that a new member belongs to, if that is certain."""
        return self.cluster.id if self.cluster.status else None

    def claim_annotations(self) -> dict[str, str]:
        return {}

    def pod_annotations(self) -> dict[str, str]:
        return {}

    # What its status says.

    @property
    def last_status(self) -> Manifest:
        return self.observed.resources[self.resource.ref].get("status") or {}

    def extra_status(self) -> Manifest:
        return {}

    def faults(self) -> list[Blocker] | None:
        """The reasons why it is Degraded, the worst first. None if its kind never is."""
        return None

    def health(self) -> Blocker:
        """What the Degraded condition says when there are no faults."""
        return Blocker("Healthy", "")

    def stake_in_failure(self, member: Member) -> str:
        """For a member that cannot start, what giving it up would cost. Its server cannot know."""
        return ""

    # Whether a member serves.

    def store_entries(self) -> Sequence[MemberStatus]:
        """The entries in the NameNode's status that may describe its members."""
        return ()

    def serves(self, member: Member) -> bool:
        return member.ready and self.cluster.status is not None

    def may_be_healthy(self, member: Member) -> bool:
        """Whether it serves, or might if the NameNode did. Such members go one at a time."""
        return self.serves(member)

    # Whether a member must go.

    def reason_to_leave_node(self, member: Member) -> str | None:
        return None

    def reason_to_replace(self, member: Member) -> str | None:
        if not member.active:
            return None
        if (tokens := self.cluster.tokens) and tokens.needs_file and not has_token_file(member.pod):
            return "a pod of 0.1.0 cannot take a change of token or of tls"
        if annotation(member.pod, names.DIGEST) == self.digest_for(member):
            return None
        may_wait = self.cluster.held or self.has_nowhere_to_put_data(member)
        return None if may_wait and self.only_operator_changed(member) else "its pod has changed"

    def has_nowhere_to_put_data(self, member: Member) -> bool:
        """If so, a change that nobody asked for waits for the pod's next replacement."""
        return False

    def only_operator_changed(self, member: Member) -> bool:
        """Whether the spec that its pod was made from would, today, give the pod that is wanted."""
        if not (text := annotation(member.pod, names.SPEC)):
            # An earlier release made the pod. If it called this spec Ready, that was the pod's.
            manifest = self.observed.resources[self.resource.ref]
            ready = condition(manifest, "Ready")
            is_current = ready.get("observedGeneration") == manifest["metadata"]["generation"]
            return bool(is_current and ready["status"] == "True")
        try:
            spec = self.resource.spec.model_validate_json(text)
            earlier = dataclasses.replace(self.resource, spec=spec)
            template = PodTemplate(earlier, self.cluster.settings)
        except ValueError:
            return False
        return template.digest == self.template.digest

    def claim_must_go(self, member: Member) -> bool:
        """Whether its claim is to be deleted along with its pod."""
        return False

    def belongs_to_former_cluster(self, member: Member) -> bool:
        """Whether it joined a cluster that has since been replaced by a new one."""
        if self.cluster.status is None or member.connected:
            return False
        return annotation(member.data_owner, names.CLUSTER_ID) not in ("", self.cluster.id)

    # Whether a member may go.

    @abstractmethod
    def may_go(self, member: Member) -> bool:
        """Whether its pod can be deleted now without losing data."""

    def reason_to_stay(self, member: Member) -> Blocker | None:
        """For a member that may not go, why no drain can change that."""
        return None

    def reason_to_hold_drain(self, member: Member) -> str | None:
        """For a member that leaves a node only by eviction, why its budget forbids that."""
        return None

    @abstractmethod
    def may_force_delete(self, member: Member) -> bool:
        """Whether to give up its pod on a lost node, where the server may still be running."""

    # What comes first, and in what order to roll.

    def image_must_wait(self, member: Member) -> bool:
        """Whether it must keep its old image until the NameNode has the new one.

        A server exits if its NameNode speaks another protocol. Restarting it too early would take
        it out of a cluster that works, and for good if the NameNode's spec pins the old image.
        """
        cluster, image = self.cluster, self.template.image
        is_operators = image == cluster.settings.image
        if cluster.status:
            return False  # The NameNode speaks the operator's protocol.
        if cluster.pinned_image not in (None, image):
            # It will never have this image. One that the member's own spec names is up to the user.
            return is_operators
        if cluster.images <= {image}:
            return False
        return member.running or (is_operators and bool(cluster.mismatch))

    def restarts_together(self) -> bool:
        """Whether its members must all be given a new image at once."""
        return False

    def roll_order(self, member: Member) -> tuple[int, ...]:
        """The sort key by which members are restarted or replaced: unready first, then highest."""
        return member.ready, -member.ordinal
