"""Choosing a rack, then a node, for each new member."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from crail_operator.ras.amounts import Amounts
from crail_operator.ras.fit import Demand
from crail_operator.ras.nodes import RasNode, RasNodes, Worker
from crail_operator.ras.ranking import Pool, Ranking


class Placer:
    """Places the members of one round, each in view of those before it."""

    def __init__(self, nodes: RasNodes) -> None:
        self.nodes = nodes
        rooms: dict[str, dict[str, Amounts]] = defaultdict(dict)
        self._clusters: dict[str, Counter[str]] = defaultdict(Counter)
        for node in nodes.values():
            closed = node.unschedulable or (node.facts and node.facts.cordoned)
            rooms[node.rack][node.name] = {} if closed else node.room
            for worker in node.workers.values():
                self._clusters[worker.cluster][node.name] += 1
        self._racks = {rack: Pool(room) for rack, room in rooms.items()}
        self._cluster = Pool({rack: pool.free for rack, pool in self._racks.items()})

    def place(self, demand: Demand, pods: Iterator[str]) -> Iterator[tuple[str, RasNode, int]]:
        """Assign pods, with their nodes and slots. Those that fit nowhere stay in the iterator."""
        racks = Ranking(self._cluster, demand.needs)
        within: dict[str, Ranking] = {}

        def nodes_of(rack: str) -> Ranking:
            if rack not in within:
                within[rack] = Ranking(self._racks[rack], demand.needs)
            return within[rack]

        def count(node: RasNode, members: int) -> None:
            change = -members if demand.pack else members
            racks.crowd(node.rack, change)
            nodes_of(node.rack).crowd(node.name, change)

        neighbours = self._clusters[demand.cluster] if demand.pack else demand.siblings
        for known in filter(self.nodes.__contains__, neighbours):
            count(self.nodes[known], neighbours[known])

        while (rack := racks.best()) is not None:
            if (name := nodes_of(rack).best()) is None:
                racks.exclude(rack)
            elif demand.barred(node := self.nodes[name]):
                nodes_of(rack).exclude(name)
            elif (pod := next(pods, None)) is None:
                return
            else:
                slot = node.assign(Worker(demand.cluster, pod, demand.requests))
                self._racks[rack].take(name, demand.needs)
                self._cluster.take(rack, demand.needs)
                self._clusters[demand.cluster][name] += 1
                demand.siblings[name] += 1
                count(node, 1)
                yield pod, node, slot
