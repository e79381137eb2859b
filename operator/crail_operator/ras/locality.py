"""Ranks nodes for users' pods by how much of their data each one holds."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from crail_operator.api.names import Manifest
from crail_operator.ras.amounts import add
from crail_operator.ras.fit import FitFailure, PlacementRequest, matches
from crail_operator.ras.nodes import RasNode
from crail_operator.ras.placer import Placer
from crail_operator.ras.ranking import Ranking

_RUNNERS_UP = 8


@dataclass
class WorkloadRequest(PlacementRequest):
    """What some like pods of one Job ask of their nodes. Unlike members, they take no slot."""

    volumes: Sequence[Sequence[Manifest]] = ()  # The node selector terms of each bound volume.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.needs = self.requests

    def exclusion(self, node: RasNode) -> FitFailure | None:
        if node.info and not all(matches(terms, node.info) for terms in self.volumes):
            return FitFailure("are", "out of reach of its volume")
        return super().exclusion(node)


class Choice(NamedTuple):
    node: RasNode
    runners_up: list[RasNode]  # The next nodes in order that hold some of the data.
    rack_has_data: bool


def _claim(held: int, pods: int) -> float:
    """How strongly a node or rack is owed the next pod, given its bytes and the pods it has had.

    This is Sainte-Laguë's rule for seats, so the pods are in proportion however many more come.
    """
    return held / (2 * pods + 1)


class WorkloadPlacer(Placer):
    def choose(
        self, request: WorkloadRequest, held: Mapping[str, int], takes_room: bool = True
    ) -> Iterator[Choice]:
        """Yields a node for one pod after another, while any fits. `held` is bytes by node."""
        siblings, needs = request.siblings, request.needs
        held = {name: size for name, size in held.items() if size and name in self.nodes}
        rack_bytes, rack_pods = Counter[str](), Counter[str]()
        for name, size in held.items():
            rack_bytes[self.nodes[name].rack] += size

        # A rack's crowding is its claim, negated. A node's is its siblings, as for members.
        racks = Ranking(self._cluster, needs)
        within = {rack: Ranking(pool, needs) for rack, pool in self._racks.items()}
        for rack, size in rack_bytes.items():
            racks.add_crowding(rack, -size)

        def count(node: RasNode, pods: int) -> None:
            size, before = rack_bytes[node.rack], rack_pods[node.rack]
            rack_pods[node.rack] += pods
            racks.add_crowding(node.rack, _claim(size, before) - _claim(size, before + pods))
            within[node.rack].add_crowding(node.name, pods)

        def has_room(node: RasNode) -> bool:
            return within[node.rack].rank_of(node.name) is not None

        def claim(node: RasNode) -> float:
            return _claim(held[node.name], siblings[node.name])

        def best_by_rack() -> RasNode | None:
            while (rack := racks.best()) is not None:
                if (name := within[rack].best()) is None:
                    racks.exclude(rack)
                elif request.exclusion(self.nodes[name]):
                    within[rack].exclude(name)
                else:
                    return self.nodes[name]
            return None

        for name in filter(self.nodes.__contains__, siblings):
            count(self.nodes[name], siblings[name])
        holders = [self.nodes[name] for name in sorted(held)]
        holders = [node for node in holders if has_room(node) and not request.exclusion(node)]
        while True:
            holders.sort(key=claim, reverse=True)
            _, tied = next(itertools.groupby(holders, claim), (0, iter(())))
            node = min(
                tied,
                key=lambda node: (racks.rank_of(node.rack), within[node.rack].rank_of(node.name)),
                default=None,
            )
            if (node := node or best_by_rack()) is None:
                return
            if takes_room:
                node.others = add(node.others, needs)
                self._racks[node.rack].take(node.name, needs)
                self._cluster.take(node.rack, needs)
            siblings[node.name] += 1
            count(node, 1)
            others = [other for other in holders if other is not node]
            if not has_room(node):
                holders = others
            yield Choice(node, others[:_RUNNERS_UP], rack_bytes[node.rack] > 0)
