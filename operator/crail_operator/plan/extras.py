"""Starts an extra member for a drain that lacks room.

It takes the first number past `replicas`, and an annotation tells it from a member that is left
from a scale-down. It stays while any regular member has yet to go or to serve. Then it is surplus
like any other, and is drained in its turn.
"""

import itertools

from crail_operator.api import names
from crail_operator.api.objects import annotation, is_deleting
from crail_operator.plan.actions import Blocker
from crail_operator.plan.members import Member
from crail_operator.plan.messages import one_line
from crail_operator.plan.resource_plan import ResourcePlan

# More than one is needed only if the spec changes again, or an extra's own node is cordoned.
_MOST_EXTRAS = 3


def extras_to_keep(plan: ResourcePlan) -> list[Member]:
    role, extras = plan.role, _extras(plan)
    if not extras or not _are_needed(plan):
        return []
    staying = [member for member in extras if not role.reason_to_leave_node(member)]
    return [member for member in staying if role.serves(member) or _is_current(plan, member)]


def wait_for_extra(plan: ResourcePlan, leaving: Member, lack: str, would_help: bool) -> Blocker:
    """Starts an extra member if that would end the lack of room. Returns what the drain awaits."""
    extras = _extras(plan)
    if leaving.ordinal >= plan.resource.replicas and not (leaving in extras and _are_needed(plan)):
        return Blocker("NoRoom", lack)  # Fewer members are what was asked for.
    current = [member for member in extras if _is_current(plan, member)]
    if starting := next((member for member in current if not plan.role.serves(member)), None):
        return Blocker("Updating", f"waits for {starting.name}, an extra member for its blocks")
    if current or not would_help or len(extras) >= _MOST_EXTRAS:
        return Blocker("NoRoom", lack)
    if (admission := plan.admission) is None:
        return Blocker("Updating", "waits for an extra member for its blocks")
    if refusal := admission.refusal_without(list(plan.placeholders.values())):
        return Blocker("NoRoom", f"{lack} (an extra member would be refused: {one_line(refusal)})")

    ref, observed = plan.resource.ref, plan.observed
    taken = observed.pods_of(ref).keys() | observed.claims_of(ref).keys()
    ordinal = next(n for n in itertools.count(plan.resource.replicas) if n not in taken)
    extra = Member(ordinal, plan.resource.member_name(ordinal), None, None, is_new_extra=True)
    plan.members.append(extra)
    return Blocker("Updating", f"waits for {extra.name}, an extra member for its blocks")


def _extras(plan: ResourcePlan) -> list[Member]:
    return [
        member
        for member in plan.members
        if member.ordinal >= plan.resource.replicas and annotation(member.data_owner, names.EXTRA)
    ]


def _are_needed(plan: ResourcePlan) -> bool:
    role = plan.role
    return any(
        not role.serves(each) or role.reason_to_leave_node(each) or role.reason_to_replace(each)
        for each in plan.members
        if each.ordinal < plan.resource.replicas
    )


def _is_current(plan: ResourcePlan, member: Member) -> bool:
    """Whether it is as good as a new extra member would be."""
    if member.pod is None:
        return not is_deleting(member.claim)  # It is about to get a new pod.
    is_outdated = annotation(member.pod, names.DIGEST) != plan.template.digest
    return member.active and not is_outdated and not plan.role.reason_to_leave_node(member)
