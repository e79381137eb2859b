"""Gathering what a plan needs, from the mirror and from the servers."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from crail.wire.records import Status
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, condition, dig, is_deleting
from crail_operator.api.resource import SPECS, InstallSettings, Resource
from crail_operator.kube.client import KubeError
from crail_operator.kube.mirror import Mirror
from crail_operator.plan.companions import companion_refs, current_token
from crail_operator.plan.members import container_status, namenode_pod
from crail_operator.plan.observed import Observed
from crail_operator.ras.facts import NodeFacts, PodFacts
from crail_operator.reconcile.servers import Poll, excuse, store_status

_EXCUSES_PER_RESOURCE = 3


def _volume_terms(volume: Manifest) -> list[Manifest]:
    return dig(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms") or []


WATCHED: dict[Kind, Callable[[Manifest], Any]] = {
    **dict.fromkeys([*SPECS, Kind.CrailNode, Kind.PersistentVolumeClaim], dict),
    Kind.Node: NodeFacts.of,
    Kind.Pod: PodFacts.of,
    Kind.PersistentVolume: _volume_terms,
}


class Observer:
    def __init__(self, mirror: Mirror, settings: InstallSettings) -> None:
        self._mirror = mirror
        self._settings = settings
        self._stores: Poll[Ref, Status] = Poll()
        self._excuses: Poll[str, str] = Poll()

    def observe(self, failure_of: Callable[[Manifest], str | None]) -> Observed:
        resources = {
            ref: manifest
            for kind in SPECS
            for ref, manifest in self._mirror.all(kind).items()
            if self._settings.watches(ref.namespace)
        }
        companions, failures = {}, {}
        for manifest in resources.values():
            failure = failure_of(manifest)
            try:
                with contextlib.suppress(ValueError):  # The plan reports a bad spec.
                    companions.update(
                        self._mirror.look_up(companion_refs(Resource.parse(manifest)))
                    )
            except KubeError as error:
                failure = str(error)
            if failure:
                failures[manifest["metadata"]["uid"]] = failure
        seen = Observed(
            settings=self._settings,
            now=time.time(),
            entropy=secrets.token_hex(32),
            resources=resources,
            crailnodes=self._by_name(Kind.CrailNode),
            nodes=self._by_name(Kind.Node),
            pods=list(self._mirror.all(Kind.Pod).values()),
            claims=list(self._mirror.all(Kind.PersistentVolumeClaim).values()),
            volumes=self._by_name(Kind.PersistentVolume),
            companions=companions,
            failures=failures,
        )
        # The stores are asked last, since the plan must have their freshest word.
        excuses = self._ask_unready(seen)
        return dataclasses.replace(seen, excuses=excuses, stores=self._ask_stores(seen))

    def _by_name(self, kind: Kind) -> dict[str, Any]:
        return {ref.name: value for ref, value in self._mirror.all(kind).items()}

    def _ask_stores(self, seen: Observed) -> dict[Ref, Status | str]:
        namenodes = (ref for ref in seen.resources if ref.kind is Kind.NameNode)
        up = [r for r in namenodes if _is_ready(namenode_pod(r, seen)) and current_token(r, seen)]
        return self._stores.ask({ref: partial(store_status, ref, seen) for ref in up})

    def _ask_unready(self, seen: Observed) -> dict[str, str]:
        questions = {}
        for ref in seen.resources:
            pods = seen.pods_of(ref)
            unready = [pod for _, pod in sorted(pods.items()) if _runs(pod) and not _is_ready(pod)]
            for pod in unready[:_EXCUSES_PER_RESOURCE]:
                questions[pod["metadata"]["uid"]] = partial(excuse, ref.kind, pod)
        return self._excuses.ask(questions)


def _runs(pod: Manifest | None) -> bool:
    running = dig(container_status(pod), "state", "running") and dig(pod, "status", "podIP")
    return bool(running) and not is_deleting(pod)


def _is_ready(pod: Manifest | None) -> bool:
    return _runs(pod) and condition(pod, "Ready").get("status") == "True"
