"""What NameNodes need to fail over: a Lease, and the rights to it and to their Service."""

from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, dig
from crail_operator.api.resource import Resource

_PLUGIN = "crail_operator.kube.arbiter:LeaseArbiter"
_RBAC = "rbac.authorization.k8s.io"


def arguments(namenode: Resource) -> list[str]:
    return [
        f"--arbiter={namenode.ref.namespace}/{namenode.prefix}",
        f"--arbiter-plugin={_PLUGIN}",
        "--name=$(POD_NAME)",
        "--advertise=$(POD_IP)",
    ]


def has_arbiter(pod: Manifest | None) -> bool:
    containers = dig(pod, "spec", "containers") or ()
    return any(f"--arbiter-plugin={_PLUGIN}" in each.get("args", ()) for each in containers)


def lease(namenode: Resource) -> Manifest:
    """It begins empty, and only the members write its record. It is kept with their claims."""
    return Kind.Lease.manifest(namenode.metadata(namenode.prefix, is_data=True))


def rights_refs(lease: Ref) -> list[Ref]:
    return [
        lease._replace(kind=kind) for kind in (Kind.ServiceAccount, Kind.Role, Kind.RoleBinding)
    ]


def rights(namenode: Resource, accounts: set[str]) -> list[Manifest]:
    """`accounts` are those of the pods, since a podTemplate may name one of the user's."""
    name, namespace = namenode.prefix, namenode.ref.namespace
    rules = [
        {
            "apiGroups": [kind.api_version.rpartition("/")[0]],
            "resources": [kind.plural],
            "resourceNames": [name],
            "verbs": ["get", "patch"],
        }
        for kind in (Kind.Lease, Kind.Service)
    ]
    subjects = [
        {"kind": Kind.ServiceAccount.name, "name": account, "namespace": namespace}
        for account in sorted(accounts)
    ]
    role = {"apiGroup": _RBAC, "kind": Kind.Role.name, "name": name}
    return [
        *([Kind.ServiceAccount.manifest(namenode.metadata(name))] if name in accounts else []),
        Kind.Role.manifest(namenode.metadata(name), rules=rules),
        Kind.RoleBinding.manifest(namenode.metadata(name), roleRef=role, subjects=subjects),
    ]
