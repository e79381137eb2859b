"""The NameNode's answers to DataNodes, ObjectServers and admins, and its regular upkeep."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from crail.namenode.keeper import Keeper
from crail.namenode.state import answers, files, splits, writers
from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.namenode.state.membership import Membership
from crail.namenode.state.repair import Repair
from crail.wire import limits
from crail.wire.records import Enrolment, Orders, Peer, Status

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.02
_SLOW_TICKS = 5
# A longer gap means that this process was stopped, which must not count against its peers.
_LONGEST_TICK = 0.5
_SWEEP_AT_ONCE = 1000
_ANNOUNCEMENT_SECONDS = 15.0
_UPKEEP_BYTES = 64 << 10


class ClusterService:
    def __init__(self, state: State, keeper: Keeper, cluster: str) -> None:
        self._state = state
        self._keeper = keeper
        self._cluster = cluster
        self._membership = Membership(state)
        self._repair = Repair(state)
        self._waiting: dict[Member, asyncio.Event] = {}
        self._audits: dict[int, tuple[int, Iterator[None]]] = {}
        self._object_servers: dict[str, float] = {}
        keeper.on_synced = self._wake_members

    async def join(self, enrolment: Enrolment, rebooted: bool) -> int:
        self._keeper.require_reserve("/", 4096)
        member = self._membership.join(enrolment, rebooted)
        session = member.session
        if rebooted:
            self._audits[member.number] = session, self._repair.audit(member)
        log.info("DataNode %s joined from %r", enrolment.id, enrolment.contact.address)
        self._keeper.write()
        await self._keeper.once_synced(None)
        return session

    def audit(self, session: int, turn: int) -> Orders | None:
        member = self._membership.take_turn(session, turn)
        audited, batches = self._audits.get(member.number, (0, iter(())))
        if not member.unsent_jobs and (audited != session or next(batches, True)):
            self._audits.pop(member.number, None)
            return None
        return member.orders(synced=-1)

    async def heartbeat(self, session: int, turn: int) -> Orders:
        member = self._membership.heartbeat(session, turn)
        # The first answer tells the DataNode that it is listed, so it is not held back.
        if turn and not member.has_orders(self._keeper.synced):
            await self._wait_for_orders(member, session)
        return self._membership.heard(session).orders(self._keeper.synced)

    def report(self, session: int, outcomes: tuple[tuple[int, bool], ...]) -> Any:
        member = self._membership.heard(session)
        self._keeper.require_reserve("/", 1024 * len(outcomes))
        for generation, good in outcomes:
            self._repair.report(member, generation, good)
        self._repair.step()
        self._wake_members()
        return self._keeper.acknowledge(None)

    def suspect(self, inode: int, offset: int, generation: int) -> None:
        self._repair.suspect(inode, offset, generation)
        self._wake_members()

    def announce(self, address: str) -> None:
        if address in self._object_servers or len(self._object_servers) < limits.BATCH:
            self._object_servers[address] = self._state.uptime

    def object_servers(self) -> tuple[str, ...]:
        oldest = self._state.uptime - _ANNOUNCEMENT_SECONDS
        self._object_servers = {a: at for a, at in self._object_servers.items() if at >= oldest}
        return tuple(sorted(self._object_servers))

    def peers(self) -> list[Peer]:
        return [member.peer() for member in self._state.members.values()]

    def status(self) -> Status:
        names = self._state.names
        short, missing = self._repair.shortfall()
        return Status(
            cluster_id=self._cluster,
            files=len(names.nodes) - len(names.directories),
            under_replicated=short,
            missing=missing,
            datanodes=tuple(member.status() for member in self._state.members.values()),
            objectservers=self.object_servers(),
        )

    async def set_draining(self, member: str, draining: bool) -> None:
        self._keeper.require_reserve("/")
        self._membership.set_draining(member, draining)
        self._keeper.write()
        await self._keeper.once_synced(None)

    async def keep_up(self) -> None:
        state, last, ticks = self._state, time.monotonic(), 0
        while True:
            await asyncio.sleep(0.001 if state.names.trash else _TICK_SECONDS)
            now, ticks = time.monotonic(), ticks + 1
            state.uptime, last = state.uptime + min(now - last, _LONGEST_TICK), now
            state.sweep(_SWEEP_AT_ONCE)
            if not self._keeper.has_reserve(_UPKEEP_BYTES):
                continue
            files.expire(state, time.time())
            if ticks % _SLOW_TICKS == 0:
                writers.lapse_leases(state)
                splits.lapse_leases(state)
                answers.forget_old(state)
                self._membership.notice_silence()
            if self._keeper.has_room():
                self._repair.step()
            self._keeper.write()

    async def _wait_for_orders(self, member: Member, session: int) -> None:
        event = self._waiting[member] = asyncio.Event()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(1.0, self._state.settings.dead_seconds / 10)):
                    await event.wait()
        except asyncio.CancelledError:
            # Its connection has closed, which is the quickest news of a DataNode's death.
            if member.session == session:
                log.warning("DataNode %s has left", member.enrolment.id)
                self._membership.end_session(member)
            raise
        finally:
            if self._waiting.get(member) is event:
                del self._waiting[member]

    def _wake_members(self) -> None:
        for member, event in self._waiting.items():
            if member.has_orders(self._keeper.synced):
                event.set()
