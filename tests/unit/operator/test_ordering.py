import random
from collections import Counter

import pytest

from crail_operator.ras.amounts import add, is_extended
from crail_operator.ras.fit import PlacementRequest
from crail_operator.ras.nodes import Worker
from crail_operator.ras.placer import Placer
from crail_operator.ras.ranking import Pool, Ranking, shares
from tests.lab.objects import VF, node, pod, stored
from tests.unit.operator.views import account

NEEDS = {"cpu": 0, "memory": 0}
GPU = "nvidia.com/gpu"


def amounts(**items):
    return {name: {"cpu": cpu, "memory": memory} for name, (cpu, memory) in items.items()}


def order(items):
    ranking, found = Ranking(Pool(items), NEEDS), []
    while best := ranking.best():
        found.append(best)
        ranking.exclude(best)
    return found


def effective(items):
    total = add(*items.values())
    return [round(100 * shares(free, total, NEEDS)[0], 3) for free in items.values()]


def test_storms_racks():
    racks = amounts(
        r0=(4000, 80000), r1=(2000, 40000), r2=(0, 80000), r3=(100, 200000), r4=(6100, 10000)
    )
    assert effective(racks) == [19.512, 9.756, 0, 0.820, 2.439]
    assert order(racks) == ["r0", "r1", "r4", "r3", "r2"]


def test_storms_nodes_tie_and_the_mean_decides():
    nodes = amounts(n1=(50, 1024), n2=(50, 8192), n3=(1000, 0))
    assert effective(nodes) == [4.545, 4.545, 0]
    assert order(nodes) == ["n2", "n1", "n3"]


def test_storms_shares_skip_what_the_parent_lacks():
    item = {"cpu": 1, "memory": 1, GPU: 1, VF: 0}
    smallest, mean = shares(item, {"cpu": 2, "memory": 4, GPU: 10, VF: 0}, item)
    assert (smallest, round(mean, 4)) == (0.1, 0.2833)


def request(requests=None, spec=None, **options):
    return PlacementRequest("default/demo", pod("p", None, requests, **spec or {}), **options)


def place(nodes, wanted, count):
    return [n.name for _, n, _ in Placer(nodes).place(wanted, map(str, range(count)))]


def test_storms_work_without_gpus_leaves_their_rack_alone():
    nodes = [node("a", {GPU: "4"}, rack="a"), node("b", rack="b")]
    assert place(account(nodes), request({"cpu": "1"}), 1) == ["b"]
    assert place(account(nodes), request({GPU: "1"}), 1) == ["a"]


def test_every_reason_is_counted():
    ssd = {"disk": "ssd", "generation": "3"}
    taint = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
    nodes = account(
        [
            node("cordoned", labels=ssd, unschedulable=True),
            node("closed", labels=ssd),
            node("hdd"),
            node("old", labels=ssd | {"generation": "1"}),
            node("tainted", labels=ssd, taints=[taint]),
            node("slotless", labels=ssd),
            node("reserved", labels=ssd),
            node("small", {"memory": "3Gi"}, labels=ssd),
            node("tolerated", labels=ssd, taints=[taint | {"value": "shared"}]),
        ],
        closed={"unschedulable": True},
        slotless={"slots": 0},
        reserved={"reserved": {"memory": "31Gi"}},
    )
    newer = {"matchExpressions": [{"key": "generation", "operator": "Gt", "values": ["2"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [newer]}}
    spec = {
        "nodeSelector": {"disk": "ssd"},
        "affinity": {"nodeAffinity": required},
        "tolerations": [{"key": "gpu", "value": "shared"}],
    }
    wanted = request({"memory": "4Gi"}, spec, max_per_node=2)
    assert place(nodes, wanted, 3) == ["tolerated", "tolerated"]
    assert wanted.explain(nodes.values()) == (
        "0/9 nodes fit: 2 have at most 3Gi of the 4Gi memory needed, 1 is cordoned,"
        " 1 does not match the node affinity, 1 does not match the node selector,"
        " 1 has an unschedulable CrailNode, 1 has no free slot, 1 has reached maxPerNode (2),"
        " 1 has the taint gpu"
    )


def plain_choice(nodes, wanted):
    """The documented order, by sorting everything."""

    def first(groups):
        free = {name: add(*(n.room for n in group)) for name, group in groups.items()}
        parent = add(*free.values())

        def key(name):
            if wanted.pack:
                crowding = -sum(len(n.workers) for n in groups[name])
            else:
                crowding = sum(wanted.siblings[n.name] for n in groups[name])
            spare = sum(
                n for r, n in free[name].items() if is_extended(r) and r not in wanted.needs
            )
            return crowding, spare, *(-s for s in shares(free[name], parent, wanted.needs)), name

        fitting = [name for name in groups if any(not wanted.fit_failure(n) for n in groups[name])]
        return min(fitting, key=key, default=None)

    racks = {}
    for candidate in nodes.values():
        racks.setdefault(candidate.rack, []).append(candidate)
    rack = first(racks)
    return rack and first({candidate.name: [candidate] for candidate in racks[rack]})


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_what_a_plain_sort_would(seed):
    rng = random.Random(seed)

    def cluster():
        rng = random.Random(seed)
        nodes = [
            node(
                f"n{number}",
                {"cpu": rng.choice([4, 8]), "memory": f"{rng.choice([8, 32])}Gi"}
                | rng.choice([{}, {VF: rng.randint(1, 4)}, {GPU: 2, VF: 2}]),
                rack=f"r{rng.randrange(4)}",
                labels={"pool": rng.choice("aab")},
            )
            for number in range(30)
        ]
        load = [{"cpu": f"{rng.randrange(2000)}m", "memory": "1Gi"} for _ in range(40)]
        return account(nodes, [stored(pod("p", f"n{rng.randrange(30)}", taken)) for taken in load])

    searched, sorted_ = cluster(), cluster()
    placer, chosen = Placer(searched), Counter()
    for _ in range(4):
        options = {
            "requests": {"cpu": "1", "memory": "2Gi"} | rng.choice([{}, {VF: "1"}]),
            "spec": {"nodeSelector": rng.choice([{}, {"pool": "a"}])},
            "pack": rng.random() < 0.4,
            "max_per_node": rng.choice([None, 1, 2]),
        }
        found = [n.name for _, n, _ in placer.place(request(**options), map(str, range(25)))]
        expected, wanted = [], request(**options)
        while len(expected) < 25 and (name := plain_choice(sorted_, wanted)):
            sorted_[name].assign(Worker(wanted.cluster, "p", wanted.requests))
            wanted.siblings[name] += 1
            expected.append(name)
        assert found == expected
        chosen.update(found)
    assert len(chosen) > 5
