"""How planning scales, and what the operator costs against a real API server."""

import argparse
import gc
import random
import re
import time
from pathlib import Path

from crail_operator.api.objects import dig
from tests.lab.kube import Operator, running_lab, why_no_lab
from tests.lab.objects import VF, datanode, namenode, node, pod, stored
from tests.unit.operator.views import new_pods, observed
from tests.waiting import until


def machines(count, rng, per_rack=25):
    shapes = [{"cpu": "32", "memory": "128Gi"}, {"cpu": "64", "memory": "512Gi", VF: "8"}]
    return [node(f"n{i}", rng.choice(shapes), rack=f"r{i // per_rack}") for i in range(count)]


def load(count, nodes, rng):
    def requests():
        return {"cpu": f"{rng.randint(1, 20) * 50}m", "memory": f"{rng.randint(1, 64) * 64}Mi"}

    return [pod(f"p{i}", f"n{rng.randrange(nodes)}", requests()) for i in range(count)]


def planning_time(size, per_resource, per_rack):
    """From the objects as JSON to the finished plan, for `size` members and nodes."""
    rng = random.Random(size)
    nodes, pods = machines(size, rng, per_rack), list(map(stored, load(30 * size, size, rng)))
    per_resource = min(size, per_resource)
    resources = [
        datanode(f"d{i}", replicas=per_resource, capacity="4Gi")
        for i in range(size // per_resource)
    ]
    gc.collect()
    gc.freeze()  # The operator drops other pods' JSON, so its collector never walks this input.
    began = time.process_time()
    placed = new_pods(observed([namenode(), *resources], nodes, pods))
    took = time.process_time() - began
    gc.unfreeze()
    if len(placed) != size + 1:
        raise SystemExit(f"only {len(placed)} of {size + 1} members were placed")
    return took


def planning():
    print("Planning 1,000 members on 1,000 nodes with 30,000 pods, against a tenth (at most 15x)")
    for shape, per_resource, per_rack in [
        ("one resource, racks of 25", 1000, 25),
        ("one resource, no racks", 1000, 1000),
        ("resources of 10, racks of 25", 10, 25),
    ]:
        runs = [[planning_time(n, per_resource, per_rack) for n in (100, 1000)] for _ in range(5)]
        small, large = map(min, zip(*runs, strict=True))
        print(f"  {shape:30} {large:6.2f} s against {small:.3f} s: {large / small:.1f}x")


def converging(nodes=200, members=200, other_pods=2000):
    if reason := why_no_lab(nodes=0):
        return print(f"Not run against an API server: {reason}")
    rng = random.Random(0)
    with running_lab(nodes=0) as kube:
        kube.install("replicas=0")
        kube.apply(*machines(nodes, rng), *load(other_pods, nodes, rng), verb=["create"])
        until(lambda: not any(n["spec"].get("taints") for n in kube.items("nodes").values()), 180)

        def assignments():
            return [
                dig(found, "status", "assignments") for found in kube.items("crailnodes").values()
            ]

        def converged():
            if sum(len(entries or ()) for entries in assignments()) <= members:
                return False
            return sum("nodeName" in found["spec"] for found in kube.pods().values()) == members

        began = time.monotonic()
        with Operator(kube, "benchmark") as operator:
            until(lambda: sum(e is not None for e in assignments()) == nodes, 300, interval=1)
            started = time.monotonic()
            kube.apply(namenode(), datanode(replicas=members, capacity="4Gi"))
            until(converged, 300, interval=1)
            done = time.monotonic()
            status = Path(f"/proc/{operator.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) // 1024
    print(f"Against a real API server with {nodes} Nodes and {other_pods} other pods")
    print(f"  from start to every CrailNode   {started - began:5.1f} s")
    print(f"  {members} members placed and bound    {done - started:5.1f} s")
    return print(f"  peak memory                     {peak:5} MiB (at most 300)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planning-only", action="store_true", help="start no API server")
    planning_only = parser.parse_args().planning_only
    planning()
    if not planning_only:
        converging()
