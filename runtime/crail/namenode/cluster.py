"""The NameNode's answers to DataNodes, ObjectServers and admins, and its regular upkeep."""

import asyncio
import contextlib
import errno
import logging
import time
from collections.abc import Iterator
from typing import Protocol

from crail.namenode import wallclock
from crail.namenode.backing import BackingService
from crail.namenode.log.compaction import Compactor
from crail.namenode.log.writer import Commits, JournalWriter
from crail.namenode.state import caching, handover, holds, losses, splits, writers
from crail.namenode.state.core import State
from crail.namenode.state.expiry import Expiry
from crail.namenode.state.locality import locality
from crail.namenode.state.member import Member
from crail.namenode.state.membership import Membership
from crail.namenode.state.repair import Repair
from crail.namenode.state.scrub import Scrub
from crail.rpc.security import ServerSecurity
from crail.wire import limits
from crail.wire.cluster import Commands, Registration
from crail.wire.records import Peer
from crail.wire.status import Locality, NameNodeStatus, Status

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.02
_SLOW_TICKS = 5
# A longer gap between ticks means that this process was stopped. That time is left out of its
# uptime, so that it does not count as the silence of others.
_LONGEST_TICK = 0.5
_SWEEP_AT_ONCE = 1000
_ANNOUNCEMENT_SECONDS = 15.0
_UPKEEP_BYTES = 64 << 10


class NameNodes(Protocol):
    def is_serving(self) -> bool: ...

    def statuses(self) -> tuple[NameNodeStatus, ...]: ...

    async def forget(self, name: str) -> None: ...


class LoneNameNode:
    def __init__(self, name: str | None = None) -> None:
        self.address = ""
        self._name = name

    def is_serving(self) -> bool:
        return True

    def promote(self) -> None:
        """It leads already."""

    def statuses(self) -> tuple[NameNodeStatus, ...]:
        return (NameNodeStatus(self._name or self.address, self.address, "leader"),)

    async def forget(self, name: str) -> None:
        if name in (self._name, self.address):
            raise OSError(errno.EBUSY, f"{name} is the only NameNode")


