"""The chart values that a cluster's pods are made with. They trail the operator's in an upgrade."""

from dataclasses import replace

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref, annotation, dig
from crail_operator.api.resource import InstallSettings
from crail_operator.api.statuses import Installed
from crail_operator.manifests.pods import CONTAINER
from crail_operator.plan.observed import Observed


def installed_by(settings: InstallSettings) -> Installed:
    return Installed(
        image=settings.image,
        image_pull_policy=settings.image_pull_policy,
        image_pull_secrets=list(settings.image_pull_secrets),
    )


def settings_of(namenode: Ref, observed: Observed) -> InstallSettings:
    ours = observed.settings
    if recorded := dig(observed.resources.get(namenode), "status", "installed"):
        installed = Installed.model_validate(recorded)
        return replace(
            ours,
            image=installed.image,
            image_pull_policy=installed.image_pull_policy,
            image_pull_secrets=tuple(installed.image_pull_secrets),
        )
    # An earlier release made the cluster, or its NameNode is new or gone. Only the pods can tell.
    images = [annotation(pod, names.IMAGE) for pod in unpinned_pods(namenode, observed)]
    if ours.image in images:
        return ours
    return replace(ours, image=next(filter(None, images), ours.image))


def unpinned_resources(namenode: Ref, observed: Observed) -> list[Manifest]:
    """The cluster's resources that take their image from the operator."""
    return [each for each in observed.resources_of(namenode) if not _pins_image(each)]


def unpinned_pods(namenode: Ref, observed: Observed) -> list[Manifest]:
    return observed.pods_in(namenode, unpinned_resources(namenode, observed))


def _pins_image(resource: Manifest) -> bool:
    match resource.get("spec"):
        case {"image": str()}:
            return True
        case {"podTemplate": {"spec": {"containers": [*containers]}}}:
            maps = (each for each in containers if isinstance(each, dict))
            return any(each.get("name") == CONTAINER and "image" in each for each in maps)
    return False
