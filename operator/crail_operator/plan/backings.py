"""What the operator reports of backed directories, and what it does when their Backing has gone.

A directory stays backed in the NameNode's journal after its servers have stopped. No finalizer
tells us of a deletion, so the servers mark the directory with an owner. One whose mark fits no
Backing has been left behind, by a deletion or by a change of path or URL.
"""

import contextlib
import math
from collections.abc import Iterator

from pydantic import ValidationError

from crail.wire.quantities import format_size
from crail.wire.status import BackingStatus as Directory
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, format_time, is_deleting, parse_time
from crail_operator.api.specs import BackingSpec
from crail_operator.api.statuses import BackingFigures
from crail_operator.manifests.backing import has_same_target
from crail_operator.plan.actions import Blocker
from crail_operator.plan.cluster import Cluster
from crail_operator.plan.health import refreshed
from crail_operator.plan.messages import one_line
from crail_operator.plan.observed import Observed

_FIGURES = [field.alias or name for name, field in BackingFigures.model_fields.items()]
_COUNTS = "dirtyFiles", "conflictingFiles", "refusedKeys"
_CLOCK_TOLERANCE = 10


def backings_of(cluster: Cluster, observed: Observed) -> Iterator[tuple[Manifest, BackingSpec]]:
    for manifest in observed.resources_of(cluster.ref):
        if Ref.to(manifest).kind is Kind.Backing and not is_deleting(manifest):
            with contextlib.suppress(ValidationError):  # Its own condition reports that.
                yield manifest, BackingSpec.model_validate(manifest["spec"])


def directory_of(spec: BackingSpec, cluster: Cluster) -> Directory | None:
    directories = cluster.status.backings if cluster.status else ()
    return next((each for each in directories if has_same_target(each.owner, spec)), None)


def left_behind(cluster: Cluster, observed: Observed) -> list[Directory]:
    specs = [spec for _, spec in backings_of(cluster, observed)]
    return [
        directory
        for directory in (cluster.status.backings if cluster.status else ())
        if directory.owner and not any(has_same_target(directory.owner, spec) for spec in specs)
    ]


def is_owed_files(directory: Directory) -> bool:
    """Whether its bucket lacks changes. One that has never been listed was probably mistyped."""
    return bool(directory.dirty_files or directory.deletions) and directory.state == "ready"


def describe_debt(directory: Directory) -> str:
    files = f"{directory.dirty_files} dirty files ({format_size(directory.dirty)})"
    if directory.deletions:
        files += f" and {directory.deletions} removals"
    return one_line(f"{directory.path} keeps {files} that have not reached {directory.url}", 600)


def describe_abandoned(directory: Directory) -> str:
    return (
        f"{describe_debt(directory)}: apply a Backing with that path and URL to write them back,"
        " or run `crail backing --detach --path PATH` to keep them as ordinary files"
    )


def abandoned_faults(cluster: Cluster, observed: Observed) -> list[Blocker]:
    """The reasons for a NameNode's `Degraded` that lie with Backings that have gone."""
    owed = (each for each in left_behind(cluster, observed) if is_owed_files(each))
    return [
        Blocker("DirtyFilesKept", describe_abandoned(each)) for each in owed if not each.servers
    ]


def backing_figures(directory: Directory, before: Manifest, now: float) -> Manifest:
    dirty_since = None
    if directory.dirty_files or directory.deletions:
        since, shown = now - directory.dirty_seconds, parse_time(before.get("dirtySince"))
        # It is worked out from two clocks, and its jitter would be a write in every round.
        dirty_since = format_time(shown if abs(since - shown) < _CLOCK_TOLERANCE else since)
    share = directory.preloaded
    figures = BackingFigures(
        files=directory.files,
        size=format_size(directory.size),
        resident_files=directory.resident_files,
        resident=format_size(directory.resident),
        dirty_files=directory.dirty_files,
        dirty=format_size(directory.dirty),
        dirty_since=dirty_since,
        conflicting_files=directory.conflicts,
        refused_keys=directory.refused,
        preloaded=None if share is None else f"{math.floor(share * 100)}%",
    )
    return refreshed(figures.manifest(), before, now, _FIGURES, _COUNTS)


def last_figures(before: Manifest) -> Manifest:
    return refreshed(None, before, 0, _FIGURES, _COUNTS)


def backing_faults(figures: Manifest, directory: Directory | None) -> list[Blocker]:
    faults = []
    if count := figures.get("conflictingFiles"):
        cause = (
            f"{count} changes are held back, because their objects were changed in the bucket too"
        )
        faults.append(Blocker("Conflicts", f"{cause}; `crail status` names them"))
    if directory and is_owed_files(directory) and not directory.servers:
        faults.append(Blocker("NoServer", f"{describe_debt(directory)}, and no server runs"))
    if count := figures.get("refusedKeys"):
        cause = f"{count} objects are left out, because their keys make no path"
        faults.append(Blocker("KeysRefused", f"{cause}; `crail status` names them"))
    return faults
