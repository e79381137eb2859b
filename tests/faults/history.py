"""Reads the workers' logs, and finds what the promises forbid in them."""

import bisect
import itertools
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.faults import contents

# After these a change may or may not have happened. "open" is a call whose process was killed.
UNKNOWN = {"ETIMEDOUT", "open"}
ALLOWED = {
    "write": {"ok", "ESTALE", "ENOENT", *UNKNOWN},
    "append": {"ok", "ESTALE", *UNKNOWN},
    "once": {"ok", "ESTALE", *UNKNOWN},
    "read": {"ok", "ESTALE", "ENOENT", *UNKNOWN},
    "late read": {"ok", "ESTALE", *UNKNOWN},
}


@dataclass
class Call:
    kind: str
    path: str
    began: float
    label: str | None = None
    ended: float = math.inf
    outcome: str = "open"
    right: bool = True
    error: str = ""


def load(logs):
    calls = {}
    for log in logs:
        # Only a kill can leave a last line without its newline.
        for line in log.read_bytes().split(b"\n")[:-1]:
            fields = json.loads(line)
            id, at = fields.pop("id"), fields.pop("at")
            if id not in calls:
                calls[id] = Call(began=at, **fields)
            else:
                ended = math.inf if fields["outcome"] in UNKNOWN else at
                vars(calls[id]).update(fields, ended=ended)
    return list(calls.values())


def violations(calls, appended):
    """`appended` lists the labels in the shared log as it was at the end."""
    by_path = defaultdict(list)
    for call in calls:
        by_path[call.path].append(call)
        if call.outcome not in ALLOWED[call.kind]:
            yield f"an error that may not happen: {call}"
        if not call.right:
            yield f"a late reader got wrong bytes: {call}"
    for of_one_path in by_path.values():
        yield from _stale_or_wrong_reads(of_one_path)
    yield from _lost_or_repeated_appends(by_path["/log"], Counter(appended))


def _stale_or_wrong_reads(calls):
    """A read returns a write that had begun, and that no finished write had replaced."""
    writes = [c for c in calls if c.kind == "write" and c.outcome in ("ok", *UNKNOWN)]
    by_label = defaultdict(list)
    by_label[None].append(Call("write", "", -math.inf, ended=-math.inf))
    for write in writes:
        by_label[write.label].append(write)
    finished = sorted((c for c in writes if c.outcome == "ok"), key=lambda call: call.ended)
    ends = [write.ended for write in finished]
    latest_begin = [-math.inf, *itertools.accumulate((write.began for write in finished), max)]
    for read in calls:
        if read.kind != "read" or read.outcome not in ("ok", "ENOENT"):
            continue
        replaced_before = latest_begin[bisect.bisect_left(ends, read.began)]
        sources = [write for write in by_label[read.label] if write.began < read.ended]
        if not sources:
            yield f"a read returned what was never written to its path: {read}"
        elif all(write.ended < replaced_before for write in sources):
            yield f"an acknowledged write was lost: {read}"


def _lost_or_repeated_appends(calls, found):
    if contents.WRONG in found:
        yield "the shared log holds bytes that nobody wrote"
    for call in calls:
        allowed = (1,) if call.outcome == "ok" else (0, 1) if call.outcome in UNKNOWN else (0,)
        if found[call.label] not in allowed:
            yield f"an append landed {found[call.label]} times: {call}"
