"""What a new operator does with the last release's pods, whose protocol it does not speak."""

import pytest

from crail.wire.status import Status
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, condition, format_time
from crail_operator.api.resource import Resource
from crail_operator.plan.actions import Delete, Patch, SetStatus
from crail_operator.plan.installed import installed_by
from crail_operator.plan.members import Member
from crail_operator.plan.roles import ROLES
from crail_operator.plan.round import plan
from tests.lab.objects import VF, datanode, namenode, node, objectserver, stored
from tests.unit.operator.views import NOW, SETTINGS, observed

OLD, NEW = "crail-operator:0.1.0", SETTINGS.image
REFUSES_OPERATOR = "the client speaks protocol 2 and the server 1; upgrade the older of the two"
REFUSES_MEMBER = "Error: the client speaks protocol 1 and the server 2; upgrade the older"
ANSWERS = Status(
    **dict.fromkeys(Status._fields, 0)
    | Status._field_defaults
    | {"cluster_id": "c", "datanodes": ()}
)
UNPINNED = namenode(), datanode(replicas=2), objectserver()
ITS_TURN = {"installed": installed_by(SETTINGS).manifest()}

TUNED = {
    "rdma": {"resourceName": VF, "network": "sriov"},
    "rpc": {"affinity": [0, 2], "polling": True},
    "resources": {"requests": {"cpu": "1"}, "limits": {"memory": "2Gi"}},
    "placement": {"nodeSelector": {"a": "b"}, "tolerations": [{"key": "gpu"}]},
    "podTemplate": {"spec": {"hostNetwork": True}},
}
# The API server wrote the release's defaults into every NameNode that left them out.
RELEASED_DEFAULTS = {"replication": 1, "sync": "interval"}
# The release computed these digests. If one changes, an upgrade replaces those pods: never update
# them, but see the top of manifests/pods.py.
RELEASED_DIGESTS = [
    (Kind.NameNode.manifest({"name": "demo"}, spec=RELEASED_DEFAULTS), "ef26235523f29dc3"),
    (namenode(**RELEASED_DEFAULTS), "ab1d72985e56800d"),
    (
        namenode(replication=2, sync="always", blockSize="4Mi", storage={}, **TUNED),
        "191786a44859b90d",
    ),
    (datanode(), "ced636cf77dcdbea"),
    (datanode(localAccess=True, tier=3), "fb09eaaa4906479d"),
    (datanode(medium="Disk"), "1f4c1ae54476432e"),
    (datanode(medium="HugePages", **TUNED), "a3a728cae1b6d3d5"),
    (objectserver(), "01324d46dd8dd078"),
    (objectserver(**TUNED), "7855b5693a40ca88"),
]


@pytest.mark.parametrize(("manifest", "digest"), RELEASED_DIGESTS)
def test_no_pod_of_the_release_becomes_stale(manifest, digest):
    role = role_of(manifest)
    assert role.digest_for(Member(0, "", role.template.pod, None)) == digest


def role_of(manifest):
    return ROLES[Ref.to(manifest).kind](
        Resource.parse(stored(manifest)), observed([namenode(), manifest], [])
    )


def pod(manifest, ordinal, image, state="ready", seconds_since_exit=5):
    """A member's pod. It is ready, restarting, exited (on the mismatch) or retrying after that."""
    built = role_of(manifest).template.member(ordinal, "n0", ordinal)
    built["spec"]["nodeName"] = "n0"
    built["metadata"]["annotations"][names.IMAGE] = image
    if state == "restarting":
        built["metadata"]["annotations"][names.RESTARTING] = f"c://1 {format_time(NOW)}"
    container = {"name": "crail", "containerID": "c://1", "state": {"running": {"startedAt": ""}}}
    exited = {"terminated": {"exitCode": 1, "message": REFUSES_MEMBER}}
    exited["terminated"]["finishedAt"] = format_time(NOW - seconds_since_exit)
    container |= {"exited": {"state": exited}, "retrying": {"lastState": exited}}.get(state, {})
    ready = {"type": "Ready", "status": str(state in ("ready", "restarting"))}
    return built | {"status": {"containerStatuses": [container], "conditions": [ready]}}


def outcome(answer, *pods, resources=UNPINNED):
    """The pods that get a new image, and each kind's Ready condition. No pod may be deleted."""
    stores = {Ref(Kind.NameNode, "default", "demo"): answer} if answer else {}
    restarted, conditions = [], {}
    resources = [resources[0] | {"status": ITS_TURN}, *resources[1:]]
    for batch in plan(observed(resources, [node("n0")], pods, stores=stores)):
        for action in batch.actions:
            assert not isinstance(action, Delete)
            if isinstance(action, Patch) and "containers" in action.changes.get("spec", {}):
                restarted.append(action.target["metadata"]["name"].removeprefix("demo-"))
            if isinstance(action, SetStatus):
                conditions[batch.subject["kind"]] = condition({"status": action.status}, "Ready")
    return sorted(restarted), conditions


