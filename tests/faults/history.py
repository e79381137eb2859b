"""Reads the workers' logs, and finds in them what the promises of docs/failures.md forbid."""

import bisect
import itertools
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.faults import contents

# After these a change may or may not have happened. "open" is a call whose process was killed,
# and "unmounted" one whose mount was.
UNKNOWN = {"ETIMEDOUT", "open", "unmounted"}
ALLOWED = {
    "write": {"ok", "ESTALE", "ENOENT", *UNKNOWN},
    "append": {"ok", "ESTALE", *UNKNOWN},
    "once": {"ok", "ESTALE", *UNKNOWN},
    "read": {"ok", "ESTALE", "ENOENT", *UNKNOWN},
    "measure": {"ok", "ENOENT", *UNKNOWN},
    "late read": {"ok", "ESTALE", *UNKNOWN},
    "held read": {"ok", *UNKNOWN},
    "cold read": {"ok", *UNKNOWN},
    "persist": {"ok", "ENOENT", *UNKNOWN},
    "free": {"ok", "ENOENT", *UNKNOWN},
}


@dataclass
class Call:
    kind: str
    path: str
    began: float
    label: str | None = None
    ended: float = math.inf
    outcome: str = "open"
    size: int = 0
    right: bool = True
    error: str = ""
    wall_time: float = 0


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
            yield f"a reader got wrong bytes: {call}"
    for of_one_path in by_path.values():
        yield from _stale_or_wrong_reads(of_one_path)
    yield from _shrinking(by_path["/log"])
    appends = [call for call in by_path["/log"] if call.kind == "append"]
    yield from _lost_or_repeated_appends(appends, Counter(appended))


def _stale_or_wrong_reads(calls):
    """A read returns a write that had begun, and that was not known to have been replaced.

    A write has taken effect by the time that it is acknowledged or first read, whichever is sooner.
    It is known to be replaced when a call that began after that has ended, with another label.
    """
    reads = [call for call in calls if _is_read(call)]
    writes = [c for c in calls if c.kind == "write" and c.outcome in ("ok", *UNKNOWN)]
    by_label, first_read = defaultdict(list), {}
    for write in Call("write", "", -math.inf, ended=-math.inf), *writes:
        by_label[write.label].append(write)
    for read in reads:
        # Removals share the label None, so a read does not tell which of them it has seen.
        if read.label is not None:
            first_read[read.label] = min(read.ended, first_read.get(read.label, math.inf))
    acknowledged = _Witnesses([write for write in writes if write.outcome == "ok"])
    shown = _Witnesses([*acknowledged.calls, *reads])
    for read in reads:
        sources = [write.ended for write in by_label[read.label] if write.began < read.ended]
        if not sources:
            yield f"a read returned what was never written to its path: {read}"
        elif max(sources) < acknowledged.latest_begin_before(read):
            yield f"an acknowledged write was lost: {read}"
        elif min(max(sources), first_read.get(read.label, math.inf)) < shown.latest_begin_before(
            read
        ):
            yield f"a read went back: {read}"


def _is_read(call):
    """A removal that finds nothing has read as much."""
    if call.kind == "write":
        return call.label is None and call.outcome == "ENOENT"
    return call.kind == "read" and call.outcome in ("ok", "ENOENT")


class _Witnesses:
    """Calls, each of which shows that its path had its label at some moment while it ran."""

    def __init__(self, calls):
        self.calls = sorted(calls, key=lambda call: call.ended)
        # For each number of calls that have ended, the two labels with the latest beginnings.
        self._latest = [{}]
        for call in self.calls:
            latest = self._latest[-1]
            latest = latest | {call.label: max(call.began, latest.get(call.label, -math.inf))}
            self._latest.append(dict(sorted(latest.items(), key=lambda item: item[1])[-2:]))

    def latest_begin_before(self, read):
        """Of those with another label that had ended when `read` began."""
        count = bisect.bisect_left(self.calls, read.began, key=lambda call: call.ended)
        others = (began for label, began in self._latest[count].items() if label != read.label)
        return max(others, default=-math.inf)


def _shrinking(calls):
    """The shared log only grows."""
    sizes = [call for call in calls if call.kind == "measure" and call.outcome not in UNKNOWN]
    sizes.sort(key=lambda call: call.ended)
    largest = [0, *itertools.accumulate((call.size for call in sizes), max)]
    for call in sizes:
        if call.size < largest[bisect.bisect_left(sizes, call.began, key=lambda c: c.ended)]:
            yield f"a read went back: {call}"


def _lost_or_repeated_appends(calls, found):
    if contents.WRONG in found:
        yield "the shared log holds bytes that nobody wrote"
    for call in calls:
        allowed = (1,) if call.outcome == "ok" else (0, 1) if call.outcome in UNKNOWN else (0,)
        if found[call.label] not in allowed:
            yield f"an append landed {found[call.label]} times: {call}"
