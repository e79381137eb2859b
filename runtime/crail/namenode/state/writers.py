"""Leases, and the blocks that writers hold under them until they publish a file.

A writer sends its bytes straight to DataNodes, so the NameNode cannot see whether it is still at
work. The lease stands in for that: when it is no longer renewed, its blocks are taken back.

After a restart, the writer of a lease in doubt may be alive and unable to say so. Losing its
work is worse than holding a dead writer's blocks, so such a lease stays until it is in the way.
"""

import errno
import itertools

from crail.namenode.state import admission, eviction, expiry, files, lookups
from crail.namenode.state import changes as c
from crail.namenode.state.blockpool import Lease
from crail.namenode.state.core import State
from crail.namenode.state.drafts import Draft
from crail.namenode.state.member import Member
from crail.namenode.state.placement import DISPOSABLE, CopyRule
from crail.namenode.state.shortage import no_room
from crail.wire import limits
from crail.wire.arena import pages_for
from crail.wire.blocks import Block, unpack_block
from crail.wire.errors import path_error
from crail.wire.records import Allocation, AllocationRequest, Condition, Policy, ReleasedBlocks

# In a fragmented arena a block has many runs, and a grant must still fit the journal's spare room.
GRANT_BYTES = 24 << 10
_LAPSES_AT_ONCE = 300


def open_lease(state: State, client: int = 0) -> int:
    lease = state.new_id()
    state.record(c.LeaseOpened(lease))
    state.pool.leases[lease].client = client
    return lease


def renew(state: State, lease: int, client: int | None = None) -> bool:
    if held := state.pool.leases.get(lease):
        held.renewed_at = state.clock.uptime
        if client is not None:
            held.client = client
    return held is not None


def lapse_leases(state: State) -> None:
    due = (lease for lease, held in state.pool.leases.items() if _is_due(state, held))
    for lease in list(itertools.islice(due, _LAPSES_AT_ONCE)):
        state.record(c.LeaseLapsed(lease))


def _is_due(state: State, held: Lease) -> bool:
    if not state.presence.has_lapsed(held.client, held.renewed_at, state.settings.lease_seconds):
        return False
    if held.client is not None or not held.pages:
        return True
    return state.clock.uptime - held.renewed_at > limits.PAUSE_SECONDS or _blocks_drain(state, held)


def _blocks_drain(state: State, held: Lease) -> bool:
    draining = {number: m for number, m in state.pool.members.items() if m.state == "draining"}
    if any(member.lacking for member in draining.values()):
        return True
    return not draining.keys().isdisjoint(held.pages)


def allocate(
    state: State, lease: int, path: str, asked: Policy | None, want: AllocationRequest
) -> Allocation:
    condition = None if want.replaces is None else Condition(replaces=want.replaces)
    target = files.locate_file(state, path, condition)
    if state.backings.prefixes:
        admission.require_fit(state, path, asked)
    rule = files.policy_for(state, target, asked, want.append)[:2]
    blocks = grant(state, lease, path, rule, want)
    expiry.note_upload(state, lease, path, blocks[0])
    page = lookups.page_of(state, blocks)
    return Allocation(state.pool.alias(lease), page, needs_sync=rule[1] != DISPOSABLE)


