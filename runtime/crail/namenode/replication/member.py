"""A NameNode that has an arbiter: it stands by, leads when its turn comes, and stands by again."""

import asyncio
import errno
import logging
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from crail.namenode.garbage import free_old_state
from crail.namenode.log.journal import Journal
from crail.namenode.replication import timing
from crail.namenode.replication.arbiter import Arbiter
from crail.namenode.replication.clock import now
from crail.namenode.replication.following import Follower
from crail.namenode.replication.identity import MemberFile, new_id
from crail.namenode.replication.polling import ArbiterPoller, Signal
from crail.namenode.replication.protocol import Failover, Memory, Role
from crail.namenode.replication.reasons import unready_reason
from crail.namenode.replication.replica import Replica
from crail.namenode.replication.shipping import Shipper
from crail.namenode.state.core import StoreSettings
from crail.net.awaited import in_thread
from crail.rpc.dispatcher import Dispatcher
from crail.rpc.process import ServerProcess
from crail.rpc.security import ServerSecurity
from crail.rpc.server import RpcServer
from crail.wire import replication as calls
from crail.wire.addresses import parse_address
from crail.wire.calls import calls_in
from crail.wire.handshake import Greeting
from crail.wire.leadership import NameNode, Record
from crail.wire.status import NameNodeRole, NameNodeStatus

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_HAND_OVER_SECONDS = 5.0
_ADMIN_SECONDS = 10.0
# A reason for not being ready is logged only if it lasts for this long.
_PASSING_SECONDS = 0.5
_REPLAYING = "it is replaying its journal"

# Gives a leader's dispatcher, and the upkeep that it does while it serves.
OpenServices = Callable[[Replica, Shipper], tuple[Dispatcher, Coroutine[Any, Any, None]]]


@dataclass(frozen=True)
class MemberSettings:
    store: StoreSettings
    sync_always: bool
    security: ServerSecurity
    cluster_id: str | None