class ClusterService:
    def __init__(
        self,
        state: State,
        writer: JournalWriter,
        commits: Commits,
        compactor: Compactor,
        cluster: str,
        namenodes: NameNodes,
        security: ServerSecurity,
    ) -> None:
        self._state = state
        self._writer = writer
        self._compactor = compactor
        self._cluster = cluster
        self._commits = commits
        self._sync_always = writer.sync_always
        self._namenodes = namenodes
        self._security = security
        self.backing = BackingService(state)
        self._membership = Membership(state)
        self._expiry = Expiry(state)
        self._repair = Repair(state)
        self._scrub = Scrub(state, self._repair, time.time())
        self._waiting: dict[Member, asyncio.Event] = {}
        # The uptime at which each address was last announced, and whether it has TLS on.
        self._object_servers: dict[str, tuple[float, bool]] = {}
        commits.on_commit = self._wake_members

    def join(
        self, registration: Registration, rebooted: bool, needs_audit: bool
    ) -> tuple[int, bool]:
        # Under `--sync always` a reboot has cost no block that a writer was told is stored.
        member = self._membership.join(registration, rebooted and not self._sync_always)
        if needs_audit:
            self._scrub.begin_audit(member)
        log.info("DataNode %s joined from %r", registration.id, registration.contact.address)
        return member.session, self._sync_always

    async def heartbeat(self, session: int, sequence: int, disk_fails: bool, tls: bool) -> Commands:
        member = self._membership.heartbeat(session, sequence)
        member.tls = tls
        if member.disk_fails != disk_fails:
            news = "fails, so it gets no new blocks" if disk_fails else "works again"
            log.warning("the disk of DataNode %s %s", member.registration.id, news)
            member.disk_fails = disk_fails
            self._state.pool.update_placement()
        # The first answer tells the DataNode that it is listed, so it is not held back.
        if sequence and not member.has_commands(self._commits.committed):
            await self._wait_for_commands(member, session)
        return self._membership.heard(session).commands(self._commits.committed)

    def report(self, session: int, outcomes: tuple[tuple[int, bool | None], ...]) -> None:
        member = self._membership.heard(session)
        for generation, good in outcomes:
            self._repair.report(member, generation, good)
        self._repair.step()
        self._scrub.step_audits()
        self._wake_members()

    def hand_over(self, session: int) -> int:
        return handover.hand_over(self._state, self._repair, self._membership.heard(session))

    def expect_restart(self, member: str) -> None:
        handover.expect_restart(self._state, self._membership.find(member))

    def suspect(self, inode: int, offset: int, generation: int) -> None:
        self._repair.suspect(inode, offset, generation)
        self._wake_members()

    def announce(self, address: str, tls: bool) -> None:
        if address in self._object_servers or len(self._object_servers) < limits.BATCH:
            self._object_servers[address] = self._state.clock.uptime, tls

    def object_servers(self) -> tuple[str, ...]:
        oldest = self._state.clock.uptime - _ANNOUNCEMENT_SECONDS
        self._object_servers = {a: it for a, it in self._object_servers.items() if it[0] >= oldest}
        return tuple(sorted(self._object_servers))

    def damaged_blocks(self, inode: int) -> list[int]:
        return [start for its_inode, start in self._repair.damaged if its_inode == inode]

    def peers(self) -> list[Peer]:
        return [member.peer() for member in self._state.pool.members.values()]

    def status(self) -> Status:
        short, missing = self._repair.shortfall()
        return Status(
            cluster_id=self._cluster,
            files=self._state.names.files,
            under_replicated=short,
            missing=missing,
            datanodes=tuple(member.status() for member in self._state.pool.members.values()),
            objectservers=self.object_servers(),
            namenodes=self._namenodes.statuses(),
            without_tls=tuple(self._without_tls()),
            backings=self.backing.statuses(),
            evictable=tuple(caching.evictable_paths(self._state)),
            evictions=self._state.caches.evictions,
        )

    async def forget_namenode(self, name: str) -> None:
        await self._namenodes.forget(name)

    async def locality(self, path: str) -> Locality:
        steps = locality(self._state, path)
        while (answer := next(steps)) is None:
            await asyncio.sleep(0)
        return answer

    def set_draining(self, member: str, draining: bool) -> None:
        self._membership.set_draining(member, draining)

    async def keep_up(self) -> None:
        state, last, ticks = self._state, time.monotonic(), 0
        has_more = False
        while True:
            await asyncio.sleep(0.001 if has_more or state.names.is_sweeping else _TICK_SECONDS)
            now, ticks = time.monotonic(), ticks + 1
            if not self._namenodes.is_serving():
                last = now  # Nobody is heard meanwhile, so this must not count as their silence.
                continue
            state.clock.uptime, last = state.clock.uptime + min(now - last, _LONGEST_TICK), now
            state.names.sweep(_SWEEP_AT_ONCE)
            if not self._compactor.has_room(_UPKEEP_BYTES, use_reserve=True):
                has_more = False
                continue
            has_more = self._expiry.step(wallclock.now(state))
            has_more |= holds.release_unheld(state) | losses.step(state)
            if ticks % _SLOW_TICKS == 0:
                holds.lapse(state)
                writers.lapse_leases(state)
                splits.lapse_leases(state)
                state.presence.forget_departed()
                state.retries.forget_old()
                state.measure_working_memory()
                self._membership.notice_silence()
                self._scrub.step()
            if self._compactor.has_room(0):
                has_more |= caching.step(state)
                self._repair.step()
            self.backing.step()
            has_more |= bool(state.pending.trees)
            self._scrub.step_audits()
            self._writer.write()
            self._wake_members()

    def _without_tls(self) -> Iterator[str]:
        if not self._security.tls:
            yield "the NameNode"
        for member in self._state.pool.members.values():
            if member.session and not member.tls:
                yield f"DataNode {member.registration.name or member.registration.id}"
        yield from (f"ObjectServer {a}" for a, (_, tls) in self._object_servers.items() if not tls)

    async def _wait_for_commands(self, member: Member, session: int) -> None:
        event = self._waiting[member] = asyncio.Event()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(1.0, self._state.settings.dead_seconds / 10)):
                    await event.wait()
        except asyncio.CancelledError:
            # Its connection has closed, which is the quickest news of a DataNode's death.
            if member.session == session:
                if self._namenodes.is_serving():  # Otherwise it is this NameNode that hung up.
                    log.warning("DataNode %s has left", member.registration.id)
                self._membership.end_session(member)
            raise
        finally:
            if self._waiting.get(member) is event:
                del self._waiting[member]

    def _wake_members(self) -> None:
        for member, event in self._waiting.items():
            if member.has_commands(self._commits.committed):
                event.set()
