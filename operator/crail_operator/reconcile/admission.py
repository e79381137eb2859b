"""Creates pods, also in namespaces that assign the ids under which they run."""

import re

from crail_operator.api.names import Manifest
from crail_operator.kube.client import Kube, KubeError
from crail_operator.manifests.pods import USER

_ID_FIELDS = "runAsUser", "runAsGroup", "fsGroup"
_ABOUT_IDS = re.compile(rf"run ?as|fsGroup|security ?context|\b([ug]?ids?|{USER})\b", re.IGNORECASE)


def create_pod(kube: Kube, pod: Manifest, dry_run: bool = False) -> Manifest:
    """Tries our fixed ids first, and leaves them to the namespace if they are refused.

    Most clusters assign none, and without `fsGroup` a server could not write to its claim. Asking
    is surer than detecting OpenShift, where a namespace that allows fixed ids may have files that
    only our user can read.
    """
    try:
        return kube.create(pod, dry_run)
    except KubeError as error:
        context = pod["spec"].get("securityContext", {})
        unfixed = {k: v for k, v in context.items() if k not in _ID_FIELDS or v != USER}
        if unfixed == context or not _ABOUT_IDS.search(str(error)):
            raise
    return kube.create(pod | {"spec": pod["spec"] | {"securityContext": unfixed}}, dry_run)
