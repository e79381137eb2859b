"""Lifts the scheduling gates of users' pods.

This has a thread of its own, since a round can take many seconds: it waits for servers, and gives
each resource a time slice. Pods are read straight from the cache and its queued events. All else,
such as the nodes and how to reach a NameNode, is as the latest round observed it.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from crail_operator.api.names import GATE, Kind, Manifest
from crail_operator.api.objects import Ref, dig
from crail_operator.kube.cache import InformerCache
from crail_operator.kube.client import Kube, KubeError
from crail_operator.plan.actions import Notify
from crail_operator.plan.observed import Observed
from crail_operator.plan.workloads import (
    MISSING_GATE,
    Release,
    Target,
    plan_releases,
    without_preference,
)
from crail_operator.ras.info import PodInfo, Siblings
from crail_operator.reconcile import metrics
from crail_operator.reconcile.apply import Applier
from crail_operator.reconcile.locator import Locator

_INTERVAL = 0.25
_AT_ONCE = 100  # The pods of one pass. A large Job takes several, and others get in between.
_TIME_SLICE = 2  # Writes that a pass has not begun by then are planned again.
_WRITERS = 4
_RETRY_PAUSE = 3
_MOST_QUEUED_EVENTS = 5000
_REFUSALS = 400, 403, 422, 500  # What a policy or a webhook answers.

log = logging.getLogger(__name__)


class GateLifter:
    def __init__(
        self, kube: Kube, cache: InformerCache, applier: Applier, leading: Callable[[], bool]
    ) -> None:
        self.observed: Observed | None = None  # Each round sets it.
        self._kube = kube
        self._cache = cache
        self._applier = applier
        self._leading = leading
        self._locator = Locator()
        self._writers = ThreadPoolExecutor(_WRITERS, "gates")
        # Events are written apart, so that no pod waits for another's.
        self._events = queue.Queue[tuple[Manifest, Notify, Observed]](_MOST_QUEUED_EVENTS)
        # By uid: a state of a pod that the watch has yet to bring, with its resource version.
        self._newer: dict[str, tuple[float, PodInfo | None]] = {}
        # By uid: when to try again with a pod whose gate could not be lifted.
        self._retry_at: dict[str, float] = {}
        self._warned: set[str] = set()  # The uids of pods that were told that they lack the gate.

    def run(self, stop: threading.Event) -> None:
        threading.Thread(target=self._write_events, daemon=True).start()
        pause = _INTERVAL
        while not stop.wait(pause):
            try:
                observed = self.observed
                pause = 0 if observed and self._leading() and self._pass(observed) else _INTERVAL
            except Exception:
                metrics.ERRORS.inc()
                log.exception("cannot serve gated pods")
                pause = _RETRY_PAUSE

    def _pass(self, observed: Observed) -> bool:
        """Returns True if another should follow at once."""
        pods, watches = self._current_pods(), observed.settings.watches
        ours = [w for pod in pods if (w := pod.workload) and watches(w.siblings.namespace)]
        ungated = {each.ungated["metadata"]["uid"]: each.ungated for each in ours if each.ungated}
        for uid in ungated.keys() - self._warned:
            self._record(ungated[uid], MISSING_GATE, observed)
        self._warned = set(ungated)

        gated = {each.gated["metadata"]["uid"]: each.gated for each in ours if each.gated}
        self._retry_at = {uid: at for uid, at in self._retry_at.items() if uid in gated}
        now = time.monotonic()
        due = [pod for uid, pod in gated.items() if self._retry_at.get(uid, 0) <= now]
        targets = [(pod, _target_of(pod)) for pod in due]
        answers = self._locator.answers({target for _, target in targets if target}, observed)
        ready = [pod for pod, target in targets if target is None or target in answers]
        if not ready:
            return False
        observed = dataclasses.replace(observed, pods=pods)
        releases = plan_releases(_fair_share(ready), observed, answers)
        deadline = time.monotonic() + _TIME_SLICE

        def release_in_time(release: Release) -> bool:
            in_time = time.monotonic() < deadline and self._leading()
            return in_time and self._release(release, observed)

        return 0 < sum(self._writers.map(release_in_time, releases)) < len(ready)

    def _current_pods(self) -> list[PodInfo]:
        pods, newer = [], {}
        for pod in self._cache.peek(Kind.Pod):
            if pod.workload and pod.workload.gated:
                metadata = pod.workload.gated["metadata"]
                known = self._newer.get(metadata["uid"])
                if known and known[0] > int(metadata["resourceVersion"]):
                    newer[metadata["uid"]], pod = known, known[1]
            if pod:
                pods.append(pod)
        self._newer = newer
        return pods

    def _release(self, release: Release, observed: Observed) -> bool:
        pod = release.pod
        try:
            try:
                self._patch(release)
            except KubeError as error:
                if error.status not in _REFUSALS or "affinity" not in release.changes["spec"]:
                    raise
                # A policy of the cluster may forbid the affinity, and still let the gate go.
                why = f"the API server refused the affinity: {error}"
                self._patch(release := without_preference(pod, "AffinityRefused", why))
        except KubeError as error:
            self._recover(pod, error, observed)
            return False
        metrics.ACTIONS.labels(Release.__name__).inc()
        self._record(pod, release.notice, observed)
        return True

    def _patch(self, release: Release) -> None:
        self._remember(release.pod, self._kube.patch(release.pod, release.changes))

    def _recover(self, pod: Manifest, error: KubeError, observed: Observed) -> None:
        if error.status in (404, 409):
            with contextlib.suppress(KubeError):
                latest = self._kube.get(Ref.to(pod))
                if dig(latest, "metadata", "resourceVersion") != pod["metadata"]["resourceVersion"]:
                    self._remember(pod, latest)
                    return
        metrics.ERRORS.inc()
        if pod["metadata"]["uid"] not in self._retry_at:
            notice = Notify("RequestFailed", f"cannot lift {GATE}, and will retry: {error}", True)
            self._record(pod, notice, observed)
        self._retry_at[pod["metadata"]["uid"]] = time.monotonic() + _RETRY_PAUSE

    def _remember(self, pod: Manifest, latest: Manifest | None) -> None:
        uid = pod["metadata"]["uid"]
        if latest and latest["metadata"]["uid"] == uid:
            self._newer[uid] = int(latest["metadata"]["resourceVersion"]), PodInfo.of(latest)
        else:
            self._newer[uid] = math.inf, None

    def _record(self, pod: Manifest, notice: Notify, observed: Observed) -> None:
        try:
            self._events.put_nowait((pod, notice, observed))
        except queue.Full:
            log.warning("no Event for %s: %s", Ref.to(pod), notice.message)

    def _write_events(self) -> None:
        while True:
            pod, notice, observed = self._events.get()
            try:
                self._applier.apply(notice, pod, observed)
            except Exception:
                log.exception("cannot record an Event for %s", Ref.to(pod))


def _target_of(pod: Manifest) -> Target | None:
    try:
        return Target.of(pod)
    except ValueError:
        return None  # The plan says what is wrong.


def _fair_share(pods: list[Manifest]) -> list[Manifest]:
    """The pods for one pass. Namespaces take turns, and so do the Jobs in each."""
    by_job = _in_turns(sorted(pods, key=_urgency), Siblings.of)
    return _in_turns(by_job, lambda pod: pod["metadata"]["namespace"])[:_AT_ONCE]


def _in_turns(pods: list[Manifest], key: Callable[[Manifest], Hashable]) -> list[Manifest]:
    queues: dict[Hashable, list[tuple[int, Manifest]]] = defaultdict(list)
    for pod in pods:
        line = queues[key(pod)]
        line.append((len(line), pod))
    return [pod for _, pod in sorted(itertools.chain(*queues.values()), key=lambda e: e[0])]


def _urgency(pod: Manifest) -> tuple[int, str, str]:
    metadata = pod["metadata"]
    return -pod["spec"].get("priority", 0), metadata["creationTimestamp"], metadata["name"]
