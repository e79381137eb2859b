"""Brings a new operator's image to one cluster at a time, and stops at the first that fails.

A NameNode's `status.installed` holds the values that its cluster's pods are made with. A cluster's
turn begins when the operator writes its own values there; the usual passes then see members that
are out of date. The turn lasts while they make progress, and for as long as fewer are ready than
before. So a bad image stops everything, but a cluster that was already broken holds nobody up.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import (
    Ref,
    annotation,
    condition,
    dig,
    format_time,
    is_deleting,
    parse_time,
)
from crail_operator.api.resource import Resource
from crail_operator.api.statuses import Upgrade
from crail_operator.plan.actions import Action, Batch, Blocker, Notify, SetStatus
from crail_operator.plan.cluster import Cluster
from crail_operator.plan.installed import (
    installed_by,
    settings_of,
    unpinned_pods,
    unpinned_resources,
)
from crail_operator.plan.members import Member
from crail_operator.plan.messages import one_line, protocol_mismatch
from crail_operator.plan.observed import Observed
from crail_operator.plan.pods import current_image, describe_failure, is_ready
from crail_operator.plan.roles import role_of
from crail_operator.plan.status import make_condition

CONDITION = "Upgraded"

_STALL_TIMEOUT = 60  # After this long without a step, a cluster that is unharmed loses its turn.
_FAILURE_TIMEOUT = 300  # After this long, one whose members stay unready is reported as failed.


class State(Enum):
    """Where a cluster stands. Each name is a reason of the condition."""

    Upgraded = auto()
    Paused = auto()
    Waiting = auto()
    Upgrading = auto()
    UpgradeStalled = auto()
    UpgradeFailed = auto()


class Progress(NamedTuple):
    state: State
    message: str
    installed: Manifest
    upgrade: Manifest | None


def report_upgrades(batches: list[Batch], observed: Observed) -> Iterator[Batch]:
    """Adds each cluster's progress to its NameNode's status, and gives the next one its turn."""
    clusters = {
        ref: _progress(ref, observed)
        for ref, manifest in observed.resources.items()
        if ref.kind is Kind.NameNode and not is_deleting(manifest)
    }
    # The status of a resource that is backing off only says why, which may be this very write.
    writable = {
        ref
        for ref in clusters
        if observed.resources[ref]["metadata"]["uid"] not in observed.failures
    }
    states = {progress.state for progress in clusters.values()}
    waiting = [ref for ref, progress in clusters.items() if progress.state is State.Waiting]
    if State.UpgradeFailed in states:
        for ref in waiting:
            why = f"the upgrade to {observed.settings.image} has stopped: another cluster failed"
            clusters[ref] = clusters[ref]._replace(message=why)
    elif State.Upgrading not in states and (due := writable.intersection(waiting)):
        first = min(due, key=lambda ref: _turn_order(ref, clusters[ref], observed))
        clusters[first] = _begin(first, clusters[first], observed)
    for batch in batches:
        ref = Ref.to(batch.subject)
        yield _with_progress(batch, clusters[ref], observed.now) if ref in writable else batch


def _turn_order(ref: Ref, progress: Progress, observed: Observed) -> tuple[bool, bool, str, str]:
    """First a cluster that the last upgrade left unfinished, then those that are whole."""
    is_short = _ready(ref, observed) < _wanted(ref, observed)
    return progress.upgrade is None, is_short, ref.namespace, ref.name


def _begin(ref: Ref, waiting: Progress, observed: Observed) -> Progress:
    ready = max(_ready(ref, observed), dig(waiting.upgrade, "readyMembers") or 0)
    upgrade = Upgrade(since=format_time(observed.now), ready_members=ready).manifest()
    installed = installed_by(observed.settings).manifest()
    return Progress(State.Upgrading, _upgrading(observed), installed, upgrade)


def _upgrading(observed: Observed) -> str:
    return f"its members are moving to {observed.settings.image}"


def _progress(ref: Ref, observed: Observed) -> Progress:
    manifest, settings = observed.resources[ref], settings_of(ref, observed)
    upgrade, image = dig(manifest, "status", "upgrade"), observed.settings.image
    if settings != observed.settings:
        state, message = State.Waiting, f"it waits for its turn to move to {image}"
    elif upgrade:
        try:
            state, message = _judge(ref, Upgrade.model_validate(upgrade), observed)
        except Exception as error:  # One team's annotations must not stop the others' rounds.
            state, message = State.UpgradeStalled, one_line(f"cannot follow it: {error!r}")
    else:
        state, message = State.Upgraded, ""
    if state is State.Upgraded:
        message, upgrade = f"members whose spec names no image run {image}", None
    elif dig(manifest, "spec", "paused"):
        state, message = State.Paused, f"spec.paused holds back the upgrade to {image}"
    return Progress(state, message, installed_by(settings).manifest(), upgrade)


def _judge(ref: Ref, upgrade: Upgrade, observed: Observed) -> tuple[State, str]:
    """How the upgrade of a cluster goes, once its turn has begun."""
    pods = unpinned_pods(ref, observed)
    idle = observed.now - max([parse_time(upgrade.since), *map(_last_step, pods)])
    needed = min(upgrade.ready_members, _wanted(ref, observed))
    if (ready := _ready(ref, observed)) < needed:
        stopped = "no other cluster is upgraded until this one recovers or has spec.paused"
        for pod in pods:
            # Old servers exit when they meet the new NameNode, which is part of the plan.
            if (failure := describe_failure(pod)) and not protocol_mismatch(failure):
                return State.UpgradeFailed, f"{pod['metadata']['name']}: {failure}; {stopped}"
        if idle > _FAILURE_TIMEOUT:
            return State.UpgradeFailed, f"only {ready} of {needed} members are ready; {stopped}"
        return State.Upgrading, _upgrading(observed)

    is_restarting = any(current_image(pod, observed.now) == "" for pod in pods)
    outdated = list(_outdated_members(ref, observed))
    if not outdated and not is_restarting:
        return State.Upgraded, ""
    entries = filter(None, (member.entry for member in outdated))
    is_draining = any(entry.state == "draining" and not entry.lacking for entry in entries)
    is_moving = idle < _STALL_TIMEOUT and not _is_pinned_to_old_protocol(ref, observed)
    if is_restarting or is_draining or is_moving:
        return State.Upgrading, _upgrading(observed)
    return (
        State.UpgradeStalled,
        f"{outdated[0].name} waits; its resource's Ready condition says why",
    )


def _outdated_members(ref: Ref, observed: Observed) -> Iterator[Member]:
    for manifest in observed.resources_of(ref):
        try:
            role = role_of(Resource.parse(manifest), observed)
        except Exception:  # Its own condition reports a bad spec, and its members stay as they are.
            continue
        for member in role.members:
            has_old_image = annotation(member.pod, names.IMAGE) != role.template.image
            if member.active and (has_old_image or role.reason_to_replace(member)):
                yield member


def _is_pinned_to_old_protocol(ref: Ref, observed: Observed) -> bool:
    cluster = Cluster.named(ref, observed)
    return bool(cluster.pinned_image and cluster.mismatch)


def _last_step(pod: Manifest) -> float:
    """When the pod was last given an image, or became ready."""
    restarted = parse_time(annotation(pod, names.RESTARTING).partition(" ")[2])
    became_ready = condition(pod, "Ready").get("lastTransitionTime") if is_ready(pod) else None
    return max(restarted, parse_time(became_ready))


def _ready(ref: Ref, observed: Observed) -> int:
    return sum(is_ready(pod) and not is_deleting(pod) for pod in unpinned_pods(ref, observed))


def _wanted(ref: Ref, observed: Observed) -> int:
    return sum(
        each.get("spec", {}).get("replicas", 1) for each in unpinned_resources(ref, observed)
    )


def _with_progress(batch: Batch, progress: Progress, now: float) -> Batch:
    """Puts the progress into the status that the batch writes, or adds a write for it."""
    manifest, reason = batch.subject, progress.state.name
    before = condition(manifest, CONDITION)
    cause = Blocker(reason, progress.message)
    upgraded = make_condition(manifest, CONDITION, progress.state is State.Upgraded, cause, now)

    actions, status, at = batch.actions, dict(manifest.get("status", {})), len(batch.actions)
    for index, action in enumerate(actions):
        if isinstance(action, SetStatus):
            status, at = dict(action.status), index
    others = [each for each in status.get("conditions", ()) if each["type"] != CONDITION]
    status |= {"conditions": [*others, upgraded], "installed": progress.installed}
    status.pop("upgrade", None)
    if progress.upgrade:
        status["upgrade"] = progress.upgrade

    writes: list[Action] = [] if status == manifest.get("status") else [SetStatus(manifest, status)]
    if reason != before.get("reason", State.Upgraded.name):
        writes.append(Notify(reason, progress.message, progress.state is State.UpgradeFailed))
    return batch._replace(actions=[*actions[:at], *writes, *actions[at + 1 :]])
