"""Plans one round for every resource of every cluster.

Resources compete for the same nodes, so they are planned one after another against a single account
of what is free. Each resource goes through these steps, in this order:

1. `ensure_supporting_objects`, since a pod needs its Secret and its budget from the start. If they
   cannot be had, step 2 is skipped.
2. `MEMBER_PASSES`.
3. `report_status`, which sums up what the others found.
4. `disown_retained`, whatever came of the steps before it.

`report_upgrades` then looks at all clusters together, and adds to their NameNodes' status.
"""

from collections.abc import Callable

from pydantic import ValidationError

from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref, dig, is_deleting
from crail_operator.api.resource import Resource
from crail_operator.plan.actions import Batch
from crail_operator.plan.crailnodes import account, plan_crailnodes
from crail_operator.plan.detaching import detach_directories
from crail_operator.plan.images import update_images
from crail_operator.plan.messages import one_line
from crail_operator.plan.observed import Observed
from crail_operator.plan.ownership import adopt_members, disown_retained, set_aside_former_members
from crail_operator.plan.placeholders import keep_placeholders
from crail_operator.plan.placement import grow_claims, place_members
from crail_operator.plan.recovery import recent_refusals, recover_members
from crail_operator.plan.removal import remove_members, report_held_drains
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.plan.roles import ROLES, role_of
from crail_operator.plan.standbys import keep_standbys
from crail_operator.plan.status import report_status, set_ready
from crail_operator.plan.supporting import ensure_supporting_objects, refresh_token_files
from crail_operator.plan.upgrades import report_upgrades
from crail_operator.ras.placer import Placer

# Besides adding actions and blockers, a pass tells later ones only which members it has removed
# or added, which of them need a new node, and which nodes have refused a pod.
MEMBER_PASSES: tuple[Callable[[ResourcePlan], None], ...] = (
    set_aside_former_members,
    adopt_members,
    recover_members,  # Early, so that no pass drains or waits for a pod that has failed.
    remove_members,
    report_held_drains,
    update_images,  # After the removals, so that no pod is restarted as it is deleted.
    place_members,  # After recovery, so that it avoids a node that has just refused a pod.
    keep_standbys,  # After placement, which tells it whose volume is out of reach.
    keep_placeholders,
    refresh_token_files,
    detach_directories,
    grow_claims,  # Last, since a class may forbid it, and a failed action stops those after it.
)


def plan(observed: Observed) -> list[Batch]:
    nodes = account(observed)
    # This comes before placement, so that a CrailNode shows only pods that exist.
    crailnode_batches = list(plan_crailnodes(observed, nodes))
    placer = Placer(nodes)
    batches: list[Batch] = []
    drains_begun: set[Ref] = set()
    for manifest in sorted(observed.resources.values(), key=_planning_order):
        if is_deleting(manifest):
            continue
        try:
            batches.append(_plan_resource(manifest, observed, placer, drains_begun))
        except ValidationError as error:
            batches.append(_report_only(manifest, observed, "InvalidSpec", _describe(error)))
        except ValueError as error:
            batches.append(_report_only(manifest, observed, "InvalidSpec", str(error)))
        except Exception as error:  # A podTemplate can hold anything, and must not stop the others.
            batches.append(_report_only(manifest, observed, "CannotPlan", repr(error)))
        batches[-1].actions.extend(disown_retained(manifest, observed))
    return [*report_upgrades(batches, observed), *crailnode_batches]


def _planning_order(manifest: Manifest) -> tuple[int, int, str, str]:
    priority, metadata = dig(manifest, "spec", "placement", "priority"), manifest["metadata"]
    rank = ROLES[Ref.to(manifest).kind].placement_rank
    return -(priority or 0), rank, metadata["creationTimestamp"], metadata["uid"]


def _plan_resource(
    manifest: Manifest, observed: Observed, placer: Placer, drains_begun: set[Ref]
) -> Batch:
    resource = Resource.parse(manifest)
    if failure := observed.failures.get(resource.uid):
        return _report_only(manifest, observed, "RequestFailed", failure)
    role = role_of(resource, observed)
    planned = ResourcePlan(role, recent_refusals(manifest, observed.now), placer, drains_begun)
    if not role.cluster.exists:
        planned.block("NoNameNode", role.cluster.problem)

    if ensure_supporting_objects(planned):
        for member_pass in MEMBER_PASSES:
            member_pass(planned)
    report_status(planned, manifest)
    return Batch(manifest, planned.actions, not planned.blockers, planned.unplaced)


def _describe(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}"
        for fault in error.errors()
    )


def _report_only(manifest: Manifest, observed: Observed, reason: str, message: str) -> Batch:
    """Leaves the members as they are, and says why in the condition."""
    status = manifest.get("status", {})
    actions = set_ready(manifest, status, reason, one_line(message, 800), observed.now)
    return Batch(manifest, actions, ready=False)
