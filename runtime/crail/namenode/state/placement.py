"""How many copies a block gets, and where, at a cost that does not grow with the cluster."""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence

from crail.namenode.state.member import Member
from crail.wire import limits

# A file's lowest tier and its replication. A replication of None is the default: one copy on each
# of `DEFAULT_COPIES` hosts, or on as many as there are.
CopyRule = tuple[int | None, int | None]

DEFAULT_COPIES = 2
# The replication of what may be evicted: one copy, which is not synced and not repaired.
DISPOSABLE = -1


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
    """The members that take new blocks. It is made anew when any member's state changes."""

    def __init__(self, members: Iterable[Member]) -> None:
        members = list(members)
        self.offline = {m.number for m in members if not (m.online or m.is_rejoining)}
        staying = [member for member in members if not member.draining]
        self._wanted = _default_copies(staying)
        self._possible = _default_copies([member for member in staying if member.is_staying])
        self.members = [m for m in staying if m.online and not (m.disk_fails or m.is_stopping)]
        self.hosts = {member.registration.location for member in self.members}
        tiers: defaultdict[int, _Tier] = defaultdict(_Tier)
        for member in self.members:
            tier = tiers[member.registration.tier]
            tier.ring.append(member)
            tier.by_location[member.registration.location].append(member)
            tier.racks.add(member.registration.rack)
        self._tiers = sorted(tiers.items(), key=lambda numbered: numbered[0])

    def wanted(self, rule: CopyRule) -> int:
        """How many copies a block should have. A dead host counts, since it may come back."""
        return abs(rule[1] or 0) or self._wanted[rule[0] or 0]

    def required(self, rule: CopyRule) -> int:
        """How many copies a block must have now. By default, writes go on without a failed host."""
        return abs(rule[1] or 0) or self._possible[rule[0] or 0]

    def choose(
        self,
        pages: int,
        rule: CopyRule,
        beside: Sequence[Member] = (),
        location: str | None = None,
        avoid: Container[int] = (),
        never: Container[Member] = (),
    ) -> Member | None:
        """The best member with room, now or once its retired pages are free, for one more copy.

        Best is, in this order: not to be avoided, on another host than the copies `beside` it, in
        the lowest tier, in another rack, with room now, at `location`, and next in turn. Under
        the default rule two copies never share a host, since the second would protect too little.
        """
        lowest_tier, may_share_host = rule[0] or 0, rule[1] is not None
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
                shares_host = member.registration.location in hosts
                if shares_host and not may_share_host:
                    continue
                rank = (
                    member.number in avoid,
                    shares_host,
                    number,
                    member.registration.rack in racks,
                    not member.has_free(pages),
                )
                if rank == ideal:
                    return member
                if best_rank is None or rank < best_rank:
                    best, best_rank = member, rank
        return best


def _default_copies(members: list[Member]) -> list[int]:
    """For each lowest tier that a file may ask for: its copies, given these members' hosts."""
    hosts = (
        {member.registration.location for member in members if member.registration.tier >= tier}
        for tier in range(limits.TIER + 1)
    )
    return [max(1, min(DEFAULT_COPIES, len(found))) for found in hosts]