def others(*states):
    kinds = [(datanode(), 0), (datanode(), 1), (objectserver(), 0)]
    return [pod(*kind, OLD, state) for kind, state in zip(kinds, states, strict=True)]


@pytest.mark.parametrize("answer", [REFUSES_OPERATOR, "no answer in 3 s", None])
def test_the_namenode_goes_first_and_needs_to_give_no_answer(answer):
    serving = others("ready", "ready", "ready")
    restarted, conditions = outcome(answer, pod(namenode(), 0, OLD), *serving)
    assert restarted == ["namenode-0"]
    assert {ready["reason"] for ready in conditions.values()} == {"Updating"}
    assert outcome(answer, pod(namenode(), 0, NEW, "restarting"), *serving)[0] == []


@pytest.mark.parametrize("answer", [ANSWERS, "no answer in 3 s"])
def test_then_servers_that_work_take_turns_and_those_that_were_refused_do_not(answer):
    upgraded = pod(namenode(), 0, NEW)
    restarted, _ = outcome(answer, upgraded, *others("ready", "ready", "ready"))
    assert restarted == ["datanode-1", "objectserver-0"]
    restarted, conditions = outcome(answer, upgraded, *others("exited", "retrying", "exited"))
    assert restarted == ["datanode-0", "datanode-1", "objectserver-0"]
    assert conditions["DataNode"]["reason"] == "Updating"


@pytest.mark.parametrize(
    ("pinned", "answer", "states", "remedy"),
    [
        ((None, OLD), ANSWERS, (NEW, OLD, "exited"), f"remove it, or set it to {NEW}"),
        ((OLD, OLD), REFUSES_OPERATOR, (OLD, OLD, "ready"), f"remove it, or set it to {NEW}"),
        ((OLD, None), REFUSES_OPERATOR, (OLD, NEW, "exited"), "from the spec of NameNode demo"),
        ((None, None), REFUSES_OPERATOR, (NEW, NEW, "ready"), "a tag of its own"),
    ],
)
def test_a_mismatch_that_will_not_pass_names_its_remedy(pinned, answer, states, remedy):
    resources = namenode(image=pinned[0]), datanode(image=pinned[1])
    pods = pod(namenode(), 0, states[0]), pod(datanode(), 0, *states[1:])
    restarted, conditions = outcome(answer, *pods, resources=resources)
    assert (restarted, conditions["DataNode"]["reason"]) == ([], "VersionMismatch")
    assert "speaks protocol" in conditions["DataNode"]["message"]
    assert remedy in conditions["DataNode"]["message"]


def test_no_member_is_given_an_image_that_a_pinned_namenode_would_refuse():
    resources = namenode(image=OLD), datanode(replicas=2), objectserver()
    pods = pod(namenode(), 0, OLD), *others("ready", "exited", "ready")
    restarted, conditions = outcome(REFUSES_OPERATOR, *pods, resources=resources)
    assert (restarted, conditions["NameNode"]["reason"]) == ([], "VersionMismatch")
    assert "waiting for NameNode demo" in conditions["DataNode"]["message"]


def test_a_refusal_in_an_earlier_upgrade_does_not_restart_all_members_at_once():
    unready = [pod(datanode(), n, OLD, "retrying", seconds_since_exit=86400) for n in range(2)]
    assert outcome(None, pod(namenode(), 0, NEW), *unready)[0] == ["datanode-1"]


@pytest.mark.parametrize("namenode_pods", [0, 1], ids=["evicted", "rebooted"])
def test_members_wait_for_a_pinned_namenode_that_is_away(namenode_pods):
    resources = namenode(image=OLD), datanode(replicas=2), objectserver()
    pods = [pod(namenode(), 0, OLD, "exited")] * namenode_pods + others("ready", "exited", "ready")
    assert outcome(None, *pods, resources=resources)[0] == []


def test_a_member_may_be_pinned_to_another_name_for_its_namenodes_version():
    resources = namenode(image=OLD), datanode(image="mirror/crail:0.1.0")
    pods = pod(namenode(), 0, OLD), pod(datanode(), 0, OLD)
    assert outcome(REFUSES_OPERATOR, *pods, resources=resources)[0] == ["datanode-0"]
