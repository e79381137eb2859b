import pytest

from crail_operator.api import names
from crail_operator.ras.amounts import exact, parse_amounts, pod_requests
from crail_operator.ras.nodes import Worker
from tests.lab.objects import VF, container, node, pod, stored
from tests.unit.operator.views import account


def member(name, node_name, slot, requests=None, cluster="demo", bound=True):
    manifest = stored(pod(name, node_name if bound else None, requests))
    manifest["metadata"] |= {
        "labels": {names.MANAGED_BY: names.OPERATOR, names.CLUSTER: cluster},
        "annotations": {names.SLOT: str(slot), names.NODE: node_name},
    }
    return manifest


def worker(**requests):
    return Worker("default/demo", "new", parse_amounts(requests))


SIDECAR = container("sidecar", {"cpu": "1"}, restartPolicy="Always")
STEP = container("step", {"cpu": "4"})


@pytest.mark.parametrize(
    ("spec", "status", "cpu"),
    [
        ({}, {}, "2"),
        ({"initContainers": [STEP]}, {}, "4"),
        ({"initContainers": [SIDECAR]}, {}, "3"),
        ({"initContainers": [SIDECAR, STEP]}, {}, "5"),
        ({"initContainers": [STEP, SIDECAR]}, {}, "4"),
        ({"overhead": {"cpu": "250m"}, "resources": {"requests": {"cpu": "6"}}}, {}, "6250m"),
        ({}, {"containerStatuses": [container("main", {"cpu": "3"})]}, "3"),
        ({}, {"containerStatuses": [container("main", {"cpu": "1"})]}, "2"),
        (
            {},
            {
                "containerStatuses": [container("main", {"cpu": "1"})],
                "conditions": [{"type": "PodResizePending", "reason": "Infeasible"}],
            },
            "1",
        ),
        ({}, {"phase": "Failed"}, "0"),
    ],
)
def test_a_pod_is_charged_as_the_scheduler_charges_it(spec, status, cpu):
    requests = pod_requests(pod("p", "n", {"cpu": "2"}, **spec) | {"status": status})
    assert exact("cpu", requests.get("cpu", 0)) == cpu


@pytest.mark.parametrize(
    ("quantity", "spelt"),
    [("2.85Gi", "3060164198400m"), ("1.5Gi", "1536Mi"), ("1e3", "1000"), ("0", "0"), ("1n", "1m")],
)
def test_amounts_are_spelt_exactly(quantity, spelt):
    assert exact("memory", parse_amounts({"memory": quantity})["memory"]) == spelt


def test_a_node_counts_every_pod_and_prints_itself():
    nodes = account(
        [node("n1", {VF: "2"})],
        [
            stored(pod("stranger", "n1", {"cpu": "9"})),
            member("a", "n1", 2, {"memory": "1Gi", VF: "1"}),
            member("b", "n1", 0, {"memory": "2Gi"}, cluster="other", bound=False),
        ],
        n1={"slots": 4, "reserved": {"memory": "8Gi"}},
    )
    assert nodes["n1"].free_slots == [1, 3]
    assert nodes["n1"].assignments == {"default/demo": {2: "a"}, "default/other": {0: "b"}}
    assert str(nodes).splitlines() == [
        f"n1 (alive): 2/4 slots; free: cpu 0, memory 21Gi, {VF} 1, pods 107",
        "  0: default/other b",
        "  2: default/demo a",
    ]


def test_an_exact_fit_fits_and_misuse_is_an_error():
    n1 = account([node("n1")])["n1"]
    assert n1.assign(worker(cpu="8"), slot=3) == 3
    with pytest.raises(ValueError, match="slot 3 is not free"):
        n1.assign(worker(), slot=3)
    with pytest.raises(ValueError, match="too little cpu"):
        n1.assign(worker(cpu="1m"))
    n1.release(3)
    assert n1.free == n1.total
    with pytest.raises(ValueError, match="already free"):
        n1.release(3)


def test_a_dead_or_deleted_node_is_listed_while_it_has_members():
    nodes = account(
        [node("dead", ready=False), node("idle", ready=False)],
        [member("a", "dead", 0), member("b", "deleted", 1), stored(pod("stranger", "idle"))],
    )
    assert list(nodes) == ["dead", "deleted"]
    for gone in nodes.values():
        assert (gone.alive, gone.free_slots, any(gone.free.values())) == (False, [], False)
        with pytest.raises(ValueError, match="is dead"):
            gone.assign(worker())


def test_members_that_claim_one_slot_or_none_each_get_their_own():
    pods = [
        member("a", "n1", 1),
        member("b", "n1", 1),
        member("c", "n1", "x"),
        member("d", "n1", 9),
    ]
    for order in (pods, pods[::-1]):
        n1 = account([node("n1")], order, n1={"slots": 2})["n1"]
        assert n1.assignments == {"default/demo": {0: "b", 1: "a", 2: "c", 9: "d"}}
        assert n1.free_slots == []


@pytest.mark.parametrize("amount", ["1e999", "1e1002", "1" + "0" * 50])
def test_an_absurd_request_counts_as_the_largest_amount(amount):
    requests = pod_requests(pod("p", "n", {"cpu": amount}))
    assert exact("cpu", requests["cpu"]) == str(2**63 - 1)
