"""Random histories of a cluster, with an operator that dies part-way through its rounds."""

import random
from collections import Counter

import pytest

from crail_operator.api import names
from crail_operator.api.objects import annotation
from crail_operator.ras.amounts import add, parse_amounts, pod_requests
from crail_operator.ras.info import node_of
from tests.lab.objects import VF, datanode, namenode, node, pod
from tests.unit.operator.views import new_pods, observed

SLOTS = 3


@pytest.mark.parametrize("seed", range(12))
def test_no_history_overcommits_a_node_or_uses_a_slot_twice(seed):
    rng = random.Random(seed)
    nodes, pods, resources, placed = {}, {}, {"": namenode()}, 0

    for step in range(80):
        name = f"n{rng.randrange(6)}"
        match rng.choice(["node", "node", "lose", "stranger", "resource", "resource", "delete"]):
            case "node":
                amounts = {"cpu": rng.choice([1, 4]), "memory": "8Gi", VF: rng.randrange(3)}
                amounts["pods"] = rng.choice([2, 110])
                ready, cordoned = rng.random() < 0.85, rng.random() < 0.15
                nodes[name] = node(
                    name, amounts, rack=name[-1], ready=ready, unschedulable=cordoned
                )
            case "lose":
                nodes.pop(name, None)
            case "stranger":
                pods[f"p{step}"] = pod(f"p{step}", name, {"cpu": "0.3", "memory": "1.85Gi"})
            case "resource":
                spec = {"rdma": {"resourceName": VF}} if rng.random() < 0.4 else {}
                spec["placement"] = {"strategy": rng.choice(["Spread", "Pack"])}
                capacity, replicas = f"{rng.randint(1, 4)}Gi", rng.randrange(6)
                resources[name] = datanode(name, capacity=capacity, replicas=replicas, **spec)
            case "delete":
                for gone in rng.sample(sorted(pods), len(pods) // 2):
                    del pods[gone]

        ledger = {name: {"spec": {"slots": SLOTS}} for name in nodes}
        planned = new_pods(
            observed(resources.values(), nodes.values(), pods.values(), crailnodes=ledger)
        )
        for new in planned[: rng.randint(0, len(planned) + 2)]:
            assert new["metadata"]["name"] not in pods
            pods[new["metadata"]["name"]] = new
            check(
                new, nodes[node_of(new)], [p for p in pods.values() if node_of(p) == node_of(new)]
            )
            placed += 1
    assert placed > 10


def check(new, host, residents):
    assert host["status"]["conditions"][0]["status"] == "True"
    assert not host["spec"]["unschedulable"]
    used, total = add(*map(pod_requests, residents)), parse_amounts(host["status"]["allocatable"])
    assert all(used[name] <= total[name] for name in pod_requests(new))
    slots = Counter(filter(None, (annotation(resident, names.SLOT) for resident in residents)))
    assert max(slots.values()) == 1
    assert all(int(slot) < SLOTS for slot in slots)


def test_a_higher_priority_is_placed_first():
    resources = [
        namenode(),
        datanode("early", capacity="20Gi"),
        datanode("urgent", capacity="20Gi", placement={"priority": 1}),
    ]
    planned = new_pods(observed(resources, [node("n1")]))
    assert [p["metadata"]["name"] for p in planned] == ["urgent-datanode-0", "demo-namenode-0"]
