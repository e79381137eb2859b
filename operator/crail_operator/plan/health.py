"""What a resource's status says of the store: its space, and the blocks that lack copies.

The figures stay as they were last seen while the NameNode does not answer, so that an outage
neither raises an alarm about data nor calls one off.
"""

from collections.abc import Iterable, Sequence

from crail.wire.quantities import format_size
from crail.wire.status import MemberStatus, Status
from crail_operator.api.names import Manifest
from crail_operator.api.objects import format_time, parse_time
from crail_operator.plan.actions import Blocker
from crail_operator.plan.messages import one_line

# A busy store changes at every moment, and each new figure is a write to the API server.
_REFRESH_SECONDS = 5
_SPACE = "used", "free"
_COUNTS = "missingBlocks", "underReplicatedBlocks"
_NAMES_SHOWN = 3


def space_figures(entries: Iterable[MemberStatus] | None, before: Manifest, now: float) -> Manifest:
    """The status fields for the space of these DataNodes, which are None if they are unknown."""
    return refreshed(None if entries is None else _space(entries), before, now, _SPACE, ())


def store_figures(store: Status | None, before: Manifest, now: float) -> Manifest:
    """The status fields for a whole cluster."""
    if store is None:
        return refreshed(None, before, now, _SPACE + _COUNTS, _COUNTS)
    counts = dict(zip(_COUNTS, (store.missing, store.under_replicated), strict=True))
    if any(entry.rejoining and entry.used for entry in store.datanodes):
        # The NameNode has just started, and cannot yet tell whether those blocks are in reach.
        counts = {key: max(count, before.get(key, 0)) for key, count in counts.items()}
    return refreshed(_space(store.datanodes) | counts, before, now, _SPACE + _COUNTS, _COUNTS)


def store_faults(figures: Manifest, store: Status | None) -> list[Blocker]:
    """The reasons for `Degraded` that lie with the blocks and the DataNodes, the worst first."""
    missing, short = (figures.get(key, 0) for key in _COUNTS)
    entries, faults = store.datanodes if store else (), []
    counts = f"blocks missing: {missing}, short of copies: {short}"
    if missing:
        advice = "`crail fsck` names the files, which are lost unless their DataNodes return"
        faults.append(Blocker("BlocksMissing", f"{counts}; {advice}"))
    elif short:
        advice = "they are copied again where there is room"
        faults.append(Blocker("BlocksUnderReplicated", f"{counts}; {advice}"))
    if failing := sorted(e.name or e.id for e in entries if e.disk_fails and e.state != "drained"):
        who = one_line(", ".join(failing[:_NAMES_SHOWN]))
        more = f" and {len(failing) - _NAMES_SHOWN} more" * (len(failing) > _NAMES_SHOWN)
        advice = "run `crail drain` on such a member before you give it a new claim"
        faults.append(Blocker("DiskFailing", f"the disk of {who}{more} fails writes; {advice}"))
    return faults


def _space(entries: Iterable[MemberStatus]) -> Manifest:
    present = [entry for entry in entries if entry.shown_state != "dead"]
    writable = [entry for entry in present if entry.shown_state in ("live", "joining")]
    return {
        "used": format_size(sum(entry.used for entry in present)),
        "free": format_size(sum(entry.capacity - entry.used for entry in writable)),
    }


def refreshed(
    figures: Manifest | None,
    before: Manifest,
    now: float,
    keys: Sequence[str],
    urgent: Sequence[str],
) -> Manifest:
    """The fields to show. A change waits its turn, unless an `urgent` count leaves or reaches 0."""
    shown = {key: before[key] for key in (*keys, "lastUpdateTime") if key in before}
    if figures is None or all(figures.get(key) == shown.get(key) for key in keys):
        return shown
    is_news = any(bool(figures.get(key)) != bool(shown.get(key)) for key in urgent)
    # The time may be that of another replica, whose clock is ahead of ours.
    if is_news or abs(now - parse_time(shown.get("lastUpdateTime"))) >= _REFRESH_SECONDS:
        return figures | {"lastUpdateTime": format_time(now)}
    return shown
