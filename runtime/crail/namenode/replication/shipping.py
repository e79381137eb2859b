"""The leader's side: it sends entries to its standbys, and works out what is committed.

A standby always has one `fetch` under way, which confirms the batch before. While there is nothing
to send that call is held, so a new entry leaves at once. Whatever is written before the standby
asks again goes as one batch, and so shares one sync there.
"""

import asyncio
import errno
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from crail.namenode.log.compaction import snapshot_entries
from crail.namenode.log.files import END
from crail.namenode.log.writer import until_called_back
from crail.namenode.replication import timing
from crail.namenode.replication.clock import now
from crail.namenode.replication.protocol import Failover, Role
from crail.namenode.replication.replica import Replica
from crail.namenode.replication.standbys import Standby
from crail.namenode.replication.tail import Position
from crail.rpc.dispatcher import Caller, Held
from crail.wire.framing import encode_error, encode_result
from crail.wire.leadership import NameNode

log = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 20
_MOST_QUEUED_BYTES = 128 << 20


class CommitPoint:
    """An index that every member in sync has reached, and the replies that wait for it."""

    def __init__(self, replica: Replica, hurry: Callable[[], None] | None = None) -> None:
        self.committed = replica.writer.committed
        self.on_commit: Callable[[], None] = lambda: None
        self.waiters: deque[tuple[int, Callable[[], None]]] = deque()
        self._writer = replica.writer
        self._hurry = hurry

    def when_committed(self, callback: Callable[[], None]) -> None:
        self.waiters.append((self._writer.written, callback))
        if self._hurry is not None:
            self._hurry()

    async def until_committed(self) -> None:
        if self.committed < self._writer.written:
            await until_called_back(self.when_committed)

    def advance(self, index: float) -> None:
        has_advanced, waiters = index > self.committed, self.waiters
        if has_advanced:
            self.committed = int(index)
        while waiters and waiters[0][0] <= self.committed:
            waiters.popleft()[1]()
        if has_advanced:
            self.on_commit()


@dataclass(eq=False, slots=True)
class _Feed:
    """What one standby has yet to be sent."""

    standby: Standby
    queue: deque[bytes]
    queued_bytes: int
    snapshot: Iterator[bytes] | None
    # Its `fetch`, while that is held, and what sends the reply.
    held: Held | None = None
    release: Callable[[], None] | None = None
    serial: int = 0
    is_invited: bool = False

    def hold(self, release: Callable[[], None]) -> None:
        self.release = release

    def reply(self, message: bytes) -> None:
        held, release, self.held, self.release = self.held, self.release, None, None
        if held is not None and release is not None:
            held.reply = message
            release()

    def take_entries(self) -> list[bytes]:
        entries: list[bytes] = []
        size = 0
        while self.queue and (not entries or size + len(self.queue[0]) <= _BATCH_BYTES):
            entries.append(self.queue.popleft())
            size += len(entries[-1])
        self.queued_bytes -= size
        return entries


