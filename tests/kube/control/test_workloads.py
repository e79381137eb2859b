"""Gated pods, against the real API server, scheduler and Job controller, and a real store."""

import signal
from collections import Counter

import pytest

from crail_operator.api.names import GATE, PREFERRED_NODE
from crail_operator.api.objects import annotation, dig, parse_time
from tests.kube.control.waits import crailnode
from tests.lab.kube import POLL, CommandError
from tests.lab.objects import node
from tests.lab.workloads import PREFERRED, Store, gated, gated_job, preferences
from tests.waiting import until

MIB = 1 << 20


@pytest.fixture
def store(kube, operator):
    racks = {"n1": "a", "n2": "b", "n3": "a", "n4": "c"}
    kube.apply(*(node(name, {"cpu": "8.5"}, rack=rack) for name, rack in racks.items()))
    until(lambda: not any(n["spec"].get("taints") for n in kube.items("nodes").values()))
    with Store(kube, ["n1", "n2"]) as store:
        store.write(("/data/a", "n1", 3 * MIB), ("/data/b", "n2", MIB), ("/small", "n1", 10))
        yield store


def let_through(kube, count, *options):
    """Users' pods by name, once there are `count` and none has the operator's gate."""

    def lifted():
        pods = kube.items("pods", *options or ["-l=!crail.dev/cluster"])
        waiting = any({"name": GATE} in p["spec"].get("schedulingGates", ()) for p in pods.values())
        return len(pods) == count and not waiting and pods

    return until(lifted, timeout=60, what=f"{count} pods to be let through", interval=POLL)


def bound(kube, count, job):
    """How many of a Job's pods the scheduler has put on each node."""

    def nodes():
        pods = let_through(kube, count, f"-l=job-name={job}").values()
        found = Counter(pod["spec"].get("nodeName") for pod in pods)
        return None not in found and found

    return until(nodes, timeout=60, what=f"the pods of {job} to be bound", interval=POLL)


def event(kube, pod):
    """The operator's Event for a pod."""

    def ours():
        found = kube.items("events", f"--field-selector=involvedObject.name={pod}").values()
        return [each for each in found if "crail" in each["reportingComponent"]]

    return until(ours, timeout=60, what=f"an Event for {pod}", interval=POLL)[-1]


def test_pods_go_to_their_data_and_are_counted_and_keep_what_is_theirs(kube, store, operator):
    kube.apply(gated_job("spread", 8))
    assert bound(kube, 8, "spread") == {"n1": 6, "n2": 2}
    victim = next(n for n, p in kube.items("pods").items() if preferences(p)[:1] == [(100, ["n2"])])
    assert event(kube, victim)["message"] == "prefers n2, which holds 25% of demo:/data"
    kube.kubectl("delete", "pod", victim, "--force")
    until(lambda: not kube.get(f"pod/{victim}"), what="the pod to go", interval=POLL)
    assert bound(kube, 8, "spread") == {"n1": 6, "n2": 2}

    # No scheduler serves these, so only the operator's own count can tell it that n1 is full.
    big = {"near": "demo:/data/a", "requests": {"cpu": "4"}, "schedulerName": "none"}
    kube.apply(gated("big-0", **big), gated("big-1", **big))
    let_through(kube, 10)
    operator.stop()
    kube.apply(gated("big-2", **big))
    operator.start()
    pods = let_through(kube, 11)
    assert [annotation(pods[f"big-{n}"], PREFERRED_NODE) for n in range(3)] == ["n1", "n1", "n3"]
    assert preferences(pods["big-2"]) == [(100, ["n3"]), (10, ["a"])]
    crailnode(kube, "n3", lambda status: status["used"].get("cpu") in ("4", "4100m"))

    def rule(operator, *values):
        key = "kubernetes.io/hostname"
        return {"matchExpressions": [{"key": key, "operator": operator, "values": [*values]}]}

    required = {"nodeSelectorTerms": [rule("NotIn", "n1")]}
    apart = {"topologyKey": "example.com/row", "labelSelector": {"matchLabels": {"a": "b"}}}
    affinity = {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": required,
            PREFERRED: [{"weight": 7, "preference": rule("In", "n4")}],
        },
        "podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": apart}]},
    }
    kube.apply(gated("own", affinity=affinity, schedulingGates=[{"name": "example.com/quota"}]))
    own = let_through(kube, 12)["own"]
    assert own["spec"]["schedulingGates"] == [{"name": "example.com/quota"}]
    assert preferences(own) == [(7, ["n4"]), (100, ["n2"]), (10, ["b"])]
    del own["spec"]["affinity"]["nodeAffinity"][PREFERRED][1:]
    assert own["spec"]["affinity"] == affinity


