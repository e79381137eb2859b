"""All that differs between kinds of member, as far as the planner is concerned.

The passes are the same for every kind, and put their questions to a `Role`. To add a kind, give it
a role here. One whose servers keep no state can use `StatelessRole` as it is.
"""

from crail_operator.api.names import Kind
from crail_operator.api.resource import Resource
from crail_operator.plan.observed import Observed
from crail_operator.plan.roles.backing import BackingRole
from crail_operator.plan.roles.base import Role
from crail_operator.plan.roles.datanode import DataNodeRole
from crail_operator.plan.roles.namenode import NameNodeRole
from crail_operator.plan.roles.replicated import ReplicatedNameNodeRole, is_replicated
from crail_operator.plan.roles.stateless import StatelessRole

ROLES: dict[Kind, type[Role]] = {
    Kind.NameNode: NameNodeRole,
    Kind.DataNode: DataNodeRole,
    Kind.ObjectServer: StatelessRole,
    Kind.Backing: BackingRole,
}


def role_of(resource: Resource, observed: Observed) -> Role:
    role = ReplicatedNameNodeRole if is_replicated(resource, observed) else ROLES[resource.ref.kind]
    return role(resource, observed)