class Shipper:
    """One epoch of leading. Its methods `follow` and `fetch` serve the calls of those names."""

    def __init__(self, failover: Failover, replica: Replica, epoch: int) -> None:
        self.standbys = failover.standbys
        self._failover = failover
        self._replica = replica
        self._writer = writer = replica.writer
        self._epoch = epoch
        self._feeds: dict[Caller, _Feed] = {}
        # What would outlast a power cut of every member, and what clients may be shown.
        self.durable = CommitPoint(replica, None if writer.sync_always else self._hurry_syncs)
        self.shown = self.durable if writer.sync_always else CommitPoint(replica)
        # The calls that came while a standby's promise had run out.
        self._stalled: set[asyncio.Future[None]] = set()
        self._disk_index, self._disk_worked_at = writer.committed, now()
        writer.on_write, writer.on_commit = self._ship, self.advance

    @property
    def callers(self) -> list[Caller]:
        return list(self._feeds)

    @property
    def disk_hangs(self) -> bool:
        return now() - self._disk_worked_at > timing.DISK_SILENCE

    def may_serve(self) -> bool:
        """Whether it is certain that no other member serves."""
        return now() < self.standbys.promised_until

    async def until_may_serve(self) -> None:
        while not self.may_serve():
            self._stalled.add(renewed := asyncio.get_running_loop().create_future())
            try:
                await renewed
            finally:
                self._stalled.discard(renewed)

    def follow(
        self, member: tuple[str, str, str], epoch: int, position: tuple[int, int], *, caller: Caller
    ) -> int | None:
        joining = NameNode(*member)
        if epoch != self._epoch or self._failover.role is not Role.LEADER:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "it does not lead in that epoch")
        for other, feed in list(self._feeds.items()):
            if other is caller or feed.standby.member.id == joining.id:
                self._drop(other, "it has connected again")
        self._writer.write()
        missed = self._replica.tail.after(Position(*position))
        snapshot = snapshot_entries(self._replica.state) if missed is None else None
        standby, queue = self.standbys.attach(joining, now()), deque(missed or ())
        self._feeds[caller] = _Feed(standby, queue, sum(map(len, queue)), snapshot)
        how = "a snapshot" if missed is None else f"{len(missed)} entries"
        log.info("the NameNode %s follows, and needs %s", joining.name, how)
        return self._replica.compactor.snapshot_bytes() if missed is None else None

    def fetch(self, held: int, synced: int, *, caller: Caller) -> tuple[object, ...] | Held:
        if (feed := self._feeds.get(caller)) is None:
            raise ConnectionAbortedError(errno.ECONNABORTED, "it went on without this member")
        self.standbys.confirm(feed.standby, held, synced, self._writer.written, now())
        self.advance()
        if self._has_news(feed):
            return self._next_batch(feed)
        feed.held = Held(None, feed.hold)
        return feed.held

    def advance(self) -> None:
        """Lets go whatever need no longer wait. Call it whenever `standbys` has changed."""
        standbys, writer = self.standbys, self._writer
        if self.shown is not self.durable:
            self.shown.advance(min(standbys.held, writer.written))
        self.durable.advance(min(standbys.synced, writer.committed))
        if self._stalled and self.may_serve():
            while self._stalled:
                if not (renewed := self._stalled.pop()).done():
                    renewed.set_result(None)

    def tick(self) -> None:
        """Drops the standbys that are gone, and sends the others a heartbeat if one is due."""
        moment, writer = now(), self._writer
        is_idle = writer.committed == writer.written and not writer.paused
        if is_idle or writer.committed > self._disk_index:
            self._disk_index, self._disk_worked_at = writer.committed, moment
        silent = self.standbys.silent(moment)
        for caller, feed in list(self._feeds.items()):
            if caller.tcp is None:
                self._drop(caller, "it has hung up")
            elif feed.standby in silent:
                self._drop(caller, "it does not answer")
            elif feed.queued_bytes > _MOST_QUEUED_BYTES:
                self._drop(caller, "it does not keep up")
            elif self._has_news(feed) or moment - feed.standby.sent_at >= timing.HEARTBEAT:
                self._send(feed)
        self.advance()

    def invite(self, id: str) -> Caller:
        caller, feed = next(pair for pair in self._feeds.items() if pair[1].standby.member.id == id)
        feed.is_invited = True
        self._send(feed)
        return caller

    def _ship(self, index: int, payload: bytes) -> None:
        self._replica.tail.append(self._epoch, index, payload)
        for feed in self._feeds.values():
            feed.queue.append(payload)
            feed.queued_bytes += len(payload)
            self._send(feed)
        if self.standbys.held == math.inf and self.shown is not self.durable:
            self.shown.committed = index

    def _send(self, feed: _Feed) -> None:
        if feed.release is not None:
            feed.reply(encode_result(self._next_batch(feed)))

    def _hurry_syncs(self) -> None:
        self._writer.sync_soon()
        for feed in list(self._feeds.values()):
            self._send(feed)

    def _has_news(self, feed: _Feed) -> bool:
        standby, record = feed.standby, self._failover.record
        assert record is not None
        if feed.queue or standby.awaited_from is None or feed.serial != record.serial:
            return True
        return feed.is_invited or (standby.synced < standby.held and self._must_sync(standby))

    def _must_sync(self, standby: Standby) -> bool:
        return self._writer.sync_always or bool(self.durable.waiters) or not standby.is_caught_up

    def _next_batch(self, feed: _Feed) -> tuple[object, ...]:
        """The fields of a `Batch`. A plain tuple is quicker to make and to pack."""
        assert self._failover.record is not None
        part = None
        if feed.snapshot is not None and (part := next(feed.snapshot, END)) == END:
            feed.snapshot = None
        entries, feed.serial = feed.take_entries(), self._failover.record.serial
        self.standbys.sent(feed.standby, self._writer.written, now())
        is_invited = feed.is_invited and not feed.queue
        feed.is_invited &= not is_invited
        return feed.serial, entries, part, self._must_sync(feed.standby), is_invited

    def _drop(self, caller: Caller, reason: str) -> None:
        feed = self._feeds.pop(caller)
        if self._failover.role is Role.LEADER:
            log.warning("going on without the NameNode %s: %s", feed.standby.member.name, reason)
        self.standbys.detach(feed.standby)
        feed.reply(encode_error(ConnectionAbortedError(errno.ECONNABORTED, reason)))
