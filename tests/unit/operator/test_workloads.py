"""Which node a user's gated pod is sent to."""

import random
from collections import Counter

import pytest

from crail.wire.status import Locality
from crail_operator.api.names import PREFERRED_NODE, Kind
from crail_operator.api.objects import Ref, annotation
from crail_operator.plan.workloads import Target, plan_releases
from tests.lab.objects import node, pod, stored
from tests.lab.workloads import gated, preferences
from tests.unit.operator.views import account, observed

TARGET = Target(Ref(Kind.NameNode, "default", "demo"), "/data")


def waiting(count, job="job", **spec):
    pods = [stored(gated(f"{job}-{number}", **spec)) for number in range(count)]
    for each in pods:
        each["metadata"] |= {
            "resourceVersion": "1",
            "ownerReferences": [{"uid": job, "controller": True}],
        }
    return pods


def let_through(manifest, name, **spec):
    manifest["metadata"]["annotations"][PREFERRED_NODE] = name
    manifest["spec"] |= {"schedulingGates": []} | spec
    return manifest


def releases(pods, nodes, held, others=(), **more):
    answers = {TARGET: Locality(sum(held.values()), held)}
    return plan_releases(pods, observed([], nodes, [*pods, *others], **more), answers)


def chosen(*arguments, **more):
    return [annotation(each.changes, PREFERRED_NODE) for each in releases(*arguments, **more)]


@pytest.mark.parametrize("seed", range(20))
def test_pods_spread_as_the_bytes_do_whether_they_come_together_or_one_by_one(seed):
    rng = random.Random(seed)
    nodes = [node(f"n{n}", rack=f"r{n % 3}") for n in range(8)]
    held = {f"n{n}": rng.randrange(1, 1000) for n in rng.sample(range(8), 4)}
    pods = waiting(rng.randrange(1, 40))
    together = chosen(pods, nodes, held)
    for name, size in held.items():
        assert abs(together.count(name) - len(pods) * size / sum(held.values())) < 1.5
    earlier = []
    for each, expected in zip(pods, together, strict=True):
        assert chosen([each], nodes, held, earlier) == [expected]
        earlier.append(let_through(each, expected))


def test_each_job_spreads_by_itself_and_only_its_live_pods_count():
    nodes, held = [node("n1"), node("n2")], {"n1": 60, "n2": 40}
    assert chosen([*waiting(2, "a"), *waiting(2, "b")], nodes, held) == ["n1", "n2"] * 2
    first, second = waiting(2)
    assert chosen([second], nodes, held, [let_through(first, "n2", nodeName="n1")]) == ["n2"]
    assert chosen([second], nodes, held, [first | {"status": {"phase": "Failed"}}]) == ["n1"]


def test_when_the_holders_are_full_their_rack_comes_next_and_then_the_most_room():
    nodes = [
        node("holder", {"cpu": "2"}, rack="a"),
        node("neighbour", {"cpu": "1"}, rack="a"),
        node("small", {"cpu": "1"}, rack="b"),
        node("wide", {"cpu": "1900m"}, rack="b"),
        node("gpu", {"cpu": "1950m", "nvidia.com/gpu": "1"}, rack="b"),
    ]
    found = releases(waiting(7, requests={"cpu": "1"}), nodes, {"holder": 5, "unknown": 1})
    names = [annotation(each.changes, PREFERRED_NODE) for each in found]
    assert names == ["holder", "holder", "neighbour", "wide", "small", "gpu", ""]
    assert preferences(found[3].changes) == [(100, ["wide"])]
    assert found[-1].notice.reason == "Unplaced"
    assert "affinity" not in found[-1].changes["spec"]


def test_equal_shares_are_decided_by_rack_and_then_by_room():
    nodes = [node("n1", rack="a"), node("n2", rack="b"), node("n3", rack="b")]
    busy = [pod("busy", "n2", {"cpu": "4"})]
    held = dict.fromkeys(["n1", "n2", "n3"], 10)
    (release,) = releases(waiting(1, requests={"cpu": "1"}), nodes, held, busy)
    assert preferences(release.changes) == [(100, ["n3"]), (20, ["n1", "n2"]), (10, ["b"])]


