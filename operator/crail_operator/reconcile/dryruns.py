"""Asks the API server whether it would admit a pod, and keeps its answers for the next rounds."""

import contextlib
import functools
import time

from crail_operator.api.names import Kind, Manifest
from crail_operator.kube.client import Kube, KubeError
from crail_operator.manifests.references import references_of
from crail_operator.plan.admission import Admission, exceeds_quota
from crail_operator.reconcile.admission import create_pod

_KEPT_SECONDS = 15


class DryRuns:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._admissions: dict[str, Admission] = {}

    def recent(self) -> dict[str, Admission]:
        now = time.time()
        self._admissions = {
            key: each
            for key, each in self._admissions.items()
            if 0 <= now - each.at < _KEPT_SECONDS
        }
        return dict(self._admissions)

    def run(self, key: str, pod: Manifest) -> None:
        admitted, refusal, quotas = pod, "", []
        try:
            admitted = create_pod(self._kube, pod, dry_run=True)
        except KubeError as error:
            # A name is found to be taken only after the pod has been admitted.
            refusal = "" if error.status == 409 else str(error)
        if not refusal or exceeds_quota(refusal):
            refusal = self._missing_object(pod) or refusal
        if exceeds_quota(refusal):
            with contextlib.suppress(KubeError):  # The refusal then stands as it is.
                pages = self._kube.pages(Kind.ResourceQuota, pod["metadata"]["namespace"])
                quotas = [quota for _, page in pages for quota in page]
        self._admissions[key] = Admission(time.time(), admitted, refusal, quotas)

    def _missing_object(self, pod: Manifest) -> str:
        get = functools.cache(self._kube.get)
        try:
            faults = (each.fault(get) for each in references_of(pod))
            return next(filter(None, faults), "")
        except KubeError as error:
            return f"cannot look for the objects that it needs: {error}"
