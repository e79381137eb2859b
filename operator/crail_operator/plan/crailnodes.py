"""Keeps a CrailNode for each node, whose status shows the operator's accounting."""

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


def account(observed: Observed) -> RasNodes:
    specs = {name: _spec(manifest) for name, manifest in observed.crailnodes.items()}
    return RasNodes(observed.nodes.values(), observed.pods, specs, observed.settings.rack_label)


def plan_crailnodes(observed: Observed, nodes: RasNodes) -> Iterator[Batch]:
    devices = {
        dig(manifest, "spec", "rdma", "resourceName") for manifest in observed.resources.values()
    }
    for name in sorted(nodes.keys() | observed.crailnodes.keys()):
        found, node = observed.crailnodes.get(name), nodes.get(name)
        if found is None:
            wanted = Kind.CrailNode.manifest({"name": name})
            yield Batch(wanted, [Create(wanted)])
            continue
        spec = _spec(found)
        if node is None and spec != CrailNodeSpec() and (info := observed.nodes.get(name)):
            # Keep the CrailNode of a dead node if an admin has set its spec, as for a reboot.
            rack = info.labels.get(observed.settings.rack_label, "")
            node = RasNode(name, info, rack, spec.slots)
        if node and (status := _status(node, devices)) != found.get("status"):
            yield Batch(found, [SetStatus(found, status)])
        elif node is None and "status" in found:
            # One that has no status was made by an admin before its Node joined, and stays.
            yield Batch(found, [Delete(found)])


def _spec(manifest: Manifest) -> CrailNodeSpec:
    try:
        return CrailNodeSpec.model_validate(manifest.get("spec", {}))
    except ValidationError:
        return CrailNodeSpec(unschedulable=True)


def _status(node: RasNode, devices: Collection[str]) -> Manifest:
    used, free = node.used, node.free
    shown = sorted(name for name in {*node.total, *used} if node.total.get(name) or used.get(name))

    def as_quantities(amounts: Amounts) -> dict[str, str]:
        return {name: exact(name, amounts.get(name, 0)) for name in shown}

    rdma = [name for name in free if name in devices or (is_extended(name) and "rdma" in name)]
    return CrailNodeStatus(
        alive=node.alive,
        rack=node.rack or None,
        total=as_quantities(node.total),
        used=as_quantities(used),
        free=as_quantities(free),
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