def test_no_pod_is_left_waiting_and_none_learns_of_another_namespace(kube, store):
    def outcomes(kube, cases):
        """Creates a pod for each case, and checks that it goes on with just a reason."""
        kube.apply(*(pod for pod, _, _ in cases))
        for pod, reason, saying in cases:
            name = pod["metadata"]["name"]
            found, pod = event(kube, name), kube.get(f"pod/{name}")
            assert (found["reason"], saying in found["message"]) == (reason, True), found["message"]
            assert found["type"] == ("Normal" if reason == "NoBlocks" else "Warning")
            assert pod["spec"].keys().isdisjoint({"schedulingGates", "affinity"})
            made = parse_time(pod["metadata"]["creationTimestamp"])
            assert parse_time(found["eventTime"]) - made < 10 + 1  # `made` is in whole seconds.

    forgetful = gated("forgetful")
    del forgetful["spec"]["schedulingGates"]
    outcomes(
        kube,
        [
            (gated("bare", None), "BadAnnotation", "needs the annotation crail.dev/near"),
            (gated("x" * 253, "/data\x1b[2J"), "BadAnnotation", 'as in "demo:/data/train"'),
            (gated("missing", "demo:/data/a/b"), "NoSuchPath", "demo:/data/a/b does not exist"),
            (gated("misspelt", "dmeo:/data"), "NoNameNode", "there is no NameNode dmeo"),
            (gated("small", "demo:/small"), "NoBlocks", "no live DataNode holds any of"),
            (forgetful, "NoGate", "has no effect unless the pod is created with"),
            (gated("huge", requests={"cpu": "99"}), "Unplaced", "0/4 nodes fit"),
        ],
    )

    other = kube.within(f"{kube.namespace}-other")
    kube.kubectl("create", "namespace", other.namespace)
    until(lambda: other.get("serviceaccount/default"), what="the namespace", interval=POLL)
    try:
        outcomes(
            other,
            [
                (gated("same"), "NoNameNode", f"no NameNode demo in namespace {other.namespace}"),
                (gated("slash", f"{kube.namespace}/demo:/data"), "BadAnnotation", "this namespace"),
                (gated("dot", f"demo.{kube.namespace}:/data"), "BadAnnotation", "this namespace"),
            ],
        )
    finally:
        other.discard_namespace()

    policy = forbid_affinity(kube.namespace)
    kube.apply(*policy)
    try:
        until(lambda: is_refused(kube), what="the policy to take effect", interval=POLL)
        outcomes(kube, [(gated("policed"), "AffinityRefused", "no affinity here")])
        kube.apply(gated("frozen", affinity={}))
        assert event(kube, "frozen")["reason"] == "RequestFailed"
    finally:
        kube.apply(*policy, verb=["delete"])
    let_through(kube, 1, "--field-selector=metadata.name=frozen")

    store.namenode.process.send_signal(signal.SIGSTOP)
    outcomes(kube, [(gated(f"silent-{n}", f"demo:/{n}"), "NoAnswer", "demo") for n in range(3)])
    assert not dig(kube.get("pod/silent-0"), "metadata", "annotations", PREFERRED_NODE)


def forbid_affinity(namespace):
    """An admission policy against the affinity of users' pods in one namespace.

    The pod `frozen` may be created with one, and can then not be changed at all.
    """

    def manifest(kind, **spec):
        version, metadata = "admissionregistration.k8s.io/v1", {"name": "no-affinity"}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}

    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    pods["operations"] = ["CREATE", "UPDATE"]
    frozen = "request.operation == 'CREATE' && object.metadata.name == 'frozen'"
    allowed = f"{frozen} || has(object.metadata.labels) || !has(object.spec.affinity)"
    here = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    return (
        manifest(
            "ValidatingAdmissionPolicy",
            matchConstraints={"resourceRules": [pods], "namespaceSelector": here},
            validations=[{"expression": allowed, "message": "no affinity here"}],
        ),
        manifest(
            "ValidatingAdmissionPolicyBinding", policyName="no-affinity", validationActions=["Deny"]
        ),
    )


def is_refused(kube):
    try:
        kube.apply(gated("trial", affinity={}), verb=["create", "--dry-run=server"])
    except CommandError as error:
        return "no affinity here" in str(error)
    return False
