"""What a dry run says of a new pod, and whether its quotas will take it once others have gone.

The API server counts the pod that is about to be replaced, so in a namespace that is near its quota
it refuses every dry run. Quotas are the last thing that it checks, so such a refusal means that all
else has passed. We then do the quotas' sums ourselves, without the pods that will go.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from crail_operator.api.names import Manifest
from crail_operator.api.objects import dig
from crail_operator.ras.amounts import UNIT, Amounts, add, exact, parse_amounts, pod_requests

_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: ")


class Admission(NamedTuple):
    """The outcome of a dry run."""

    at: float
    pod: Manifest  # As the API server would store it or, if it refused, as we sent it.
    refusal: str = ""
    quotas: Sequence[Manifest] = ()  # The namespace's quotas, if it exceeded one.

    def refusal_without(self, leaving: Sequence[Manifest]) -> str:
        """Why the pod will be refused even when these have gone, or "" if it will not."""
        exceeded = _EXCEEDED.search(self.refusal)
        if not exceeded or not self.quotas:
            return self.refusal
        # The refusal's amounts include what a LimitRange or a webhook has added to the pod.
        pairs = (pair.partition("=") for pair in exceeded[2].split(","))
        wanted = _usage(self.pod) | parse_amounts({name: amount for name, _, amount in pairs})
        for quota in self.quotas:
            name = quota["metadata"]["name"]
            if name != exceeded[1] and not _covers(quota, self.pod):
                continue
            used = parse_amounts(dig(quota, "status", "used"))
            freed = add(*(_usage(pod) for pod in leaving if _covers(quota, pod)))
            for key, hard in parse_amounts(dig(quota, "status", "hard")).items():
                left = max(0, hard - used.get(key, 0) + freed.get(key, 0))
                if wanted.get(key, 0) > left:
                    unit = key.removeprefix("requests.").removeprefix("limits.")
                    amounts = f"it needs {exact(unit, wanted[key])} of {key}"
                    return f"exceeded quota {name}: {amounts}, and {exact(unit, left)} is left"
        return ""


def exceeds_quota(refusal: str) -> bool:
    return bool(_EXCEEDED.search(refusal))


def _usage(pod: Manifest) -> Amounts:
    """What a quota charges for the pod, under each name that a quota may use."""

    def at_limits(holder: Manifest) -> Manifest:
        return holder | {"resources": {"requests": dig(holder, "resources", "limits")}}

    spec = at_limits(pod["spec"])
    for field in ("containers", "initContainers"):
        spec[field] = [at_limits(container) for container in spec.get(field, ())]
    requests, limits = pod_requests(pod), pod_requests({"spec": spec})
    if not requests:
        return {}  # It has ended.
    return (
        requests
        | {f"requests.{name}": amount for name, amount in requests.items()}
        | {f"limits.{name}": amount for name, amount in limits.items()}
        | {"count/pods": UNIT}
    )


def _covers(quota: Manifest, pod: Manifest) -> bool:
    rules = [{"scopeName": scope} for scope in dig(quota, "spec", "scopes") or ()]
    rules += dig(quota, "spec", "scopeSelector", "matchExpressions") or ()
    return all(_in_scope(rule, pod["spec"]) for rule in rules)


def _in_scope(rule: Manifest, spec: Manifest) -> bool:
    scope, operator = str(rule["scopeName"]), str(rule.get("operator", "Exists"))
    if scope == "PriorityClass" and operator in ("In", "NotIn"):
        return (spec.get("priorityClassName") in rule["values"]) == (operator == "In")
    if scope == "PriorityClass":
        return bool(spec.get("priorityClassName")) == (operator == "Exists")
    if scope in ("Terminating", "NotTerminating"):
        return ("activeDeadlineSeconds" in spec) == (scope == "Terminating")
    return scope == "NotBestEffort"  # Every member has requests.
