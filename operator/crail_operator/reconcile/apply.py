"""Carries out a plan's actions."""

import contextlib
import logging
import time

from crail_operator.api.names import GROUP, OPERATOR, Kind, Manifest
from crail_operator.api.objects import Ref, format_time, is_deleting
from crail_operator.kube.cache import InformerCache
from crail_operator.kube.client import Kube, KubeError
from crail_operator.plan.actions import (
    Action,
    Adopt,
    Create,
    Delete,
    Detach,
    DryRun,
    ExpectRestart,
    ForgetNameNode,
    Notify,
    Patch,
    SetDraining,
    SetStatus,
    Write,
)
from crail_operator.plan.messages import one_line
from crail_operator.plan.observed import Observed
from crail_operator.reconcile.admission import create_pod
from crail_operator.reconcile.dryruns import DryRuns
from crail_operator.reconcile.servers import admin_for

_LONGEST_NOTE = 1024  # In bytes; the API server's limit.
_LONGEST_STEM = 230  # A pod's name may be as long as an Event's, which also needs a time.

log = logging.getLogger(__name__)


class OutOfDateError(Exception):
    """The plan was made from an object that has since changed, so it must be made again."""


class Applier:
    def __init__(self, kube: Kube, cache: InformerCache, identity: str) -> None:
        self._kube = kube
        self._cache = cache
        self._identity = identity
        self.dry_runs = DryRuns(kube)

    def apply(self, action: Action, subject: Manifest, observed: Observed) -> None:
        """Raises OSError if the action fails."""
        if isinstance(action, Notify):
            self._notify(subject, action)
        elif isinstance(action, DryRun):
            self.dry_runs.run(*action)
        elif isinstance(action, ForgetNameNode):
            # The next round tries again, if the member is still listed.
            with contextlib.suppress(OSError), admin_for(action.namenode, observed) as admin:
                admin.forget_namenode(action.name)
        elif isinstance(action, ExpectRestart):
            # If the news is lost, the DataNode only moves blocks that it could have kept.
            with contextlib.suppress(OSError), admin_for(action.namenode, observed) as admin:
                admin.expect_restart(action.member_id)
        elif isinstance(action, Detach):
            self._detach(action, subject, observed)
        elif isinstance(action, SetDraining):
            with admin_for(action.namenode, observed) as admin:
                (admin.drain if action.draining else admin.undrain)(action.member_id)
            log.debug("done: %s %s", "Drain" if action.draining else "Undrain", action.member_id)
        else:
            ref = Ref.to(action.manifest if isinstance(action, Create) else action.target)
            if isinstance(action, Adopt):
                self._require_alive(subject)
            try:
                self._write(action)
            except KubeError as error:
                # Our copy may be stale, and a write that timed out may have happened all the same.
                if self._cache.refresh(ref):
                    raise OutOfDateError from error
                verb = {Create: "create", Delete: "delete"}.get(type(action), "update")
                raise KubeError(f"cannot {verb} {ref}: {error}") from None
            log.debug("done: %s %s", type(action).__name__, ref)

    def _detach(self, action: Detach, subject: Manifest, observed: Observed) -> None:
        try:
            with admin_for(action.namenode, observed) as admin:
                kept = admin.detach(action.path, action.keep_dirty)
        except OSError as error:
            # The next round tries again. A back-off would hold up the NameNode's own pods.
            log.warning("%s is not detached yet: %s", action.namenode, one_line(str(error)))
            return
        note = f"{one_line(action.path)} is no longer backed, and its bucket is untouched"
        if kept:
            note += f"; {kept} files that the bucket lacks stay as ordinary files"
        self._notify(subject, Notify("Detached", note, warning=bool(kept)))

    def _require_alive(self, owner: Manifest) -> None:
        """We may hear of an orphan before we hear that its owner is being deleted.

        If we gave it that owner again, Kubernetes would delete it after all.
        """
        ref, found = Ref.to(owner), self._kube.get(Ref.to(owner))
        if not found or is_deleting(found) or found["metadata"]["uid"] != owner["metadata"]["uid"]:
            self._cache.refresh(ref)
            raise OutOfDateError

    def _write(self, action: Write) -> None:
        # Each result goes into the cache, since the next round may begin before its event comes.
        match action:
            case Create({"kind": "Pod"} as pod):
                self._cache.store(create_pod(self._kube, pod))
            case Create(manifest):
                self._cache.store(self._kube.create(manifest))
            case Patch(target, changes):
                self._cache.store(self._kube.patch(target, changes))
            case Adopt(target, owner):
                owned = {"metadata": {"ownerReferences": [owner]}}
                self._cache.store(self._kube.patch(target, owned))
            case SetStatus(target, status):
                self._cache.store(self._kube.set_status(target, status))
            case Delete(target, force):
                self._kube.delete(target, force)
                self._cache.refresh(Ref.to(target))

    def _notify(self, subject: Manifest, notice: Notify) -> None:
        ref = Ref.to(subject)
        level = logging.WARNING if notice.warning else logging.INFO
        log.log(level, "%s in %s: %s", ref, ref.namespace, notice.message)
        stem = ref.name[:_LONGEST_STEM].rstrip(".-")
        event = Kind.Event.manifest(
            {"name": f"{stem}.{time.time_ns():x}", "namespace": ref.namespace},
            regarding={
                "apiVersion": ref.kind.api_version,
                "kind": ref.kind.name,
                "namespace": ref.namespace,
                "name": ref.name,
                "uid": subject["metadata"]["uid"],
            },
            type="Warning" if notice.warning else "Normal",
            action="Reconcile",
            reason=notice.reason,
            note=notice.message.encode()[:_LONGEST_NOTE].decode(errors="ignore"),
            eventTime=format_time(time.time(), "microseconds"),
            reportingController=f"{GROUP}/{OPERATOR}",
            reportingInstance=self._identity[:128],
        )
        try:
            self._kube.create(event)
        except KubeError as error:
            log.warning("cannot record an Event for %s: %s", ref, error)