def test_only_nodes_that_the_pod_may_run_on_are_chosen():
    taint = {"key": "gpu", "effect": "NoSchedule"}
    nodes = [
        node("dead", ready=False),
        node("cordoned", unschedulable=True),
        node("tainted", taints=[taint]),
        node("plain"),
        node("labelled", labels={"disk": "ssd"}),
    ]
    held = {each["metadata"]["name"]: 100 - number for number, each in enumerate(nodes)}
    assert chosen(waiting(1), nodes, held) == ["plain"]
    assert chosen(waiting(1, tolerations=[{"operator": "Exists"}]), nodes, held) == ["tainted"]
    assert chosen(waiting(1, nodeSelector={"disk": "ssd"}), nodes, held) == ["labelled"]

    claim = stored(Kind.PersistentVolumeClaim.manifest({"name": "c"}, spec={"volumeName": "v"}))
    volumes = {"v": [{"matchExpressions": [{"key": "disk", "operator": "Exists"}]}]}
    mounts = waiting(1, volumes=[{"persistentVolumeClaim": {"claimName": "c"}}])
    assert chosen(mounts, nodes, held, claims=[claim], volumes=volumes) == ["labelled"]


def test_the_limits_that_a_crailnode_sets_for_members_do_not_apply():
    spec = {"slots": 0, "unschedulable": True, "reserved": {"cpu": "8"}}
    crailnodes = {"n1": Kind.CrailNode.manifest({"name": "n1"}, spec=spec)}
    pods, nodes = waiting(30, requests={"cpu": "100m"}), [node("n1"), node("n2")]
    assert Counter(chosen(pods, nodes, {"n1": 1}, crailnodes=crailnodes)) == {"n1": 30}


def test_a_pod_takes_room_from_when_it_is_let_through_until_something_else_holds_it():
    def used(manifest):
        nodes = account([node("n1"), node("n2")], [manifest])
        return [name for name in nodes if nodes[name].used.get("cpu")]

    def one():
        return waiting(1, requests={"cpu": "1"})[0]

    refused = {"status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}}
    assert used(one()) == []
    assert used(let_through(one(), "n1")) == ["n1"]
    assert used(let_through(one(), "n1", nodeName="n2")) == ["n2"]
    assert used(let_through(one(), "n1", schedulingGates=[{"name": "other"}])) == []
    assert used(let_through(one(), "n1") | refused) == []


def test_a_pod_of_higher_priority_chooses_first_and_an_odd_one_holds_up_nobody():
    nodes, asks = [node("n1"), node("n2")], {"requests": {"cpu": "8"}}
    terms = [{"matchExpressions": [{"key": "k", "operator": "FromTheFuture"}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pods = [
        *waiting(1, "low", **asks),
        *waiting(1, "odd", priority=9, affinity={"nodeAffinity": required}),
        *waiting(1, "high", priority=5, **asks),
    ]
    found = {
        each.pod["metadata"]["name"]: annotation(each.changes, PREFERRED_NODE) or each.notice.reason
        for each in releases(pods, nodes, {"n1": 1})
    }
    assert found == {"odd-0": "CannotPlan", "high-0": "n1", "low-0": "n2"}


@pytest.mark.parametrize(
    ("text", "path"), [("demo:/", "/"), (" demo:/a//b/\n", "/a/b"), ("demo:/a:b c/é", "/a:b c/é")]
)
def test_an_annotation_names_a_namenode_and_a_path(text, path):
    assert Target.of(stored(gated("p", text))) == TARGET._replace(path=path)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "demo",
        "demo:",
        "demo:a",
        ":/a",
        "crail:///a",
        "ns/demo:/a",
        "demo:/..",
        "d:" + "/a" * 3000,
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_annotation_is_explained(text):
    (release,) = releases(waiting(1, near=text), [node("n1")], {"n1": 1})
    assert release.notice.reason == "BadAnnotation"
    assert "crail.dev/near" in release.notice.message
