"""Whose turn it is in an upgrade, in the cases that take minutes on a real cluster."""

from dataclasses import replace

import pytest

from crail_operator.api import names
from crail_operator.api.objects import condition, format_time
from crail_operator.api.resource import Resource
from crail_operator.plan.actions import Delete, Patch, SetStatus
from crail_operator.plan.installed import installed_by
from crail_operator.plan.roles import ROLES
from crail_operator.plan.round import plan
from tests.lab.objects import datanode, namenode, node, stored
from tests.unit.operator.views import NOW, SETTINGS, observed

OLD = replace(SETTINGS, image="crail-operator:old")


def cluster(name, installed=OLD, since=None, ready_before=1, **spec):
    status = {"installed": installed_by(installed).manifest()}
    if since is not None:
        status["upgrade"] = {"since": format_time(NOW - since), "readyMembers": ready_before}
    return namenode(name, storage={}, **spec) | {"status": status}


def pod(manifest, ordinal=0, image=None, ready=True):
    resource = Resource.parse(stored(manifest))
    role = ROLES[resource.ref.kind](resource, observed([manifest], []))
    built = role.template.member(ordinal, "n0", ordinal)
    built["spec"]["nodeName"] = "n0"
    if image:
        built["metadata"]["annotations"][names.IMAGE] = image
    container = {"name": "crail", "containerID": "c://1", "state": {"running": {"startedAt": ""}}}
    conditions = [{"type": "Ready", "status": str(ready)}]
    return built | {"status": {"containerStatuses": [container], "conditions": conditions}}


def outcome(resources, pods):
    """Each cluster's reason, and the pods that are restarted or deleted."""
    reasons, touched = {}, []
    for batch in plan(observed(resources, [node("n0")], pods)):
        for action in batch.actions:
            if isinstance(action, SetStatus) and batch.subject["kind"] == "NameNode":
                upgraded = condition({"status": action.status}, "Upgraded")
                reasons[batch.subject["metadata"]["name"]] = upgraded["reason"]
            elif isinstance(action, Delete) or (
                isinstance(action, Patch) and "spec" in action.changes
            ):
                touched.append(action.target["metadata"]["name"])
    return [reasons[name] for name in sorted(reasons)], touched


def test_clusters_of_the_release_are_known_by_their_pods_and_whole_ones_go_first():
    a, b, c = (namenode(name) for name in "abc")
    pods = [pod(a, image=OLD.image, ready=False), pod(b, image=OLD.image), pod(c)]
    assert outcome([a, b, c], pods) == (["Waiting", "Upgrading", "Upgraded"], [])


def test_new_pull_secrets_too_reach_one_cluster_at_a_time():
    before = replace(SETTINGS, image_pull_secrets=("registry",))
    pods = [pod(cluster(name, before)) for name in "ab"]
    reasons, touched = outcome([cluster("a", SETTINGS, since=1), cluster("b", before)], pods)
    assert reasons == ["Upgrading", "Waiting"]
    assert "b-namenode-0" not in touched


@pytest.mark.parametrize(
    ("ready_before", "since", "paused", "reasons"),
    [
        (2, 10, False, ["Upgrading", "Waiting"]),
        (2, 100, False, ["UpgradeStalled", "Upgrading"]),
        (3, 100, False, ["Upgrading", "Waiting"]),
        (3, 1000, False, ["UpgradeFailed", "Waiting"]),
        (3, 1000, True, ["Paused", "Upgrading"]),
    ],
)
def test_only_a_cluster_that_the_upgrade_harmed_stops_it(ready_before, since, paused, reasons):
    a, b = cluster("a", SETTINGS, since, ready_before, paused=paused), cluster("b")
    members = datanode(nameNode="a", replicas=2)
    pods = [pod(a), pod(members, 0, OLD.image), pod(members, 1, ready=False), pod(b)]
    assert outcome([a, b, members], pods) == (reasons, [])


def test_a_pause_in_the_midst_of_a_turn_restarts_no_more_members():
    members = datanode(nameNode="a")
    for paused, touched in [(False, ["demo-datanode-0"]), (True, [])]:
        a = cluster("a", SETTINGS, since=1, paused=paused)
        assert outcome([a, members], [pod(a), pod(members, 0, OLD.image)])[1] == touched


def test_a_garbled_annotation_in_one_cluster_stops_no_other():
    a, b = cluster("a", SETTINGS, since=1), cluster("b")
    garbled = pod(a)
    garbled["metadata"]["annotations"][names.RESTARTING] = "some time"
    assert outcome([a, b], [garbled, pod(b)])[0] == ["UpgradeStalled", "Upgrading"]
