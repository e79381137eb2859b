"""Keeps a resource's Secrets, Service, budget and network policy as its role wants them."""

from typing import Any

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref, annotation
from crail_operator.plan.actions import Create, Delete, Patch, annotate
from crail_operator.plan.messages import describe_name_conflict
from crail_operator.plan.ownership import adopt
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.plan.tokens import SHORT_TOKEN


def ensure_supporting_objects(plan: ResourcePlan) -> bool:
    """Returns False if the resource's pods must be left alone for now."""
    objects = plan.role.supporting_objects()
    if objects.blocker:
        plan.block(*objects.blocker)
    if plan.role.joins_namenode and plan.cluster.has_short_token:
        plan.block(*SHORT_TOKEN)
        objects = objects._replace(pods_must_wait=True)
    for ref in objects.unwanted:
        found = plan.observed.supporting.get(ref)
        if found and plan.resource.owns(found):
            plan.actions.append(Delete(found))
    return all(_ensure(plan, wanted) for wanted in objects.wanted) and not objects.pods_must_wait


def refresh_token_files(plan: ResourcePlan) -> None:
    """A kubelet updates a mounted Secret within a minute or two, or at once if the pod changes."""
    if (tokens := plan.cluster.tokens) and tokens.revision:
        for member in plan.members:
            is_told = annotation(member.pod, names.TOKENS) == str(tokens.revision)
            if member.pod and member.active and member.running and not is_told:
                plan.actions.append(annotate(member.pod, {names.TOKENS: str(tokens.revision)}))


def _ensure(plan: ResourcePlan, wanted: Manifest) -> bool:
    found = plan.observed.supporting.get(Ref.to(wanted))
    if found is None:
        plan.actions.append(Create(wanted))
        return True
    if not plan.resource.owns(found):
        plan.block("NameInUse", describe_name_conflict(found))
        return False
    metadata = dict(wanted["metadata"])
    if metadata.pop("ownerReferences", None):
        adopt(plan, found)
    if not _matches(found, changes := wanted | {"metadata": metadata}):
        plan.actions.append(Patch(found, changes))
    return True


def _matches(found: Any, wanted: Any) -> bool:
    """Compares the two, ignoring fields that the API server adds and empty ones that it drops."""
    if isinstance(wanted, dict):
        return all(_matches((found or {}).get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(found or ()) == len(wanted) and all(map(_matches, found or (), wanted))
    return bool(found == wanted)
