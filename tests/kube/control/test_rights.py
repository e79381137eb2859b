"""What a namespace's users may do, and what its policies and neighbours may do to the members."""

from crail_operator.api.objects import condition, is_deleting
from tests.kube.control.waits import scheduled
from tests.lab.kube import MEMBER_CLASS, POLL, CommandError
from tests.lab.objects import VF, backing, datanode, namenode, node, objectserver, pod
from tests.waiting import until

HOST_ROOT = {"spec": {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}}
GUARDED = {
    "podTemplate needs the right to create pods": datanode(
        "a", podTemplate={"spec": {"serviceAccountName": "deployer"}}
    ),
    "image needs": objectserver("b", image="mine:1"),
    "localAccess needs": datanode("c", localAccess=True),
    "rdma needs": datanode("d", rdma={"resourceName": VF}),
    "tolerations needs": datanode("e", placement={"tolerations": [{"operator": "Exists"}]}),
    "right to get that Secret": namenode("f", tokenSecretRef={"name": "database"}),
    "right to create NetworkPolicies": namenode("g", networkPolicy={}),
    "right to patch the NameNode's Service": namenode("i", replicas=2, storage={}),
    "right to delete claims": namenode("h", deletionPolicy="Delete"),
    "url needs the right to create pods": backing("j", secretRef={"name": "keys"}),
}


def refusal(call, *args, **options):
    """The error of a call that fails, or ""."""
    try:
        call(*args, **options)
    except CommandError as error:
        return str(error)
    return ""


def test_the_usual_roles_cover_the_resources_and_nothing_of_the_clusters(kube):
    def may(user, request):
        return not refusal(kube.kubectl, "auth", "can-i", *request.split(), f"--as={user}")

    for role in ("view", "edit", "admin"):
        kube.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    until(lambda: may("view", "list datanodes"), what="the roles to aggregate", interval=POLL)
    kube.apply(namenode(), datanode(), *GUARDED.values(), verb=("apply", "--as=edit"))
    kube.kubectl("scale", "datanode/demo", "--replicas=0", "--as=edit")
    assert "datanode.crail.dev/demo" in kube.kubectl("get", "crail", "--as=view")
    assert not may("view", "patch datanodes")
    assert not may("admin", "patch namenodes --subresource=status")
    assert not may("admin", "delete crailnodes")
    kube.kubectl("delete", "crail", "--all", "--wait=false", "--as=admin")


def test_a_field_that_directs_the_operators_rights_needs_those_rights(kube):
    kinds = "--resource=namenodes,namenodes/scale,datanodes,objectservers,backings"
    kube.kubectl("create", "role", "crail", "--verb=get,create,patch", kinds)
    kube.kubectl("create", "rolebinding", "crail", "--role=crail", "--user=kim")
    as_kim = "apply", "--as=kim"
    kube.apply(namenode(storage={}), datanode(), objectserver(), verb=as_kim)
    refused = refusal(kube.apply, *GUARDED.values(), verb=as_kim)
    assert [cause for cause in GUARDED if cause not in refused] == []
    assert len(kube.get("crail")["items"]) == 3
    scale = "scale", "namenode/demo", "--replicas=2", "--as=kim"
    assert "right to patch the NameNode's Service" in refusal(kube.kubectl, *scale)

    # What someone else has set does not stand in the way of other changes, but cannot be altered.
    kube.apply(*GUARDED.values())
    kube.apply(
        *(each | {"spec": each["spec"] | {"rpc": {"polling": True}}} for each in GUARDED.values()),
        verb=as_kim,
    )
    changed = {"spec": {"podTemplate": HOST_ROOT}}
    assert "right to create pods" in refusal(kube.patch, "datanode/a", changed, "--as=kim")
    for change in {"writeBack": True}, {"secretRef": None}, {"serviceAccountName": "deployer"}:
        refused = refusal(kube.patch, "backing/j", {"spec": change}, "--as=kim")
        assert f"{next(iter(change))} needs the right to create pods" in refused
    kube.kubectl("create", "role", "pods", "--verb=create", "--resource=pods")
    kube.kubectl("create", "rolebinding", "pods", "--role=pods", "--user=kim")
    other_keys = {"spec": {"secretRef": {"name": "database"}}}
    until(lambda: "get that Secret" in refusal(kube.patch, "backing/j", other_keys, "--as=kim"))


def test_whoever_deletes_a_backing_with_dirty_files_is_told_that_they_stay(kube):
    # No operator may put its own figures in their place, so the spec is one that it cannot run.
    kube.apply(backing(podTemplate={"containers": []}))
    kube.patch("backing/demo", {"status": {"dirtyFiles": 3}}, "--subresource=status")
    warning = refusal(kube.kubectl, "delete", "backing/demo", "--warnings-as-errors")
    assert "3 dirty files have not reached the bucket. They stay in the store" in warning
    assert kube.get("backing/demo") is None


def fixed_ids_policy(namespace):
    """Refuses what OpenShift's restricted policy refuses, in its words."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    constraints = {
        "resourceRules": [rule | {"resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
    }
    validations = [
        {
            "expression": f"!object.spec.?securityContext.?{field}.hasValue()",
            "message": f"{field}: Invalid value: must be in the ranges: [1000680000, 1000689999]",
            "reason": "Forbidden",
        }
        for field in ("runAsUser", "fsGroup")
    ]
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": namespace}}
    policy = {"matchConstraints": constraints, "validations": validations}
    binding = {"policyName": namespace, "validationActions": ["Deny"]}
    return (
        head | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )


def test_members_obey_a_namespace_that_assigns_ids_and_forbids_the_host(kube, operator):
    kube.apply(node("n1"), *fixed_ids_policy(kube.namespace))
    fixed = pod("fixed", "n1", securityContext={"runAsUser": 10001})
    until(
        lambda: "in the ranges" in refusal(kube.apply, fixed, verb=("create", "--dry-run=server")),
        what="the policy to take effect",
        interval=POLL,
    )
    level = "pod-security.kubernetes.io/enforce=restricted"
    kube.kubectl("label", "namespace", kube.namespace, level)
    kube.apply(namenode(), datanode(), objectserver(), datanode("host", podTemplate=HOST_ROOT))
    kube.await_reason("datanode/host", "RequestFailed", "hostPath")
    for component in ("namenode", "datanode", "objectserver"):
        scheduled(kube, 1, component)
    for member in kube.items("pods").values():
        assert member["spec"]["securityContext"]["runAsNonRoot"]


def test_a_job_of_higher_priority_preempts_no_member_and_no_member_preempts(kube, operator):
    kube.apply(node("n1", {"memory": "2Gi"}), namenode(), datanode(capacity="1Gi"))
    scheduled(kube, 1)
    kube.kubectl("create", "priorityclass", kube.namespace, "--value=100000000")
    kube.apply(pod("urgent", None, {"memory": "1Gi"}, priorityClassName=kube.namespace))
    until(
        lambda: (
            "No preemption victims"
            in condition(kube.get("pod/urgent"), "PodScheduled").get("message", "")
        ),
        what="the scheduler's verdict",
        interval=POLL,
    )
    for member in kube.items("pods", "-l=crail.dev/cluster").values():
        assert not is_deleting(member)
        assert member["spec"]["priorityClassName"] == MEMBER_CLASS
        assert member["spec"]["preemptionPolicy"] == "Never"
