"""RasNode and RasNodes: who holds which slot, and what is left."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from crail_operator.api import names
from crail_operator.api.objects import annotation
from crail_operator.api.specs import DEFAULT_SLOTS, CrailNodeSpec
from crail_operator.ras.amounts import UNIT, Amounts, add, exact, parse_amounts, remainder
from crail_operator.ras.info import NodeInfo, PodInfo

SLOTS = "slots"


class Worker(NamedTuple):
    """A member in a slot."""

    cluster: str  # namespace/name
    pod: str
    requests: Amounts


@dataclass
class RasNode:
    name: str
    info: NodeInfo | None  # None once the Node is deleted.
    rack: str = ""
    slots: int = DEFAULT_SLOTS
    unschedulable: bool = False
    total: Amounts = field(default_factory=dict)
    others: Amounts = field(default_factory=dict)  # Taken by pods that are not members.
    workers: dict[int, Worker] = field(default_factory=dict)

    @property
    def alive(self) -> bool:
        return self.info is not None and self.info.dead_since is None

    @property
    def used(self) -> Amounts:
        return add(self.others, *(worker.requests for worker in self.workers.values()))

    @property
    def free(self) -> Amounts:
        return remainder(self.total, self.used if self.alive else self.total)

    @property
    def free_slots(self) -> list[int]:
        # If `slots` is lowered below a member's slot number, it keeps that slot and still counts.
        count = max(0, self.slots - len(self.workers)) if self.alive else 0
        return list(itertools.islice(self._unused_numbers(), count))

    @property
    def room(self) -> Amounts:
        """What is free, with slots as one more resource."""
        return self.free | {SLOTS: len(self.free_slots) * UNIT}

    @property
    def assignments(self) -> dict[str, dict[int, str]]:
        """Pods by cluster and slot."""
        by_cluster: dict[str, dict[int, str]] = {}
        for slot, worker in sorted(self.workers.items()):
            by_cluster.setdefault(worker.cluster, {})[slot] = worker.pod
        return by_cluster

    def assign(self, worker: Worker, slot: int | None = None) -> int:
        """Puts a member in `slot`, by default the lowest that is free."""
        if not self.alive:
            raise ValueError(f"cannot assign {worker.pod} to {self.name}: the node is dead")
        free_slots, free = self.free_slots, self.free
        if not free_slots or slot not in (None, *free_slots):
            which = "no slot is" if slot is None else f"slot {slot} is not"
            raise ValueError(f"cannot assign {worker.pod} to {self.name}: {which} free")
        for name, amount in worker.requests.items():
            if amount > free.get(name, 0):
                raise ValueError(f"cannot assign {worker.pod} to {self.name}: too little {name}")
        slot = free_slots[0] if slot is None else slot
        self.workers[slot] = worker
        return slot

    def release(self, slot: int) -> Worker:
        if slot not in self.workers:
            raise ValueError(f"slot {slot} of {self.name} is already free")
        return self.workers.pop(slot)

    def restore(self, members: Iterable[tuple[str, Worker]]) -> None:
        """Records existing members, each in the slot that its pod names unless that is taken."""
        displaced = []
        for slot, worker in members:
            if slot.isdecimal() and len(slot) < 6 and int(slot) not in self.workers:
                self.workers[int(slot)] = worker
            else:
                displaced.append(worker)
        self.workers.update(list(zip(self._unused_numbers(), displaced, strict=False)))

    def _unused_numbers(self) -> Iterator[int]:
        return (slot for slot in itertools.count() if slot not in self.workers)

    def __str__(self) -> str:
        free = ", ".join(f"{name} {exact(name, left)}" for name, left in sorted(self.free.items()))
        state = "alive" if self.alive else "dead"
        lines = [f"{self.name} ({state}): {len(self.workers)}/{self.slots} slots; free: {free}"]
        lines += [f"  {slot}: {w.cluster} {w.pod}" for slot, w in sorted(self.workers.items())]
        return "\n".join(lines)


class RasNodes(Mapping[str, RasNode]):
    """Every live node, and every dead one that still has members, by name."""

    def __init__(
        self,
        nodes: Iterable[NodeInfo],
        pods: Iterable[PodInfo],
        specs: Mapping[str, CrailNodeSpec],
        rack_label: str,
    ) -> None:
        others: dict[str, list[Amounts]] = {}
        members: dict[str, list[tuple[str, str, Worker]]] = {}
        for pod in pods:
            if pod.member is None:
                others.setdefault(pod.node, []).append(pod.requests)
            elif pod.node:
                metadata = pod.member["metadata"]
                cluster = f"{metadata['namespace']}/{metadata['labels'][names.CLUSTER]}"
                worker = Worker(cluster, metadata["name"], pod.requests)
                created = metadata.get("creationTimestamp", "")
                slot = annotation(pod.member, names.SLOT)
                members.setdefault(pod.node, []).append((created, slot, worker))

        known, default = {info.name: info for info in nodes}, CrailNodeSpec()
        self._nodes: dict[str, RasNode] = {}
        for name in sorted(known.keys() | members.keys()):
            info, spec = known.get(name), specs.get(name, default)
            node = RasNode(name, info, slots=spec.slots, unschedulable=spec.unschedulable)
            node.others = add(*others.get(name, ()))
            if info:
                node.rack = info.labels.get(rack_label, "")
                node.total = remainder(info.allocatable, parse_amounts(spec.reserved))
            oldest_first = sorted(members.get(name, ()), key=lambda m: (m[0], *m[2][:2]))
            node.restore((slot, worker) for _, slot, worker in oldest_first)
            if node.alive or node.workers:
                self._nodes[name] = node

    def __getitem__(self, name: str) -> RasNode:
        return self._nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __str__(self) -> str:
        return "\n".join(map(str, self.values()))
