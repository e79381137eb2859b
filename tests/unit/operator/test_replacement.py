"""What holds a pod back, and when an extra member comes and goes."""

import pytest

from crail.wire.status import Status
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, condition
from crail_operator.manifests.references import Reference, references_of
from crail_operator.plan.actions import (
    Create,
    Delete,
    DryRun,
    ExpectRestart,
    SetDraining,
    SetStatus,
)
from crail_operator.plan.admission import Admission
from crail_operator.plan.round import plan
from tests.lab.objects import datanode, namenode, node, stored
from tests.unit.operator.test_removal import listed, running
from tests.unit.operator.test_upgrade import NEW, pod
from tests.unit.operator.views import NOW, observed, template

MIB = 1 << 20
NODES = [node("n0"), node("n1")]


def outcome(resource, pods, entries=(), nodes=NODES, **more):
    """The steps that the plan takes for the resource, and the reason in its Ready condition."""
    fields = (
        dict.fromkeys(Status._fields, 0) | Status._field_defaults | {"cluster_id": "c", "files": 1}
    )
    stores = {Ref(Kind.NameNode, "default", "demo"): Status(**fields | {"datanodes": entries})}
    seen = observed([namenode(), resource], nodes, pods, stores=stores, **more)
    steps, reason = [], None
    for action in next(b for b in plan(seen) if b.subject["kind"] == resource["kind"]).actions:
        match action:
            case Create({"kind": "Pod", "metadata": {"name": name}}):
                steps.append(f"create {name.removeprefix('demo-datanode-')}")
            case Create({"kind": "PodDisruptionBudget", "spec": spec}):
                if resource["kind"] == "NameNode" and spec["minAvailable"]:
                    steps.append("guard")
            case Delete({"metadata": {"name": name}}):
                steps.append(f"delete {name[-1]}")
            case SetDraining(_, member_id, draining):
                steps.append(f"{'drain' if draining else 'undrain'} {member_id}")
            case DryRun() | ExpectRestart():
                steps.append(type(action).__name__)
            case SetStatus(_, status):
                reason = condition({"status": status}, "Ready")["reason"]
    return steps, reason


def updated(ordinal, extra=False, **spec):
    """A running pod that was made from this spec."""
    made = running(ordinal)
    notes = template(datanode(**spec)).member(ordinal, f"n{ordinal}", 0)["metadata"]["annotations"]
    made["metadata"]["annotations"] |= notes | ({names.EXTRA: "true"} if extra else {})
    return made


def test_an_extra_member_comes_for_a_drain_and_goes_after_it():
    changed, extra = datanode(tier=2), updated(1, extra=True, tier=2)
    assert outcome(changed, [running(0)], [listed(0)]) == (["create 1"], "Updating")
    assert outcome(changed, [running(0), extra], [listed(0)]) == ([], "Updating")
    both = [listed(0), listed(1, used=0)]
    assert outcome(changed, [running(0), extra], both) == (["drain id0"], "Draining")
    assert outcome(changed, [extra], [listed(1)]) == (["create 0"], "Starting")
    assert outcome(changed, [updated(0, tier=2), extra], both) == (["drain id1"], "Draining")


def test_no_extra_member_comes_where_it_cannot_help():
    full = [listed(0, used=60 * MIB)]
    assert outcome(datanode(capacity="32Mi"), [running(0)], full) == ([], "NoRoom")
    assert outcome(datanode(replicas=0), [running(0)], full) == ([], "NoRoom")


def test_an_extra_member_that_fits_nowhere_asks_for_a_node():
    doomed = [node("n0", taints=[{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}])]
    steps = outcome(datanode(), [running(0)], [listed(0)], doomed)
    assert steps == (["create placeholder-1"], "Unplaced")


def test_nothing_is_drained_or_deleted_before_the_dry_run_has_passed():
    pods, changed = [running(0), running(1, marked=True)], datanode(replicas=2, tier=2)
    drained = [listed(0), listed(1, "drained", used=0)]
    assert outcome(changed, pods, drained, admissions={}) == (["DryRun"], "Updating")
    wanted = template(changed)
    refused = {wanted.key: Admission(NOW, wanted.pod, "unknown field")}
    assert outcome(changed, pods, drained, admissions=refused) == (["undrain id1"], "NotAdmitted")


