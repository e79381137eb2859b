"""Checks the versions that a bucket has kept against promise 11 of docs/failures.md."""

import math
from collections import defaultdict
from typing import NamedTuple

from tests.faults import contents
from tests.faults.history import UNKNOWN, Call

# S3 gives times in whole milliseconds.
_TICK = 0.001


class Version(NamedTuple):
    wall_time: float
    label: str | None  # None for a deletion.


def persisted_reads(calls, versions, keys):
    """A `persist` that has returned is a read of its files, whose result is in the bucket."""
    for call in calls:
        if call.kind == "persist" and call.outcome == "ok":
            for key in (key for key in keys if f"{key}/".startswith(f"{call.path}/")):
                seen = [each for each in versions.get(key, ()) if each.wall_time <= call.wall_time]
                label = seen[-1].label if seen else None
                outcome = "ok" if label else "ENOENT"
                yield Call(
                    "read", key, call.began, label, call.ended + _TICK, outcome, error="persist"
                )


def violations(calls, versions, keys, untouched):
    """`versions` has those of each path, oldest first. `untouched` has labels that must stay."""
    writes = defaultdict(list)
    for call in calls:
        if call.kind == "write" and call.outcome in ("ok", *UNKNOWN):
            writes[call.path].append(call)
    for path, of_path in versions.items():
        if any(version.label == contents.WRONG for version in of_path):
            yield f"the bucket has held a torn object at {path}"
    for key in keys:
        yield from _out_of_order(key, writes[key], versions.get(key, ()))
    for label in untouched:
        found = [version.label for version in versions.get(contents.path_of(label), ())]
        if found[-1:] != [label]:
            yield f"an object that had to stay was overwritten or deleted: {label}, now {found}"


def _out_of_order(key, writes, versions):
    """Each version is a client's write, which was not over before an earlier version's began."""
    earliest = -math.inf
    for version in versions:
        sources = [write for write in writes if write.label == version.label]
        if possible := [write.began for write in sources if write.ended >= earliest]:
            earliest = max(earliest, min(possible))
        elif version.label is None:
            yield f"an object was deleted that no client had removed: {key}, {version}"
        elif sources:
            yield f"the bucket went back: {key}, {version}"
        elif version.label != contents.WRONG:
            yield f"the bucket holds what was never written to its path: {key}, {version}"
