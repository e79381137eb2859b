"""A DataNode that is told to stop first has its only copies made elsewhere.

Unlike a drain, this is not journalled and ends with the session, so a DataNode that starts again is
an ordinary member. Time is short, so blocks that have a copy elsewhere are left for later repair.
"""

from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.namenode.state.placement import DISPOSABLE
from crail.namenode.state.planner import has_only_stopping_holders
from crail.namenode.state.repair import Repair

# How long writes that are open on it get to finish. Those that take longer fail at their `close`.
_WRITERS_SECONDS = 3.0
# How long the news of a restart holds, in case the restart never comes.
_RESTART_SECONDS = 60.0


def expect_restart(state: State, member: Member) -> None:
    member.restarts_until = state.clock.uptime + _RESTART_SECONDS


def hand_over(state: State, repair: Repair, member: Member) -> int:
    """Begins, unless it has begun. Returns how many blocks and writers are worth waiting for."""
    pool, now = state.pool, state.clock.uptime
    if now < member.restarts_until:
        return 0
    if member.stopping_since is None:
        member.stopping_since, member.lacking = now, 0
        pool.update_placement()
        repair.start_over()
    if not pool.placement.members or (member.lacking and not repair.is_under_way()):
        return 0  # What is left has nowhere to go.
    left = sum(
        max(count, 0)
        for (rule, numbers), count in pool.layouts.items()
        if member.number in numbers
        and rule[1] != DISPOSABLE
        and has_only_stopping_holders([pool.members[number] for number in numbers])
    )
    # A copy that is on its way to it may take the place of another.
    left += sum(task.target is not None for task in member.tasks.values())
    if now - member.stopping_since < _WRITERS_SECONDS:
        left += sum(member.number in lease.pages for lease in pool.leases.values())
    return left