def test_whatever_a_pod_cannot_start_without_is_looked_for():
    volumes = [
        {"name": "a", "secret": {"secretName": "certs", "items": [{"key": "ca", "path": "p"}]}},
        {"name": "b", "projected": {"sources": [{"configMap": {"name": "roots"}}]}},
        {"name": "c", "persistentVolumeClaim": {"claimName": "logs"}},
        {"name": "d", "configMap": {"name": "spare", "optional": True}},
    ]
    helper = {"name": "helper", "envFrom": [{"secretRef": {"name": "proxy"}}]}
    overrides = {"spec": {"volumes": volumes, "initContainers": [helper]}}
    made = template(namenode(storage={}, podTemplate=overrides)).member(0, "n0", 0)
    assert [(str(ref), keys) for ref, keys in references_of(made)] == [
        ("Secret certs", ["ca"]),
        ("ConfigMap roots", []),
        ("PersistentVolumeClaim logs", []),
        ("Secret demo-client", ["CRAIL_URL"]),
        ("Secret demo-client", ["CRAIL_TOKEN"]),
        ("Secret proxy", []),
    ]


def test_a_name_that_no_object_can_have_is_not_asked_for():
    misspelt = Reference(Ref(Kind.Secret, "default", "team/certs"), [])
    assert misspelt.fault(pytest.fail) == "it needs Secret team/certs, which does not exist"


@pytest.mark.parametrize(
    ("scope", "hard", "refusal"),
    [
        ({}, "2Gi", ""),
        (
            {},
            "1536Mi",
            "exceeded quota second: it needs 2Gi of requests.memory, and 1536Mi is left",
        ),
        ({"scopes": ["NotTerminating"]}, "1536Mi", "exceeded quota second"),
        ({"scopes": ["BestEffort"]}, "1536Mi", ""),
    ],
)
def test_every_quota_is_reckoned_without_the_pod_that_goes(scope, hard, refusal):
    def quota(name, key, hard, spec):
        status = {"hard": {key: hard}, "used": {key: "1Gi"}}
        return {"metadata": {"name": name}, "spec": spec, "status": status}

    old, new = (template(namenode(resources={"limits": {"memory": m}})).pod for m in ("1Gi", "2Gi"))
    said = "exceeded quota: first, requested: limits.memory=2Gi, used: limits.memory=1Gi, limited: "
    quotas = [
        quota("first", "limits.memory", "2Gi", {}),
        quota("second", "requests.memory", hard, scope),
    ]
    found = Admission(NOW, new, said, quotas).refusal_without([old])
    assert found.startswith(refusal)
    assert bool(found) == bool(refusal)


@pytest.mark.parametrize("is_recorded", [True, False], ids=["ours", "the release's"])
def test_only_a_users_change_makes_an_ephemeral_namenode_unready(is_recorded):
    older = pod(namenode(), 0, NEW)
    older["metadata"]["annotations"][names.DIGEST] = "by an earlier operator"
    if not is_recorded:
        del older["metadata"]["annotations"][names.SPEC]

    def reason(generation, **spec):
        ready = {"type": "Ready", "status": "True", "observedGeneration": 1}
        resource = namenode(**spec) | {
            "status": {"conditions": [ready | {"lastTransitionTime": ""}]}
        }
        resource["metadata"]["generation"] = generation
        steps, reason = outcome(resource, [older], last_tokens={"NameNode-demo": "t" * 16})
        assert steps == ["guard"]
        return reason

    assert reason(1) == "Ready"
    assert reason(2, sync="interval") == "Ephemeral"


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("kubernetes.io/hostname", "n0", (["guard"], "DrainHeld")),
        ("zone", "a", (["guard", "create demo-namenode-placeholder-0"], "DrainHeld")),
        ("region", "r", ([], "Ready")),
    ],
)
def test_a_namenode_holds_a_drain_while_no_other_node_reaches_its_volume(key, value, expected):
    resource = namenode(storage={})
    labels = [{"zone": zone, "region": "r"} for zone in "ab"]
    nodes = [node("n0", labels=labels[0], unschedulable=True), node("n1", labels=labels[1])]
    claim = {"name": "demo-namenode-0", "labels": template(resource).resource.labels}
    spec = {"volumeName": "v", "resources": {"requests": {"storage": "2Gi"}}}
    more = {
        "claims": [stored(Kind.PersistentVolumeClaim.manifest(claim, spec=spec))],
        "volumes": {
            "v": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]
        },
    }
    assert outcome(resource, [pod(resource, 0, NEW)], nodes=nodes, **more) == expected


def test_a_new_image_moves_no_block():
    steps, _ = outcome(datanode(image="newer"), [running(0)], [listed(0)])
    assert steps == ["ExpectRestart"]
