"""Says why a block found no place, and whether waiting may help. Leases in doubt give way."""

import errno

from crail.namenode.state import changes as c
from crail.namenode.state import eviction, holds
from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.namenode.state.placement import CopyRule
from crail.wire.arena import PAGE
from crail.wire.errors import path_error
from crail.wire.quantities import format_size


def no_room(state: State, path: str, pages: int, rule: CopyRule, placed: list[Member]) -> OSError:
    """The error for a block that only the members `placed` have room for: EAGAIN or ENOSPC."""
    tier, is_default, copies = rule[0] or 0, rule[1] is None, state.pool.placement.required(rule)
    hosts = {member.registration.location for member in placed} if is_default else set()
    others = [
        m
        for m in state.pool.members.values()
        if m.registration.tier >= tier
        and not (m.draining or m in placed or m.registration.location in hosts)
    ]
    away = [m for m in others if (m.disk_fails or m.is_stopping if m.online else not m.lost)]
    away = [m for m in away if m.will_have_free(pages) or m.cached_pages >= pages]
    if len(placed) + len(away) >= copies:
        names = ", ".join(member.registration.id for member in away[:3])
        which = "whose disk fails" if away[0].online and away[0].disk_fails else "that is down"
        return path_error(errno.EAGAIN, path, f"waiting for a DataNode {which} ({names})")
    if state.names.is_sweeping:
        return path_error(errno.EAGAIN, path, "removed files are still being freed")
    live = [member for member in others if member.online and not member.disk_fails]
    where = f" in tier {tier} or above" if tier else ""
    if not is_default and (found := len(placed) + len(live)) < copies:
        cause = f"replication={copies} needs {copies} live DataNodes{where}, found {found}"
        remedy = "add DataNodes or lower replication (`crail status` shows their states)"
        return path_error(errno.ENOSPC, path, f"{cause}; {remedy}")
    if not live and not placed:
        cause = f"a live DataNode{where} is needed, found 0"
        return path_error(errno.ENOSPC, path, f"{cause}; `crail status` shows their states")
    if reason := holds.reason_to_wait(state):
        return path_error(errno.EAGAIN, path, reason)
    if error := eviction.reason_to_wait(state, path, pages, live):
        return error
    if _free_leases_in_doubt(state):
        return path_error(
            errno.EAGAIN, path, "writes from before the NameNode's restart hold the room"
        )
    return path_error(errno.ENOSPC, path, _full(state, pages, placed, live, is_default, where))


def _free_leases_in_doubt(state: State) -> bool:
    """Lapses the largest that its writer has had time to claim. False if none holds any room."""
    oldest = state.clock.uptime - state.settings.lease_seconds
    leases = state.pool.leases
    in_doubt = [lease for lease, held in leases.items() if held.client is None and held.pages]
    if overdue := [lease for lease in in_doubt if leases[lease].renewed_at < oldest]:
        state.record(
            c.LeaseLapsed(max(overdue, key=lambda lease: sum(leases[lease].pages.values())))
        )
    elif not in_doubt:
        state.presence.end_doubt_of_sessions()
    return bool(in_doubt)


def _full(
    state: State, pages: int, placed: list[Member], live: list[Member], is_default: bool, where: str
) -> str:
    """A copy lies on one member, so what counts is the most that any has, and not the sum."""
    free = max((member.pages - member.used_pages for member in live), default=0)
    what, who, remedy = "the next block", "no DataNode", "remove files or add DataNodes"
    if placed:
        what, remedy = f"copy {len(placed) + 1} of {what}", f"{remedy}, or lower replication"
        who = "no DataNode on another host" if is_default else "no other DataNode"
    # In whole KiB, since rounding could make the two look equal.
    lack = f"more than {free * PAGE >> 10}Ki free" if free < pages else "that in few enough pieces"
    cause = f"{what} needs {pages * PAGE >> 10}Ki, and {who}{where} has {lack}"
    # Those return when this write fails, which explains why the store then shows free space.
    if held := sum(sum(lease.pages.values()) for lease in state.pool.leases.values()):
        cause += f" (unfinished writes hold {format_size(held * PAGE)})"
    if kept := len(state.names.kept.versions):
        cause += f" ({kept} removed or replaced files are still open on a mount)"
    if any(backing.pins for backing in state.backings.by_id.values()):
        remedy = f"end pins with `crail free`, {remedy}"
    return f"the store is full: {cause}; {remedy}"
