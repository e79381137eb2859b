"""When a claim or a pod may go although its NameNode is gone, or is another cluster's."""

import ast
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from crail.wire.status import Status
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, condition
from crail_operator.manifests import supporting
from crail_operator.plan.actions import Create, Delete, Notify, Patch, SetStatus
from crail_operator.plan.round import plan
from tests.lab.kube import ROOT
from tests.lab.objects import datanode, namenode, node, stored
from tests.unit.operator.test_removal import listed
from tests.unit.operator.views import new_pods, observed, template

JOINED = {names.CLUSTER_ID: "old", names.MEMBER_ID: "id0"}
KARPENTER = {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}
NEW_CLUSTER = Status(
    **dict.fromkeys(Status._fields, 0)
    | Status._field_defaults
    | {"cluster_id": "new", "datanodes": ()}
)


def claim_of(manifest, annotations=JOINED):
    built = template(manifest)
    claim = supporting.claim(built.resource, built.server, 0, annotations)
    return stored(claim) | {"status": {"phase": "Bound"}}


def pod_of(manifest):
    pod = template(manifest).member(0, "n0", 0)
    pod["metadata"]["annotations"] |= JOINED
    pod["spec"]["nodeName"] = "n0"
    return pod


JOURNAL = claim_of(namenode(storage={}), {names.CLUSTER_ID: "old"})


def outcome(resources, pods, claims, answer=None, nodes=None, **more):
    """The kinds that the DataNode's plan deletes, and its message."""
    stores = {Ref(Kind.NameNode, "default", "demo"): answer} if answer else {}
    nodes = nodes or [node("n0")]
    batches = plan(observed(resources, nodes, pods, claims=claims, stores=stores, **more))
    (actions,) = (batch.actions for batch in batches if batch.subject["kind"] == "DataNode")
    (status,) = (action.status for action in actions if isinstance(action, SetStatus))
    deleted = [action.target["kind"] for action in actions if isinstance(action, Delete)]
    return deleted, condition({"status": status}, "Ready")["message"]


@pytest.mark.parametrize("replicas", [0, 1])
def test_a_claim_with_blocks_of_another_cluster_goes_only_under_the_policy(replicas):
    disk = datanode(medium="Disk", replicas=replicas)
    deleted, message = outcome([namenode(), disk], [pod_of(disk)], [claim_of(disk)], NEW_CLUSTER)
    assert deleted == ["Pod"]
    assert ("keeps blocks of cluster old" in message) == bool(replicas)

    disk["spec"]["deletionPolicy"] = "Delete"
    deleted, _ = outcome([namenode(), disk], [pod_of(disk)], [claim_of(disk)], NEW_CLUSTER)
    assert deleted == ["PersistentVolumeClaim", "Pod"]


def test_blocks_in_memory_stay_for_as_long_as_their_journal_does():
    resources, pods = [namenode(), datanode()], [pod_of(datanode())]
    assert outcome(resources, pods, [JOURNAL], NEW_CLUSTER)[0] == []
    assert outcome(resources, pods, [], NEW_CLUSTER)[0] == ["Pod"]


def test_a_scale_down_loses_nothing_while_the_namenode_resource_is_away():
    memory, disk = datanode(replicas=0), datanode(replicas=0, medium="Disk")
    assert outcome([memory], [pod_of(memory)], [JOURNAL])[0] == []
    assert outcome([memory], [pod_of(memory), pod_of(namenode())], [])[0] == []
    assert outcome([memory], [pod_of(memory)], [])[0] == ["Pod"]
    assert outcome([disk], [pod_of(disk)], [claim_of(disk)])[0] == ["Pod"]
    # The operator may have been down for all the time in which this one was filled.
    assert outcome([namenode(), disk], [], [claim_of(disk, {})])[0] == []


