"""A CrailNode for each RasNode."""

from collections.abc import Collection, Iterator

from pydantic import ValidationError

from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import dig
from crail_operator.api.specs import CrailNodeSpec
from crail_operator.api.statuses import Assignment, CrailNodeStatus, Summary
from crail_operator.plan.actions import Batch, Create, Delete, SetStatus
from crail_operator.plan.observed import Observed
from crail_operator.ras.amounts import Amounts, exact, is_extended, rounded
from crail_operator.ras.nodes import RasNode, RasNodes


def account(seen: Observed) -> RasNodes:
    specs = {name: _spec(manifest) for name, manifest in seen.crailnodes.items()}
    return RasNodes(seen.nodes.values(), seen.pods, specs, seen.settings.rack_label)


def plan_crailnodes(seen: Observed, nodes: RasNodes) -> Iterator[Batch]:
    devices = {
        dig(manifest, "spec", "rdma", "resourceName") for manifest in seen.resources.values()
    }
    for name in sorted(nodes.keys() | seen.crailnodes.keys()):
        found, node = seen.crailnodes.get(name), nodes.get(name)
        if found is None:
            wanted = Kind.CrailNode.manifest({"name": name})
            yield Batch(wanted, [Create(wanted)])
            continue
        spec = _spec(found)
        if node is None and spec != CrailNodeSpec() and (facts := seen.nodes.get(name)):
            # An admin's settings outlast a reboot.
            rack = facts.labels.get(seen.settings.rack_label, "")
            node = RasNode(name, facts, rack, spec.slots)
        if node and (status := _status(node, devices)) != found.get("status"):
            yield Batch(found, [SetStatus(found, status)])
        elif node is None and "status" in found:  # One without was made ahead of its Node.
            yield Batch(found, [Delete(found)])


def _spec(manifest: Manifest) -> CrailNodeSpec:
    try:
        return CrailNodeSpec.model_validate(manifest.get("spec", {}))
    except ValidationError:
        return CrailNodeSpec(unschedulable=True)


def _status(node: RasNode, devices: Collection[str]) -> Manifest:
    used, free = node.used, node.free
    shown = sorted(name for name in {*node.total, *used} if node.total.get(name) or used.get(name))

    def spelt(amounts: Amounts) -> dict[str, str]:
        return {name: exact(name, amounts.get(name, 0)) for name in shown}

    rdma = [name for name in free if name in devices or (is_extended(name) and "rdma" in name)]
    return CrailNodeStatus(
        alive=node.alive,
        rack=node.rack or None,
        total=spelt(node.total),
        used=spelt(used),
        free=spelt(free),
        assignments=[
            Assignment(slot=slot, cluster=worker.cluster, pod=worker.pod)
            for slot, worker in sorted(node.workers.items())
        ],
        summary=Summary(
            slots=f"{len(node.workers)}/{node.slots}",
            cpu_free=rounded("cpu", free.get("cpu", 0)),
            memory_free=rounded("memory", free.get("memory", 0)),
            rdma_free=rounded("", sum(free[name] for name in rdma)),
        ),
    ).manifest()
