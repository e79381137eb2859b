"""Amounts of resources, and what a pod takes of them."""

import functools
import math
from collections.abc import Iterable, Mapping

from crail.wire.quantities import format_size, parse_quantity
from crail_operator.api.fields import byte_quantity
from crail_operator.api.names import Manifest
from crail_operator.api.objects import condition, dig

Amounts = dict[str, int]
"""Amounts by resource name. They are in thousandths, the finest step that the API server keeps."""

UNIT = 1000
_MOST = ((1 << 63) - 1) * UNIT  # The scheduler counts no higher.


@functools.lru_cache(maxsize=4096)
def _thousandths(quantity: str | int | float) -> int:
    # The API server lets anybody's pod ask for 1e1002, which must not stop the accounting.
    try:
        return min(math.ceil(parse_quantity(quantity) * UNIT), _MOST)
    except ValueError:
        return _MOST


def parse_amounts(quantities: Mapping[str, str | int | float] | None) -> Amounts:
    return {name: _thousandths(quantity) for name, quantity in (quantities or {}).items()}


def add(*terms: Mapping[str, int]) -> Amounts:
    total: Amounts = {}
    for term in terms:
        for name, amount in term.items():
            total[name] = total.get(name, 0) + amount
    return total


def largest(terms: Iterable[Mapping[str, int]]) -> Amounts:
    most: Amounts = {}
    for term in terms:
        for name, amount in term.items():
            if amount > most.get(name, -1):
                most[name] = amount
    return most


def remainder(total: Mapping[str, int], taken: Mapping[str, int]) -> Amounts:
    return {name: max(0, amount - taken.get(name, 0)) for name, amount in total.items()}


def is_extended(name: str) -> bool:
    return "/" in name and "kubernetes.io/" not in name


def _is_bytes(name: str) -> bool:
    return name in ("memory", "ephemeral-storage") or name.startswith("hugepages-")


def exact(name: str, amount: int) -> str:
    """The amount as a Kubernetes quantity."""
    if amount % UNIT:
        return f"{amount}m"
    return byte_quantity(amount // UNIT) if _is_bytes(name) else str(amount // UNIT)


def rounded(name: str, amount: int) -> str:
    """The amount for people to read."""
    return format_size(amount // UNIT) if _is_bytes(name) else f"{amount / UNIT:g}"


def pod_requests(pod: Manifest) -> Amounts:
    """What the scheduler charges a node for this pod."""
    spec, status = pod["spec"], pod.get("status") or {}
    if status.get("phase") in ("Succeeded", "Failed"):
        return {}
    statuses = [*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ())]
    granted = {entry["name"]: dig(entry, "resources", "requests") for entry in statuses}
    infeasible = condition(pod, "PodResizePending").get("reason") == "Infeasible"

    def running(container: Manifest) -> Amounts:
        """While a resize is under way, the larger of the old and new amounts is held."""
        asked = _requests(container.get("resources"))
        if not (held := granted.get(container["name"])):
            return asked
        return parse_amounts(held) if infeasible else largest([asked, parse_amounts(held)])

    sidecars: Amounts = {}
    steps = []
    for container in spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            sidecars = add(sidecars, running(container))
        else:
            steps.append(add(sidecars, _requests(container.get("resources"))))
    requests = add(sidecars, *map(running, spec["containers"]))
    if steps:
        requests = largest([requests, *steps])
    requests |= parse_amounts(dig(spec, "resources", "requests"))
    return add(requests, parse_amounts(spec.get("overhead")), {"pods": UNIT})


def _requests(resources: Manifest | None) -> Amounts:
    # A missing request defaults to the limit. In a planned pod, the API server has not done that.
    resources = resources or {}
    return parse_amounts((resources.get("limits") or {}) | (resources.get("requests") or {}))