@pytest.mark.parametrize(
    ("home", "entries", "goes"),
    [
        (node("n0", unschedulable=True), [listed(0, "drained", used=0)], False),
        (node("n0", taints=[KARPENTER]), [listed(0, "drained", used=0)], True),
        (node("other"), [], True),
        (node("other"), [listed(0, "dead")], False),
        (node("other"), None, False),
    ],
    ids=["cordoned", "being removed", "gone", "gone with only copies", "gone, NameNode silent"],
)
def test_a_drained_claim_does_not_wait_for_a_node_that_will_not_return(home, entries, goes):
    disk = datanode(medium="Disk")
    claim = claim_of(disk, JOINED | {names.LEAVING: "n0 is cordoned"})
    claim["spec"]["volumeName"] = "v"
    rule = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["n0"]}
    answer = entries is not None and NEW_CLUSTER._replace(cluster_id="old", datanodes=entries)
    nodes, volumes = [home, node("n1")], {"v": [{"matchExpressions": [rule]}]}
    deleted, _ = outcome([namenode(), disk], [], [claim], answer, nodes, volumes=volumes)
    assert deleted == ["PersistentVolumeClaim"] * goes


def test_a_namenode_that_is_applied_again_starts_on_no_journal_but_its_own():
    (pod,) = new_pods(observed([namenode(storage={})], [node("n0")], claims=[JOURNAL]))
    assert "--cluster-id=old" in pod["spec"]["containers"][0]["args"]


def test_an_unlabelled_claim_is_kept_only_by_a_namenode_of_the_release_that_runs_on_it():
    manifest = namenode(storage={})
    brought = stored(Kind.PersistentVolumeClaim.manifest({"name": "demo-namenode-0"}))

    def actions(*pods):
        return plan(observed([manifest], [node("n0")], pods, claims=[brought]))[0].actions

    assert not [a for a in actions() if isinstance(a, Create) and a.manifest["kind"] == "Pod"]
    assert [a.reason for a in actions() if isinstance(a, Notify)] == ["NameInUse"]
    old_pod = pod_of(manifest)
    old_pod["spec"]["volumes"] = template(manifest).pod["spec"]["volumes"]
    assert Patch(brought, {"metadata": {"labels": JOURNAL["metadata"]["labels"]}}) in actions(
        old_pod
    )


@pytest.mark.parametrize(("missing", "stake"), [(0, "a copy elsewhere)"), (1, "keep its claim)")])
def test_a_failing_datanode_says_whether_its_arena_may_be_given_up(missing, stake):
    disk = datanode(medium="Disk")
    exited = {"terminated": {"exitCode": 1, "message": "Error: the arena has been cut short"}}
    pod = pod_of(disk) | {"status": {"containerStatuses": [{"name": "crail", "state": exited}]}}
    answer = NEW_CLUSTER._replace(cluster_id="old", datanodes=[listed(0, "dead")], missing=missing)
    deleted, message = outcome([namenode(), disk], [pod], [claim_of(disk)], answer)
    assert deleted == []
    assert message.startswith("demo-datanode-0: the arena has been cut short (")
    assert message.endswith(stake)


def test_no_message_advises_a_loss():
    advice = re.compile(
        r"(^|[:;,]|\bor|\band) ?(delete|remove|wipe) (its|the|it\b(?!, or set)|files)(?! image)"
    )
    found = []
    for path in (ROOT / "operator/crail_operator").rglob("*.py"):
        tree = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {id(each.value) for each in tree if isinstance(each, ast.Expr)}
        texts = (
            each for each in tree if isinstance(each, ast.Constant) and id(each) not in docstrings
        )
        found += [text.value for text in texts if advice.search(str(text.value))]
    assert found == []


def test_the_kubernetes_client_that_sends_no_token_from_a_pod_is_ruled_out():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["optional-dependencies"]["operator"])
    (client,) = (each.specifier for each in wanted if each.name == "kubernetes")
    assert list(client.filter(["31.0.0", "36.0.0", "37.0.3"])) == ["31.0.0", "37.0.3"]