def grant(
    state: State, lease: int, path: str, rule: CopyRule, want: AllocationRequest
) -> tuple[bytes, ...]:
    """Finds room for a block and its spares, and gives them to a lease."""
    _held(state, lease, path)
    # A little over is allowed, since the file that these blocks replace will give memory back.
    files.require_memory(state, path, -max(state.settings.memory // 16, GRANT_BYTES))
    pages = pages_for(want.size)
    members = _choose_or_evict(state, path, pages, rule, want)
    if len(members) < state.pool.placement.required(rule):
        raise no_room(state, path, pages, rule, members)
    if not all(member.has_free(pages) for member in members):
        raise path_error(errno.EAGAIN, path, "freed space is not usable yet")
    blocks: list[bytes] = []
    room = GRANT_BYTES
    while True:
        copies = tuple([member.take(pages, state.new_id()) for member in members])
        blocks.append(Block(0, want.size, 0, copies).pack())
        room -= len(blocks[-1])
        if len(blocks) > want.spare or room <= 0:
            break
        members = _choose(state, pages, rule, want)
        # A spare may go unused, so it never takes room that another writer could be needing.
        if len(members) < len(copies) or not all(_has_plenty(m, pages) for m in members):
            break
    state.record(c.Granted(lease, tuple(blocks)))
    return tuple(blocks)


def give_back(state: State, lease: int, returned: ReleasedBlocks) -> None:
    if (held := state.pool.leases.get(lease)) is None:
        return
    for number, ticket in returned.fences:
        if member := state.pool.members.get(number):
            member.fence(state.pool.alias(lease), ticket, state.clock.index)
    if keys := tuple(sorted({key for key in returned.keys if held.blocks.get(key)})):
        state.record(c.BlocksReturned(lease, keys))
    for draft in state.names.drafts.of_lease(lease):
        if draft.id in returned.keys:
            state.record(c.DraftDropped(draft.id))


def publish(
    state: State,
    lease: int,
    path: str,
    written: tuple[tuple[int, int], ...],
    policy: Policy | None,
    condition: Condition | None,
    now: float,
) -> int:
    blocks = written_blocks(state, lease, path, written)
    target = files.locate_file(state, path, condition)
    return files.write(state, path, target, b"", blocks, lease, policy, condition, now)


def written_blocks(
    state: State, lease: int, path: str, written: tuple[tuple[int, int], ...]
) -> list[Block]:
    held = _held(state, lease, path).blocks
    keys = {key for key, _ in written}
    if len(keys) < len(written):
        raise ValueError(f"{path}: a block cannot be published twice")
    if not all(map(held.get, keys)):
        raise _lost(path)
    blocks = [unpack_block(held[key])._replace(checksum=checksum) for key, checksum in written]
    _require_a_copy_of_each(state, path, blocks)
    return blocks


def _require_a_copy_of_each(state: State, path: str, blocks: list[Block]) -> None:
    """A file whose DataNode has gone meanwhile must not be acknowledged, or replace a good one."""
    if away := {number: m for number, m in state.pool.members.items() if not m.online}:
        for block in blocks:
            holders = [away.get(copy.member) for copy in block.copies]
            if all(holders):
                names = ", ".join(member.registration.id for member in filter(None, holders))
                cause = f"a part of it is only on DataNodes that are down ({names})"
                if all(member.lost for member in filter(None, holders)):
                    raise path_error(errno.EIO, path, f"{cause}; nothing was published")
                raise path_error(errno.EAGAIN, path, cause)


def draft_of(state: State, lease: int, path: str, id: int) -> Draft:
    _held(state, lease, path)
    draft = state.names.drafts.get(id)
    if draft is None or draft.lease != lease:
        raise _lost(path)
    return draft


def _lost(path: str) -> OSError:
    cause = "the NameNode has lost some of this write's blocks with the end of its journal"
    return path_error(errno.ESTALE, path, f"{cause}; nothing was published")


def _held(state: State, lease: int, path: str) -> Lease:
    if not renew(state, lease):
        cause = (
            "the write's lease lapsed, because the writer was cut off or a server's host rebooted"
        )
        raise path_error(errno.ESTALE, path, f"{cause}; nothing was published")
    return state.pool.leases[lease]


def _choose_or_evict(
    state: State, path: str, pages: int, rule: CopyRule, want: AllocationRequest
) -> list[Member]:
    members = _choose(state, pages, rule, want)
    if not state.caches.is_active:
        return members
    required = state.pool.placement.required(rule)
    for _ in range(required):
        if len(members) == required:
            break
        # A file that is simply replaced may go first, but not one that the write builds on.
        spared = path if want.append or want.replaces else path.rpartition("/")[0]
        if not eviction.make_room_for_copy(state, path, spared, pages, rule, members):
            return members
        members = _choose(state, pages, rule, want)
    if members:
        eviction.evict_ahead(state, path, rule, members[0])
    return members


def _choose(state: State, pages: int, rule: CopyRule, want: AllocationRequest) -> list[Member]:
    members: list[Member] = []
    for _ in range(state.pool.placement.required(rule)):
        location = None if members else want.location
        member = state.pool.placement.choose(pages, rule, members, location, want.avoid)
        if member is None:
            break
        members.append(member)
    return members


def _has_plenty(member: Member, pages: int) -> bool:
    free = member.free.pages if member.free else 0
    # What is cached gives way, so it counts as free while some pages really are.
    free += member.cached_pages if free - pages >= eviction.headroom(member) // 2 else 0
    return member.has_free(pages) and free - pages >= member.pages // 4
