"""Chooses the member for a copy, at a cost that does not grow with the cluster."""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence

from crail.namenode.state.member import Member


class _Tier:
    def __init__(self) -> None:
        self.ring: deque[Member] = deque()
        self.by_location: defaultdict[str, deque[Member]] = defaultdict(deque)
        self.racks: set[str] = set()

    def in_turn(self, location: str | None) -> Iterator[Member]:
        """Every member, those at `location` first. Each one seen goes last, to spread the load."""
        for ring in self.by_location.get(location or ""), self.ring:
            if ring:
                for _ in range(len(ring)):
                    ring.rotate(-1)
                    yield ring[-1]


class Placement:
    """The members that take new blocks. It is made anew when they change."""

    def __init__(self, members: Iterable[Member]) -> None:
        self.members = [member for member in members if member.takes_blocks]
        self.hosts = {member.registration.location for member in self.members}
        tiers: defaultdict[int, _Tier] = defaultdict(_Tier)
        for member in self.members:
            tier = tiers[member.registration.tier]
            tier.ring.append(member)
            tier.by_location[member.registration.location].append(member)
            tier.racks.add(member.registration.rack)
        self._tiers = sorted(tiers.items(), key=lambda numbered: numbered[0])

    def choose(
        self,
        pages: int,
        lowest_tier: int,
        beside: Sequence[Member] = (),
        location: str | None = None,
        avoid: Container[int] = (),
        never: Container[Member] = (),
    ) -> Member | None:
        """The best member with room, now or once its retired pages are free, for one more copy.

        Best is, in this order: not to be avoided, on another host than the copies `beside` it, in
        the lowest tier, in another rack, with room now, at `location`, and next in turn.
        """
        hosts = {member.registration.location for member in beside}
        racks = {member.registration.rack for member in beside}
        must_share_host = self.hosts <= hosts
        best, best_rank = None, None
        for number, tier in self._tiers:
            if number < lowest_tier:
                continue
            ideal = (False, must_share_host, number, tier.racks <= racks, False)
            if best_rank is not None and best_rank <= ideal:
                break
            for member in tier.in_turn(location):
                if member in beside or member in never or not member.will_have_free(pages):
                    continue
                rank = (
                    member.number in avoid,
                    member.registration.location in hosts,
                    number,
                    member.registration.rack in racks,
                    not member.has_free(pages),
                )
                if rank == ideal:
                    return member
                if best_rank is None or rank < best_rank:
                    best, best_rank = member, rank
        return best
