"""NameNodes. The resource stands for the cluster, so it also owns the token and the Service."""

import hashlib
from functools import cached_property
from typing import cast

from crail.wire.tokens import is_short
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, format_time, is_deleting
from crail_operator.api.resource import Resource, component_of
from crail_operator.api.specs import NameNodeSpec
from crail_operator.api.statuses import NameNodeStatus
from crail_operator.manifests import failover, supporting
from crail_operator.manifests.tokens import has_token_file
from crail_operator.plan.actions import Blocker
from crail_operator.plan.backings import abandoned_faults
from crail_operator.plan.cluster import current_token
from crail_operator.plan.health import store_faults, store_figures
from crail_operator.plan.members import Member
from crail_operator.plan.roles.base import Role, SupportingObjects
from crail_operator.plan.tokens import SHORT_TOKEN, TokenPlan, plan_tokens
from crail_operator.ras.fit import matches


class NameNodeRole(Role):
    placement_rank = 0
    joins_namenode = False
    grows_claims = True

    @property
    def spec(self) -> NameNodeSpec:
        return cast(NameNodeSpec, self.resource.spec)

    @staticmethod
    def supporting_refs(resource: Resource) -> list[Ref]:
        secrets = supporting.token_secret_refs(resource.ref)
        secrets.append(supporting.server_secret_ref(resource.ref))
        if key := cast(NameNodeSpec, resource.spec).token_secret_ref:
            secrets.append(resource.sibling(Kind.Secret, key.name))
        kinds = Kind.PodDisruptionBudget, Kind.Service, Kind.NetworkPolicy, Kind.Lease
        return [
            *(resource.sibling(kind, resource.prefix) for kind in kinds),
            *secrets,
        ]

    def supporting_objects(self) -> SupportingObjects:
        resource, settings, blocker = self.resource, self.observed.settings, None
        if (key := self.spec.token_secret_ref) and not self._users_token:
            missing = f"tokenSecretRef: no Secret {key.name} with a key {key.key} is here"
            blocker = Blocker("NoToken", missing)
        elif is_short(self._users_token or self._wanted_token):
            blocker = SHORT_TOKEN
        if self._token_plan is None:
            return SupportingObjects(blocker=blocker, pods_must_wait=True)
        tokens = self._token_plan.tokens
        blocker = blocker or self._token_plan.blocker or self._tls_blocker()
        wanted = [
            tokens.secret(resource),  # First, since a pod starts as soon as the next is there.
            *supporting.token_secrets(resource, settings, tokens.current),
            supporting.service(resource),
            supporting.budget(resource, self.pods_to_keep()),
        ]
        if policy := self.spec.network_policy:
            wanted.append(supporting.network_policy(resource, policy, settings))
        unwanted = [] if policy else [resource.sibling(Kind.NetworkPolicy, resource.prefix)]
        return SupportingObjects(wanted, unwanted, blocker)

    def pods_to_keep(self) -> int:
        """How many ready pods must be left after an eviction."""
        return sum(map(self._must_not_be_evicted, self.members))

    def digest_for(self, member: Member) -> str:
        if has_token_file(member.pod):
            return self.template.digest
        return self.template.digest_with(self._current_token)

    def cluster_id_for_new_pod(self) -> str | None:
        # With the id, the server refuses to start on any other journal, an empty one included.
        return None if self.spec.storage.ephemeral else self.cluster.id

    def extra_status(self) -> Manifest:
        url = supporting.cluster_url(self.resource, self.observed.settings)
        retired = self._token_plan.tokens.retired if self._token_plan else {}
        ends = [since + self.spec.token_grace_seconds for since in retired.values()]
        status = NameNodeStatus(
            url=url,
            cluster_id=self.cluster.id,
            leader=self.leader(),
            in_sync=self.in_sync(),
            old_token_until=format_time(max(ends)) if ends else None,
        )
        return status.manifest() | self._figures

    def leader(self) -> str | None:
        return next((member.name for member in self.members if self.serves(member)), None)

    def in_sync(self) -> int:
        return sum(map(self.serves, self.members))

    def faults(self) -> list[Blocker]:
        of_blocks = store_faults(self._figures, self.cluster.status)
        return of_blocks + abandoned_faults(self.cluster, self.observed)

    def health(self) -> Blocker:
        if "missingBlocks" not in self._figures:
            return Blocker("Starting", "the NameNode has not answered yet")
        return Blocker("Healthy", "blocks missing: 0, short of copies: 0")

    def reason_to_replace(self, member: Member) -> str | None:
        reason = super().reason_to_replace(member)
        if not reason and member.active and self.cluster.journal_lost:
            # Only a cluster's first pod lacks the id. Its replacement has it, and will not start.
            return "it started on an empty journal"
        return reason

    def has_nowhere_to_put_data(self, member: Member) -> bool:
        # Even with no files just now, it has directories, splits and open writes to lose.
        return self._journal_goes_with_pod(member)

    def only_operator_changed(self, member: Member) -> bool:
        if failover.has_arbiter(member.pod) != self.resource.has_arbiter:
            return False  # That comes of a change to `replicas`.
        # A short token is given up at once, so a pod that knows no other must go too.
        return not self.cluster.has_short_token and super().only_operator_changed(member)

    def belongs_to_former_cluster(self, member: Member) -> bool:
        return False

    def may_go(self, member: Member) -> bool:
        empty = not self.cluster.status.files if self.cluster.status else not member.has_run
        return empty or not self._journal_goes_with_pod(member)

    def reason_to_stay(self, member: Member) -> Blocker | None:
        cause = "journal is ephemeral" if self.spec.storage.ephemeral else "claim is being deleted"
        remedy = "undo the change, or copy them to a new cluster with `crail sync`"
        return Blocker("Ephemeral", f"its {cause}, so all files would go with it: {remedy}")

    def reason_to_hold_drain(self, member: Member) -> str | None:
        if not self.may_go(member) and (stay := self.reason_to_stay(member)):
            return stay.message
        if member.pod and (terms := self.volume_terms(member)):
            others = (node for node in self.observed.nodes.values() if node.name != member.node)
            usable = (node for node in others if not node.cordoned and node.dead_since is None)
            if not any(matches(terms, node) for node in usable):
                return (
                    "no other node can reach its volume, so the cluster would be down until that"
                    " node is back, with its files kept"
                )
        if self.reason_to_replace(member):
            return "its changed pod is not yet known to be admitted and to fit"
        return None

    def may_force_delete(self, member: Member) -> bool:
        return False  # Two NameNodes on one journal would ruin it.

    def image_must_wait(self, member: Member) -> bool:
        return False

    def _journal_goes_with_pod(self, member: Member) -> bool:
        # Kubernetes keeps a deleted claim only for as long as a pod uses it.
        return self.spec.storage.ephemeral or is_deleting(member.claim)

    def _must_not_be_evicted(self, member: Member) -> bool:
        # DataNodes on its node need the NameNode for their own drains, so it leaves after them.
        datanode_hosts = self.observed.hosts_of(self.resource.ref, component_of(Kind.DataNode))
        return member.node in datanode_hosts or bool(self.reason_to_hold_drain(member))

    @cached_property
    def _figures(self) -> Manifest:
        return store_figures(self.cluster.status, self.last_status, self.observed.now)

    @cached_property
    def _users_token(self) -> str:
        """The token that `tokenSecretRef` names, or "" if there is none."""
        if not (key := self.spec.token_secret_ref):
            return ""
        secret = self.observed.supporting.get(self.resource.sibling(Kind.Secret, key.name))
        return supporting.secret_text(secret, key.key)

    @cached_property
    def _wanted_token(self) -> str:
        """The token to move to, or "" if the user's Secret has never held one that will do."""
        current = current_token(self.resource.ref, self.observed)
        if self.spec.token_secret_ref:
            return current if is_short(self._users_token) else self._users_token
        if self.cluster.tokens and is_short(current):
            return self.cluster.tokens.current  # The client Secret was changed by hand, or lost.
        seed = f"{self.observed.entropy}{self.resource.uid}"
        return current or hashlib.sha256(seed.encode()).hexdigest()

    @cached_property
    def _token_plan(self) -> TokenPlan | None:
        if is_short(self._wanted_token):
            return None
        return plan_tokens(self.resource.ref, self.spec, self._wanted_token, self.observed)

    @property
    def _current_token(self) -> str:
        """As of the end of this round."""
        return self._token_plan.tokens.current if self._token_plan else self._wanted_token

    def _tls_blocker(self) -> Blocker | None:
        status = self.cluster.status
        if status is None or self.spec.tls != bool(status.without_tls):
            return None
        who = status.without_tls[0] if self.spec.tls else "the NameNode"
        return Blocker("Updating", f"{who} has yet to turn TLS {'on' if self.spec.tls else 'off'}")
