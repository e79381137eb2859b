"""The loop that runs rounds, and backs off from a resource whose action failed.

A round plans every resource at once, on one thread, so that no two placements count on the same
room. It runs when a watched object changes, and also on a timer, since the stores send no events.
Each resource gets a time slice, so that a large one cannot starve the others. Actions that miss
their slice are dropped, and the next round plans them again.
"""

import dataclasses
import logging
import threading
import time
from typing import NamedTuple

from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref
from crail_operator.api.resource import InstallSettings
from crail_operator.kube.cache import InformerCache
from crail_operator.kube.client import Kube, KubeError
from crail_operator.kube.lease import Lease
from crail_operator.plan.actions import Batch, Notify, SetStatus, Write
from crail_operator.plan.observed import Observed
from crail_operator.plan.round import plan
from crail_operator.reconcile import metrics
from crail_operator.reconcile.apply import Applier, OutOfDateError
from crail_operator.reconcile.gates import GateLifter
from crail_operator.reconcile.observe import WATCHED, Observer

# The most seconds between rounds: while every resource is Ready, and while one is not.
_QUIET_INTERVAL = 5
_BUSY_INTERVAL = 1
_PAUSE = 0.2  # The least time between rounds, so that a burst of events causes only one.
_TIME_SLICE = 2  # The seconds of a round that one resource's actions may take.
_LONGEST_BACK_OFF = 30

log = logging.getLogger(__name__)


class _Failure(NamedTuple):
    message: str
    generation: int | None
    pause: float
    retry_at: float


class Reconciler:
    def __init__(self, kube: Kube, lease: Lease, settings: InstallSettings, identity: str) -> None:
        self.cache = InformerCache(kube, WATCHED)
        self.last_progress = time.monotonic()
        self._lease = lease
        self._observer = Observer(self.cache, settings)
        self._applier = Applier(kube, self.cache, identity)
        self._gates = GateLifter(kube, self.cache, self._applier, lambda: lease.held)
        self._gauges = metrics.ResourceGauges()
        self._failures: dict[Ref, _Failure] = {}
        self._term = 0
        self._next_round = 0.0

    def run(self, stop: threading.Event) -> None:
        threading.Thread(target=self._gates.run, args=[stop], daemon=True).start()
        while not stop.wait(_PAUSE):
            self.cache.has_events.clear()
            try:
                self._step(stop)
                self.last_progress = time.monotonic()
            except Exception as error:
                metrics.ERRORS.inc()
                log.error("a round failed: %s", error, exc_info=not isinstance(error, KubeError))
                self._next_round = 0
                stop.wait(_BUSY_INTERVAL)
            self.cache.has_events.wait(min(0.5, max(0, self._next_round - time.monotonic())))

    def _step(self, stop: threading.Event) -> None:
        leading = self._lease.held
        metrics.LEADER.set(leading)
        if self._term != self._lease.term:
            # The last leader's final writes may not have reached us.
            self._term = self._lease.term
            self.cache.invalidate()
        changed = self.cache.sync()
        if not leading:
            self._gauges.show([])
            self._gates.observed = None
        elif changed or time.monotonic() >= self._next_round:
            with metrics.ROUNDS.time():
                self._round(stop)

    def _round(self, stop: threading.Event) -> None:
        self._gates.observed = observed = self._observer.observe(self._failure_of)
        batches = plan(dataclasses.replace(observed, admissions=self._applier.dry_runs.recent()))
        self._gauges.show(batches)
        subjects = {Ref.to(batch.subject) for batch in batches}
        self._failures = {ref: why for ref, why in self._failures.items() if ref in subjects}
        # All CrailNodes share one time slice, as the pods of one resource do.
        crailnodes_deadline, acted = None, False
        for batch in batches:
            deadline = time.monotonic() + _TIME_SLICE
            if Ref.to(batch.subject) not in observed.resources:
                deadline = crailnodes_deadline = crailnodes_deadline or deadline
                if self._failure_of(batch.subject):
                    continue
            acted |= self._carry_out(batch, observed, deadline, stop)
        quiet = all(batch.ready for batch in batches) and not self._failures
        interval = 0 if acted else _QUIET_INTERVAL if quiet else _BUSY_INTERVAL
        self._next_round = time.monotonic() + interval

    def _carry_out(
        self, batch: Batch, observed: Observed, deadline: float, stop: threading.Event
    ) -> bool:
        """Applies a batch's actions. Returns True if another round should follow at once."""
        ref, wrote, late = Ref.to(batch.subject), False, False
        for action in batch.actions:
            if stop.is_set() or not self._lease.held or self._term != self._lease.term:
                return False
            # A resource's status is written even past the deadline, or its refusals would be lost.
            is_status = isinstance(action, SetStatus) and ref in observed.resources
            late = late or (time.monotonic() > deadline and not isinstance(action, Notify))
            if late and not is_status:
                continue
            try:
                self._applier.apply(action, batch.subject, observed)
            except OutOfDateError:
                return True
            except OSError as error:
                self._fail(batch.subject, str(error))
                return False
            metrics.ACTIONS.labels(type(action).__name__).inc()
            self.last_progress = time.monotonic()
            wrote |= isinstance(action, Write)
        if batch.subject["metadata"].get("uid") not in observed.failures:
            self._failures.pop(ref, None)
        return wrote or late

    def _fail(self, subject: Manifest, message: str) -> None:
        ref = Ref.to(subject)
        metrics.ERRORS.inc()
        log.warning("%s in %s: %s", ref, ref.namespace or "the cluster", message)
        last = self._failures.get(ref)
        pause = min(last.pause * 2, _LONGEST_BACK_OFF) if last else 2
        generation = subject["metadata"].get("generation")
        self._failures[ref] = _Failure(message, generation, pause, time.monotonic() + pause)

    def _failure_of(self, subject: Manifest) -> str | None:
        """The error from which the subject is backing off. A new spec ends the back-off."""
        failure = self._failures.get(Ref.to(subject))
        if failure is None or failure.generation != subject["metadata"].get("generation"):
            return None
        return failure.message if time.monotonic() < failure.retry_at else None
