"""Backing servers. They keep no state, but one directory can have only one bucket at a time."""

from functools import cached_property
from typing import cast

from crail.wire.status import BackingStatus as Directory
from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, annotation
from crail_operator.api.resource import Resource
from crail_operator.api.specs import BackingSpec
from crail_operator.manifests.supporting import digest
from crail_operator.plan import backings
from crail_operator.plan.actions import Blocker
from crail_operator.plan.members import Member
from crail_operator.plan.messages import one_line
from crail_operator.plan.roles.base import SupportingObjects
from crail_operator.plan.roles.stateless import StatelessRole


class BackingRole(StatelessRole):
    @property
    def spec(self) -> BackingSpec:
        return cast(BackingSpec, self.resource.spec)

    # What it is made of.

    @staticmethod
    def supporting_refs(resource: Resource) -> list[Ref]:
        secret = cast(BackingSpec, resource.spec).secret_ref
        return [resource.sibling(Kind.Secret, secret.name)] if secret else []

    def supporting_objects(self) -> SupportingObjects:
        return SupportingObjects(blocker=self._obstacle or self._trouble())

    def may_start(self, member: Member) -> bool:
        return self._obstacle is None

    def pod_annotations(self) -> dict[str, str]:
        return {names.SECRET_DIGEST: self._secret_digest} if self._secret_digest else {}

    # What its status says.

    def extra_status(self) -> Manifest:
        return self._figures

    def faults(self) -> list[Blocker]:
        return backings.backing_faults(self._figures, self._directory)

    def health(self) -> Blocker:
        if not self._figures:
            return Blocker("Starting", "the directory is not backed yet")
        return Blocker("Healthy", "no file is in conflict, and no object is left out")

    # Whether a member must go, and whether it may.

    def may_be_healthy(self, member: Member) -> bool:
        # No new server can start beside one of another target, so those all go at once.
        return super().may_be_healthy(member) and not _has_other_target(member.pod, self.spec)

    def reason_to_replace(self, member: Member) -> str | None:
        if self._lacks_secret or self._rival:
            return None  # It can go on as it is, and no new pod could start.
        has_old_keys = annotation(member.pod, names.SECRET_DIGEST) != self._secret_digest
        own = "its Secret has changed" if member.active and has_old_keys else None
        return super().reason_to_replace(member) or own

    def may_go(self, member: Member) -> bool:
        return self.reason_to_stay(member) is None

    def reason_to_stay(self, member: Member) -> Blocker | None:
        """A server finishes its write-back if its successor would not."""
        old, has_successor = _spec_of(member.pod), member.ordinal < self.resource.replicas
        if not (old and old.write_back and member.running and has_successor):
            return None
        if self.spec.write_back and not _has_other_target(member.pod, self.spec):
            return None
        if self.cluster.exists and self.cluster.status is None:
            return Blocker("NameNodeNotReady", f"it may have dirty files: {self.cluster.problem}")
        directory = backings.directory_of(old, self.cluster)
        if directory and backings.is_owed_files(directory):
            advice = "; resolve the conflicts among them" if directory.conflicts else ""
            return Blocker("WritingBack", backings.describe_debt(directory) + advice)
        return None

    @cached_property
    def _directory(self) -> Directory | None:
        return backings.directory_of(self.spec, self.cluster)

    @cached_property
    def _figures(self) -> Manifest:
        if self.cluster.status is None:
            return backings.last_figures(self.last_status)
        if self._directory is None:
            return {}
        return backings.backing_figures(self._directory, self.last_status, self.observed.now)

    @cached_property
    def _secret_digest(self) -> str:
        for ref in self.supporting_refs(self.resource):
            if secret := self.observed.supporting.get(ref):
                # Only the Secret's readers know its uid, so nobody else can try guesses on this.
                return digest([secret["metadata"]["uid"], secret.get("data")])
        return ""

    @property
    def _lacks_secret(self) -> bool:
        return self.spec.secret_ref is not None and not self._secret_digest

    @cached_property
    def _obstacle(self) -> Blocker | None:
        """Why no server may start."""
        if self.spec.secret_ref and self._lacks_secret:
            return Blocker("NoSecret", f"secretRef: no Secret {self.spec.secret_ref.name} is here")
        if self._rival:
            return self._rival
        for directory in backings.left_behind(self.cluster, self.observed):
            if not _overlap(directory.path, self.spec.path):
                continue
            if backings.is_owed_files(directory) and not directory.servers:
                return Blocker("PathInUse", backings.describe_abandoned(directory))
            return Blocker("Updating", one_line(f"{directory.path} is yet to be detached"))
        return None

    @cached_property
    def _rival(self) -> Blocker | None:
        """Of Backings that overlap, one that already runs keeps its place, or else the oldest."""

        def rank(entry: tuple[Manifest, BackingSpec]) -> tuple[bool, str, str]:
            manifest, spec = entry
            pods = self.observed.pods_of(Ref.to(manifest)).values()
            is_idle = all(_has_other_target(pod, spec) for pod in pods)
            return is_idle, manifest["metadata"]["creationTimestamp"], manifest["metadata"]["name"]

        winners: dict[str, Ref] = {}
        for manifest, spec in sorted(backings.backings_of(self.cluster, self.observed), key=rank):
            taken = next((path for path in winners if _overlap(path, spec.path)), None)
            if taken is None:
                winners[spec.path] = Ref.to(manifest)
            elif Ref.to(manifest) == self.resource.ref:
                cause = (
                    f"{winners[taken]} backs {taken}, and no backed directory may lie in another"
                )
                return Blocker("Overlaps", one_line(f"{cause}: give one of them another path"))
        return None

    def _trouble(self) -> Blocker | None:
        if self._directory and self._directory.error and self.resource.replicas:
            return Blocker("BucketError", one_line(self._directory.error, 800))
        return None


def _spec_of(pod: Manifest | None) -> BackingSpec | None:
    """The spec that a pod was made from."""
    try:
        return BackingSpec.model_validate_json(annotation(pod, names.SPEC))
    except ValueError:
        return None


def _has_other_target(pod: Manifest | None, spec: BackingSpec) -> bool:
    old = _spec_of(pod)
    return old is not None and (old.path, old.url) != (spec.path, spec.url)


def _overlap(one: str, other: str) -> bool:
    shorter, longer = sorted((f"{path.rstrip('/')}/" for path in (one, other)), key=len)
    return longer.startswith(shorter)
