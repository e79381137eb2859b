"""Servers that keep all their state in the store, such as ObjectServers."""

from crail_operator.plan.members import Member
from crail_operator.plan.roles.base import JOIN_TIMEOUT, Role


class StatelessRole(Role):
    def may_be_healthy(self, member: Member) -> bool:
        cluster = self.cluster
        just_back = self.observed.now - cluster.up_since < JOIN_TIMEOUT
        waits_for_namenode = cluster.exists and (cluster.status is None or just_back)
        return self.serves(member) or (member.running and waits_for_namenode)

    def may_go(self, member: Member) -> bool:
        return True

    def may_force_delete(self, member: Member) -> bool:
        return True
