"""Decides which objects go when their resource is deleted, and which outlive it.

Kubernetes deletes whatever names a deleted resource as its owner. So claims and the token have no
owner unless the policy is Delete, and a new resource of the same name knows them by their labels.
That needs no finalizer, so a namespace can still be deleted while the operator is gone.
"""

from pydantic import ValidationError

from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import annotation, controller_uid, dig, is_deleting
from crail_operator.api.resource import Resource
from crail_operator.manifests.supporting import server_secret_ref, token_secret_refs
from crail_operator.plan.actions import Action, Adopt, Patch, annotate
from crail_operator.plan.members import Member
from crail_operator.plan.observed import Observed
from crail_operator.plan.resource_plan import ResourcePlan


def disown_retained(manifest: Manifest, observed: Observed) -> list[Action]:
    """Takes the owner off what is to be kept. This is done even for a spec that cannot run."""
    try:
        resource = Resource.parse(manifest)
    except ValidationError:
        return []
    if not resource.retains_data:
        return []
    kept = list(observed.claims_of(resource.ref).values())
    if resource.ref.kind is Kind.NameNode:
        lease = resource.sibling(Kind.Lease, resource.prefix)
        refs = *token_secret_refs(resource.ref), server_secret_ref(resource.ref), lease
        kept += filter(None, map(observed.supporting.get, refs))
    unowned = {"metadata": {"ownerReferences": [{"$patch": "delete", "uid": resource.uid}]}}
    return [Patch(each, unowned) for each in kept if controller_uid(each) == resource.uid]


def adopt(plan: ResourcePlan, found: Manifest | None) -> None:
    """Makes the resource the owner of an object of its own, if that has none."""
    if found and not controller_uid(found) and not is_deleting(found):
        plan.actions.append(Adopt(found, plan.resource.owner_reference))


def adopt_members(plan: ResourcePlan) -> None:
    for member in plan.members:
        adopt(plan, member.pod)
        if member.claim and not plan.resource.owns(member.claim):
            # So far only its pod shows whose it is.
            plan.actions.append(Patch(member.claim, {"metadata": {"labels": plan.resource.labels}}))
        if not plan.resource.retains_data:
            adopt(plan, member.claim)
        # The status goes with the resource, so the journal's claim must name the cluster too.
        is_journal = plan.resource.ref.kind is Kind.NameNode and member.ready
        is_unnamed = annotation(member.claim, names.CLUSTER_ID) != plan.cluster.id
        if member.claim and is_journal and is_unnamed and plan.cluster.status:
            plan.actions.append(annotate(member.claim, {names.CLUSTER_ID: plan.cluster.id}))


def set_aside_former_members(plan: ResourcePlan) -> None:
    """Hides from later passes the members whose blocks are another cluster's, and must be kept."""
    for member in list(plan.members):
        if not (plan.role.belongs_to_former_cluster(member) and _must_keep(plan, member)):
            continue
        former = annotation(member.data_owner, names.CLUSTER_ID)
        if member.claim:
            plan.remove(member, "its claim is another cluster's")
            if member.ordinal >= plan.resource.replicas:
                plan.members.remove(member)
        member.pod = member.claim = None
        member.name_conflict = (
            f"{member.name} keeps blocks of cluster {former}, but {plan.cluster.ref} now runs"
            f" cluster {plan.cluster.id}: give it the earlier journal back, or use another name"
        )


def _must_keep(plan: ResourcePlan, member: Member) -> bool:
    if member.claim:
        return plan.resource.retains_data and not is_deleting(member.claim)
    # Blocks in memory are worth keeping for as long as the journal that names them exists.
    journals = plan.observed.claims_of(plan.cluster.ref).values()
    ids = {annotation(claim, names.CLUSTER_ID) for claim in journals if not is_deleting(claim)}
    held_blocks = dig(member.pod, "metadata", "annotations", names.MEMBER_ID)
    return bool(held_blocks) and annotation(member.pod, names.CLUSTER_ID) in ids
