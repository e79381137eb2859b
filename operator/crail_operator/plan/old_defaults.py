"""Gives a NameNode of 0.1.0 the present defaults, where its author chose nothing.

The API server stored that release's defaults in each spec, so they outlive an upgrade as if someone
had asked for them. This is the only change that the operator makes to a spec. It touches no field
that the author's manifest names, so a tool that applies that manifest again has nothing to undo.
"""

import json

from crail_operator.api.names import Manifest
from crail_operator.api.objects import annotation, condition, dig
from crail_operator.api.specs import NameNodeSpec
from crail_operator.plan.actions import Notify, SetSpec
from crail_operator.plan.resource_plan import ResourcePlan
from crail_operator.plan.upgrades import CONDITION as UPGRADED

_OLD_DEFAULTS = {"sync": "interval", "replication": 1}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_CLIENT_SIDE_APPLY = "kubectl-client-side-apply"


def drop_old_defaults(plan: ResourcePlan) -> None:
    """The change replaces the pod, so it waits for the upgrade and spares an ephemeral journal."""
    spec, manifest = plan.resource.spec, plan.observed.resources[plan.resource.ref]
    if not isinstance(spec, NameNodeSpec) or spec.storage.ephemeral:
        return
    is_upgraded = condition(manifest, UPGRADED).get("status") == "True" and not plan.cluster.held
    if is_upgraded and plan.cluster.status and (fields := unchosen_defaults(manifest)):
        # The API server fills in today's default for what is left out.
        kept = {key: value for key, value in manifest["spec"].items() if key not in fields}
        old = " and ".join(f"`{field}: {_OLD_DEFAULTS[field]}`" for field in fields)
        plan.actions += [
            SetSpec(manifest, kept),
            Notify("NewDefaults", f"dropped {old}, which 0.1.0 had filled in by default"),
        ]


def unchosen_defaults(namenode: Manifest) -> list[str]:
    """The fields that have an old default, and that surely nobody wrote."""
    return [
        field
        for field, value in _OLD_DEFAULTS.items()
        if namenode["spec"].get(field) == value and not _may_be_chosen(namenode, field)
    ]


def _may_be_chosen(namenode: Manifest, field: str) -> bool:
    entries = namenode["metadata"].get("managedFields")
    if not entries:
        return True
    # Whoever creates an object counts as the writer of its defaults, except in a server-side apply.
    # Of the others, only `kubectl apply` records what it was given.
    writers = {
        entry.get("manager")
        for entry in entries
        if dig(entry, "fieldsV1", "f:spec", f"f:{field}") is not None
    }
    if writers != {_CLIENT_SIDE_APPLY}:
        return bool(writers)
    applied = annotation(namenode, _LAST_APPLIED)
    return not applied or dig(json.loads(applied), "spec", field) is not None
