"""Gathers what a plan needs, from the cache and from the servers."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from crail.wire.status import Status
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, condition, dig
from crail_operator.api.resource import SPECS, InstallSettings, Resource
from crail_operator.kube.cache import LOOKUP_INTERVAL, InformerCache
from crail_operator.kube.client import KubeError
from crail_operator.manifests.failover import rights_refs
from crail_operator.manifests.servers import PORTS
from crail_operator.manifests.tokens import has_token_file
from crail_operator.plan.cluster import current_token, server_tokens, serving_namenodes
from crail_operator.plan.observed import Observed
from crail_operator.plan.pods import is_ready, is_running
from crail_operator.plan.roles import ROLES
from crail_operator.ras.info import NodeInfo, PodInfo
from crail_operator.reconcile.servers import ServerPoller, accepts, store_status, unready_reason

_UNREADY_ASKED_PER_RESOURCE = 3


def _volume_terms(volume: Manifest) -> list[Manifest]:
    return dig(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms") or []


# The kinds that are watched, each with a function that picks what to keep of an object.
WATCHED: dict[Kind, Callable[[Manifest], Any]] = {
    **dict.fromkeys([*SPECS, Kind.CrailNode, Kind.PersistentVolumeClaim], dict),
    Kind.Node: NodeInfo.of,
    Kind.Pod: PodInfo.of,
    Kind.PersistentVolume: _volume_terms,
}


class Observer:
    def __init__(self, cache: InformerCache, settings: InstallSettings) -> None:
        self._cache = cache
        self._settings = settings
        self._stores: ServerPoller[Ref, Status] = ServerPoller()
        self._unready_reasons: ServerPoller[str, str] = ServerPoller()
        self._acceptances: ServerPoller[tuple[str, str], bool] = ServerPoller()
        self._accepted: set[tuple[str, str]] = set()
        self._last_tokens: dict[str, str] = {}

    def observe(self, failure_of: Callable[[Manifest], str | None]) -> Observed:
        resources = {
            ref: manifest
            for kind in SPECS
            for ref, manifest in self._cache.all(kind).items()
            if self._settings.watches(ref.namespace)
        }
        supporting, failures = {}, {}
        for ref, manifest in resources.items():
            failure = failure_of(manifest)
            # One that replaces another of its name is down until we see that one's objects go.
            is_new = condition(manifest, "Ready").get("reason") in (None, "NameInUse")
            age = 1 if is_new else LOOKUP_INTERVAL
            try:
                with contextlib.suppress(ValueError):  # The plan reports a bad spec.
                    refs = ROLES[ref.kind].supporting_refs(Resource.parse(manifest))
                    supporting.update(found := self._cache.get_unwatched(refs, age))
                    # Most NameNodes have no Lease, and are spared the look-ups that go with one.
                    for lease in (each for each in found if each.kind is Kind.Lease):
                        supporting.update(self._cache.get_unwatched(rights_refs(lease), age))
            except KubeError as error:
                failure = str(error)
            if failure:
                failures[manifest["metadata"]["uid"]] = failure
        observed = Observed(
            settings=self._settings,
            now=time.time(),
            entropy=secrets.token_hex(32),
            resources=resources,
            crailnodes=self._by_name(Kind.CrailNode),
            nodes=self._by_name(Kind.Node),
            pods=list(self._cache.all(Kind.Pod).values()),
            claims=list(self._cache.all(Kind.PersistentVolumeClaim).values()),
            volumes=self._by_name(Kind.PersistentVolume),
            supporting=supporting,
            failures=failures,
            last_tokens=self._last_tokens,
        )
        # These bring a token back if its Secret and the backup are deleted together.
        self._last_tokens = {
            manifest["metadata"]["uid"]: current_token(ref, observed)
            for ref, manifest in resources.items()
            if ref.kind is Kind.NameNode
        }
        # The stores are asked last, since an out-of-date `drained` could cost data.
        unready_reasons = self._ask_unready(observed)
        accept_pending = self._try_pending_tokens(observed)
        return dataclasses.replace(
            observed,
            unready_reasons=unready_reasons,
            accept_pending=accept_pending,
            stores=self._ask_stores(observed),
        )

    def _by_name(self, kind: Kind) -> dict[str, Any]:
        return {ref.name: value for ref, value in self._cache.all(kind).items()}

    def _ask_stores(self, observed: Observed) -> dict[Ref, Status | str]:
        namenodes = (ref for ref in observed.resources if ref.kind is Kind.NameNode)
        up = [r for r in namenodes if serving_namenodes(r, observed) and current_token(r, observed)]
        return self._stores.ask({ref: partial(store_status, ref, observed) for ref in up})

    def _try_pending_tokens(self, observed: Observed) -> frozenset[str]:
        questions = {}
        for namenode in (ref for ref in observed.resources if ref.kind is Kind.NameNode):
            if (tokens := server_tokens(namenode, observed)) and tokens.pending:
                refs = map(Ref.to, observed.resources_of(namenode))
                for ref in (each for each in refs if each.kind in PORTS):
                    for pod in observed.pods_of(ref).values():
                        if is_running(pod) and is_ready(pod) and has_token_file(pod):
                            question = partial(accepts, tokens.pending, ref.kind, pod)
                            questions[pod["metadata"]["uid"], tokens.pending] = question
        # An answer is kept, since those of a large cluster may not all come in one round.
        self._accepted &= questions.keys()
        unanswered = {key: questions[key] for key in questions.keys() - self._accepted}
        answers = self._acceptances.ask(unanswered)
        self._accepted |= {key for key, answer in answers.items() if answer is True}
        return frozenset(uid for uid, _ in self._accepted)

    def _ask_unready(self, observed: Observed) -> dict[str, str]:
        questions = {}
        for ref in observed.resources:
            pods = observed.pods_of(ref)
            unready = [
                pod for _, pod in sorted(pods.items()) if is_running(pod) and not is_ready(pod)
            ]
            for pod in unready[:_UNREADY_ASKED_PER_RESOURCE]:
                questions[pod["metadata"]["uid"]] = partial(unready_reason, ref.kind, pod)
        return self._unready_reasons.ask(questions)