class Member:
    """`run` goes on until it is cancelled. Before an orderly stop, call `resign`."""

    failover: Failover

    def __init__(self, settings: MemberSettings, arbiter: Arbiter, process: ServerProcess) -> None:
        self.shipper: Shipper | None = None
        # Answers while it does not lead. The greeting tells clients to make no calls then.
        self._idle = Dispatcher(calls_in(calls), self, _NoShipper())
        greeting = Greeting("NameNode", "", "", settings.store.block_size, not_leading=_REPLAYING)
        self.server = RpcServer(self._idle, settings.security, greeting)
        self._settings = settings
        self._arbiter = arbiter
        self._process = process
        self._follower: Follower | None = None
        self._upkeep: list[asyncio.Task[None]] = []
        self._changed = Signal()
        self._storing = asyncio.Lock()
        self._has_started = self._is_leaving = False
        self._reason: str | None = _REPLAYING
        self._warn_at = math.inf

    async def run(
        self, journal: Journal, name: str, address: str, open_services: OpenServices
    ) -> None:
        await self._start(journal, name, address)
        polling = self._process.task(self._poller.run())
        try:
            while True:
                if epoch := await self._stand_by():
                    await self._lead(epoch, open_services)
                await self._reload()
        finally:
            polling.cancel()
            if hasattr(self, "_replica"):
                await self._replica.close()

    async def resign(self) -> None:
        """Stops serving, and waits until a standby has taken over, if there is one."""
        self._is_leaving = True
        shipper = self.shipper
        if shipper and self.failover.role is Role.LEADER and await self._hand_over(shipper):
            # What sends clients to the leader may lag, so this member tells them meanwhile.
            await asyncio.sleep(self._arbiter.linger_seconds)

    @property
    def record(self) -> Record | None:
        return self.failover.record if self._has_started else None

    def is_serving(self) -> bool:
        shipper = self.shipper
        return shipper is not None and self.failover.role is Role.LEADER and shipper.may_serve()

    def statuses(self) -> tuple[NameNodeStatus, ...]:
        record = self.failover.record
        assert record is not None
        return tuple(NameNodeStatus(m.name, m.address, self._role(m.id)) for m in record.members)

    async def forget(self, name: str) -> None:
        def listed() -> list[NameNodeStatus]:
            return [status for status in self.statuses() if name in status[:2]]

        for status in listed():
            if status.role != "away":
                raise OSError(errno.EBUSY, f"the NameNode {name} is running; stop it first")
            self.failover.forget(status.name)
        if not await _within(_ADMIN_SECONDS, lambda: not listed()):
            raise OSError(errno.EBUSY, f"cannot use the arbiter: {self._poller.error}")

    async def promote(self) -> None:
        if not self._has_started or (self.failover.log is None and not self.failover.is_following):
            raise OSError(errno.EBUSY, f"{_REPLAYING}; try again when it has done")
        failover = self.failover
        if failover.log and failover.log.is_empty and not failover.is_following:
            raise OSError(
                errno.ENOENT, "its journal is empty; promote another, or restore a backup"
            )
        failover.accepts_loss = not self._hears_leader()
        try:
            await _within(_ADMIN_SECONDS, lambda: self.is_serving() or self._hears_leader())
        finally:
            failover.accepts_loss = False
        if leader := self._hears_leader() and failover.leader_to_follow:
            raise OSError(errno.EBUSY, f"{leader.name} leads, so there is no loss to accept")
        if not self.is_serving():
            raise OSError(errno.EBUSY, f"it has not taken over: {self._reason}")

    def _hears_leader(self) -> bool:
        return self.failover.is_following or bool(self._follower and self._follower.is_at_fault)

    async def _start(self, journal: Journal, name: str, address: str) -> None:
        self._file = MemberFile(journal.directory)
        memory = self._file.recall(journal)
        await self._store(memory)
        replica = self._replica = await self._replay(journal)
        memory = memory.with_journal(replica.log.is_empty, new_id())
        may_found = not (self._settings.cluster_id or journal.recovery.cluster)
        self.failover = Failover(NameNode(memory.id, name, address), memory, may_found, now())
        self.failover.loaded(replica.log, now())
        self._poller = ArbiterPoller(self._arbiter, self.failover, self._remember, self._notice)
        self._has_started = True

    async def _stand_by(self) -> int | None:
        """Returns the epoch in which it is to lead, or None if its state must be loaded again."""
        failover, replica = self.failover, self._replica
        while True:
            if failover.leader_to_follow is not None:
                await self._follow()
                if not replica.is_whole:
                    return None
            elif epoch := failover.begin_leading(now()):
                return epoch
            else:
                self._report()
                await self._changed.wait(_TICK_SECONDS)

    async def _follow(self) -> None:
        """Follows the record's leader, until that changes."""
        failover, replica, token = self.failover, self._replica, self._settings.security.token
        follower = Follower(failover, replica, token, self._remember, self._poller.read_soon)
        self._follower, leader = follower, failover.leader_to_follow
        following = self._process.task(follower.run())
        try:
            while failover.leader_to_follow == leader and not following.done():
                if failover.record and failover.record.epoch != follower.record.epoch:
                    break
                self._report()
                await self._changed.wait(0.001 if replica.tidy() else _TICK_SECONDS)
        finally:
            following.cancel()
            await asyncio.wait([following])
            self._follower = None

    async def _lead(self, epoch: int, open_services: OpenServices) -> None:
        failover, replica = self.failover, self._replica
        assert failover.record is not None
        shipper = Shipper(failover, replica, epoch)
        await replica.take_lead(failover.record.cluster, epoch)
        failover.loaded(replica.log, now())
        await self._remember()
        self.shipper = shipper
        dispatcher, upkeep = open_services(replica, shipper)
        announcing = self._poller.keep_announcing(shipper.may_serve)
        self._upkeep = [self._process.task(work) for work in (upkeep, announcing)]
        try:
            self.server.switch(dispatcher)
            log.info("the NameNode of cluster %s leads, in epoch %d", replica.log.cluster, epoch)
            while failover.is_leader or self._is_leaving:
                shipper.tick()
                if shipper.disk_hangs and failover.role is Role.LEADER and failover.successor:
                    log.error("the journal's disk hangs, so this NameNode hands over")
                    await self._hand_over(shipper)
                    failover.stand_down()
                self._report()
                await self._changed.wait(_TICK_SECONDS)
            log.warning("this NameNode no longer leads")
        finally:
            self.shipper = None
            self._stop_serving(None)

    async def _hand_over(self, shipper: Shipper) -> bool:
        """Stops serving for the rest of the epoch. Returns whether a standby was invited."""
        failover = self.failover
        successor = failover.resign()
        self._stop_serving(shipper)
        if successor is None:
            return False
        caller = shipper.invite(successor)
        # It hangs up once the record names it, or if it is being stopped too.
        await _within(_HAND_OVER_SECONDS, lambda: caller.tcp is None or not failover.is_leader)
        self._poller.read_soon()
        return True

    def _stop_serving(self, shipper: Shipper | None) -> None:
        """Clients send their unanswered calls again elsewhere. A `shipper` keeps its standbys."""
        while self._upkeep:
            self._upkeep.pop().cancel()
        self.server.switch(self._idle, spared=shipper.callers if shipper else ())
        self._report()

    async def _reload(self) -> None:
        self.failover.log = None
        self._report()
        await self._replica.until_compacted()
        directory, cluster = self._replica.journal.directory, self._replica.journal.cluster
        await self._replica.close()
        del self._replica
        free_old_state()
        self._replica = await self._replay(Journal(directory, cluster, may_be_empty=True))
        self.failover.loaded(self._replica.log, now())

    async def _replay(self, journal: Journal) -> Replica:
        store, sync_always = self._settings.store, self._settings.sync_always
        return await in_thread(Replica, journal, store, sync_always, self._process)

    async def _remember(self) -> None:
        async with self._storing:
            if (memory := self.failover.memory) != self._file.memory:
                await self._store(memory)

    async def _store(self, memory: Memory) -> None:
        storing = in_thread(self._file.store, memory, self._settings.sync_always)
        try:
            await asyncio.shield(storing)
        finally:
            # Even if this is cancelled, the next one must not begin before the thread has done.
            await storing

    def _notice(self) -> None:
        self._changed.set()

    def _report(self) -> None:
        """Tells the probe and new clients how it stands."""
        failover, record = self.failover, self.failover.record
        is_leading = self.shipper is not None and failover.role is Role.LEADER
        if self._follower and self._follower.is_at_fault:
            reason: str | None = f"it cannot follow the leader: {self._follower.error}"
        elif not is_leading:
            leader_error = self._follower.error if self._follower else ""
            reason = unready_reason(failover, self._poller.error, leader_error)
        elif now() - failover.standbys.promised_until > timing.STANDBY_SILENCE:
            cause = self._poller.error or "its record was deleted or replaced"
            reason = f"it has lost a standby, and needs the arbiter to go on without: {cause}"
        else:
            reason = None
        if reason != self._reason:
            self._reason, self._warn_at = reason, now() + _PASSING_SECONDS
        elif reason and now() >= self._warn_at:
            self._warn_at = math.inf
            log.warning("not ready: %s", reason)
        members = sorted(record.members, key=lambda m: m.id != record.leader) if record else []
        self.server.greeting = self.server.greeting._replace(
            cluster=record.cluster if record else "",
            epoch=record.epoch if record and is_leading else 0,
            members=tuple(dict.fromkeys([*(m.address for m in members), failover.me.address])),
            not_leading=reason or ("" if is_leading else "it is a standby"),
        )
        if self._is_leaving:
            return
        if reason:
            self._process.unready_because = reason
        else:
            self._process.ready(parse_address(failover.me.address))

    def _role(self, id: str) -> NameNodeRole:
        failover = self.failover
        assert failover.record is not None
        if id == failover.me.id:
            return "leader"
        standby = failover.standbys.by_id.get(id)
        if standby is None or not standby.is_connected:
            return "away"
        is_in_sync = standby.is_caught_up and id in failover.record.in_sync
        return "standby" if is_in_sync else "catching-up"


class _NoShipper:
    def follow(self, *_: object) -> None:
        raise ConnectionRefusedError(errno.ECONNREFUSED, "it does not lead")

    fetch = follow


async def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = now() + seconds
    while not condition() and now() < deadline:
        await asyncio.sleep(_TICK_SECONDS)
    return condition()
