"""Ends the backing of directories that no Backing asks for any more."""

from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, is_deleting
from crail_operator.manifests.backing import gives_owner
from crail_operator.plan.actions import Detach
from crail_operator.plan.backings import is_owed_files, left_behind
from crail_operator.plan.resource_plan import ResourcePlan


def detach_directories(plan: ResourcePlan) -> None:
    """One with dirty files stays as it is, so that applying its Backing again loses no change."""
    if plan.resource.ref.kind is not Kind.NameNode:
        return
    for directory in left_behind(plan.cluster, plan.observed):
        is_busy = directory.servers or directory.state == "detaching"
        if not (is_busy or is_owed_files(directory) or _has_pods(plan, directory.owner)):
            was_never_listed = directory.state == "listing"
            plan.actions.append(Detach(plan.cluster.ref, directory.path, was_never_listed))


def _has_pods(plan: ResourcePlan, owner: str) -> bool:
    """Orphaned pods go on serving, although a NameNode that has just started lists none."""
    members = (pod.member for pod in plan.observed.pods if pod.member)
    here = (pod for pod in members if Ref.to(pod).namespace == plan.resource.ref.namespace)
    return any(gives_owner(pod, owner) and not is_deleting(pod) for pod in here)
