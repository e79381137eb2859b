"""Chooses a rack, and then a node, for each new member."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from crail_operator.ras.amounts import Amounts
from crail_operator.ras.fit import PlacementRequest
from crail_operator.ras.nodes import RasNode, RasNodes, Worker
from crail_operator.ras.ranking import Pool, Ranking


class Placer:
    """Places the members of one round, counting each against the room for the next."""

    def __init__(self, nodes: RasNodes) -> None:
        self.nodes = nodes
        rooms: dict[str, dict[str, Amounts]] = defaultdict(dict)
        self._clusters: dict[str, Counter[str]] = defaultdict(Counter)
        for node in nodes.values():
            closed = node.unschedulable or (node.info and node.info.cordoned)
            rooms[node.rack][node.name] = {} if closed else node.room
            for worker in node.workers.values():
                self._clusters[worker.cluster][node.name] += 1
        self._racks = {rack: Pool(room) for rack, room in rooms.items()}
        self._cluster = Pool({rack: pool.free for rack, pool in self._racks.items()})

    def place(
        self, request: PlacementRequest, pods: Iterator[str]
    ) -> Iterator[tuple[str, RasNode, int]]:
        """Yields each pod with its node and slot. Pods that fit nowhere stay in the iterator."""
        racks = Ranking(self._cluster, request.needs)
        within: dict[str, Ranking] = {}

        def nodes_of(rack: str) -> Ranking:
            if rack not in within:
                within[rack] = Ranking(self._racks[rack], request.needs)
            return within[rack]

        def count(node: RasNode, members: int) -> None:
            change = -members if request.pack else members
            racks.add_crowding(node.rack, change)
            nodes_of(node.rack).add_crowding(node.name, change)

        neighbours = self._clusters[request.cluster] if request.pack else request.siblings
        for known in filter(self.nodes.__contains__, neighbours):
            count(self.nodes[known], neighbours[known])

        while (rack := racks.best()) is not None:
            if (name := nodes_of(rack).best()) is None:
                racks.exclude(rack)
            elif request.exclusion(node := self.nodes[name]):
                nodes_of(rack).exclude(name)
            elif (pod := next(pods, None)) is None:
                return
            else:
                slot = node.assign(Worker(request.cluster, pod, request.requests))
                self._racks[rack].take(name, request.needs)
                self._cluster.take(rack, request.needs)
                self._clusters[request.cluster][name] += 1
                request.siblings[name] += 1
                count(node, 1)
                yield pod, node, slot
