"""The operator's Prometheus metrics."""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from crail_operator.api.objects import Ref
from crail_operator.api.resource import SPECS
from crail_operator.plan.actions import Batch

_RESOURCE = ("kind", "resource_namespace", "resource")

ROUNDS = Histogram("crail_operator_round_seconds", "How long rounds take.")
ERRORS = Counter("crail_operator_errors", "Rounds and actions that failed.")
ACTIONS = Counter("crail_operator_actions", "Actions carried out.", ["action"])
LEADER = Gauge("crail_operator_leader", "1 in the replica that holds the Lease.")
READY = Gauge("crail_operator_resource_ready", "1 for a resource that is Ready.", _RESOURCE)
UNPLACED = Gauge("crail_operator_unplaced_members", "Members that fit on no node.", _RESOURCE)


class ResourceGauges:
    """Keeps a series for each resource, and none for those that are gone."""

    def __init__(self) -> None:
        self._shown: set[tuple[str, str, str]] = set()

    def show(self, batches: Iterable[Batch]) -> None:
        shown = set()
        for batch in batches:
            if (ref := Ref.to(batch.subject)).kind in SPECS:
                shown.add(labels := (ref.kind.name, ref.namespace, ref.name))
                READY.labels(*labels).set(batch.ready)
                UNPLACED.labels(*labels).set(batch.unplaced)
        for labels in self._shown - shown:
            READY.remove(*labels)
            UNPLACED.remove(*labels)
        self._shown = shown
