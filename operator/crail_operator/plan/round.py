"""The one planner."""

from pydantic import ValidationError

from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, dig, is_deleting
from crail_operator.api.resource import Resource
from crail_operator.manifests.pods import PodTemplate
from crail_operator.plan.actions import Batch, Hold
from crail_operator.plan.arrivals import plan_arrivals
from crail_operator.plan.companions import grow_journal, plan_companions, wanted_token
from crail_operator.plan.crailnodes import account, plan_crailnodes
from crail_operator.plan.departures import plan_departures
from crail_operator.plan.draft import Draft
from crail_operator.plan.images import plan_images
from crail_operator.plan.members import Cluster, members_of, one_line
from crail_operator.plan.observed import Observed
from crail_operator.plan.report import report, set_ready
from crail_operator.plan.upkeep import plan_upkeep, recent_refusals
from crail_operator.ras.placer import Placer


def plan(seen: Observed) -> list[Batch]:
    nodes = account(seen)
    # Before placing: a CrailNode shows pods that exist, not those that we hope to make.
    ledger = list(plan_crailnodes(seen, nodes))
    placer = Placer(nodes)
    batches: list[Batch] = []
    drains_begun: set[Ref] = set()
    for manifest in sorted(seen.resources.values(), key=_precedence):
        if is_deleting(manifest):
            continue
        try:
            batches.append(_plan_resource(manifest, seen, placer, drains_begun))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            batches.append(_stalled(manifest, seen, "InvalidSpec", "; ".join(faults)))
        except ValueError as error:
            batches.append(_stalled(manifest, seen, "InvalidSpec", str(error)))
        except Exception as error:  # Whatever a podTemplate holds, the other resources go on.
            batches.append(_stalled(manifest, seen, "CannotPlan", repr(error)))
    return batches + ledger


def _precedence(manifest: Manifest) -> tuple[int, bool, str, str]:
    priority, metadata = dig(manifest, "spec", "placement", "priority"), manifest["metadata"]
    is_joiner = manifest["kind"] != Kind.NameNode.name
    return -(priority or 0), is_joiner, metadata["creationTimestamp"], metadata["uid"]


def _plan_resource(
    manifest: Manifest, seen: Observed, placer: Placer, drains_begun: set[Ref]
) -> Batch:
    resource = Resource.parse(manifest)
    if failure := seen.failures.get(resource.uid):
        return _stalled(manifest, seen, "RequestFailed", failure)
    token = wanted_token(resource, seen)
    template = PodTemplate(resource, seen.settings, salt=token)
    cluster = Cluster.of(resource, seen)
    members = members_of(resource, cluster, seen, claimed=bool(template.server.claim_size))
    refusals = recent_refusals(manifest, seen.now)
    draft = Draft(resource, seen, cluster, template, members, refusals, drains_begun)

    if not cluster.exists:
        draft.hold("NoNameNode", cluster.trouble)
    if plan_companions(draft, token):
        plan_upkeep(draft)
        plan_departures(draft)
        plan_images(draft)
        if cluster.exists:
            plan_arrivals(draft, placer)
        if draft.kind is Kind.NameNode:
            grow_journal(draft)
    actions = draft.actions + report(draft, manifest)
    return Batch(manifest, actions, not draft.holds, draft.unplaced)


def _stalled(manifest: Manifest, seen: Observed, reason: str, message: str) -> Batch:
    """Leave the members as they are, and say why."""
    verdict = Hold(reason, one_line(message, 800))
    return Batch(
        manifest, set_ready(manifest, manifest.get("status", {}), verdict, seen.now), False
    )
