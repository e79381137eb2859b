"""A standby's side: it fetches the leader's entries, journals them, and applies them at once.

So its state is always ready to serve. It may hold changes that were never committed. If it takes
over they become so, and if another does, a snapshot replaces them.
"""

import asyncio
import contextlib
import errno
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from crail.namenode.log.entries import Entry, UnknownRecord
from crail.namenode.log.files import END
from crail.namenode.replication.clock import now
from crail.namenode.replication.link import LeaderLink
from crail.namenode.replication.protocol import Failover
from crail.namenode.replication.replica import Replica
from crail.rpc.client import result_of
from crail.wire import replication as calls
from crail.wire.addresses import parse_address
from crail.wire.errors import describe
from crail.wire.framing import LENGTH, Bytes
from crail.wire.leadership import Record
from crail.wire.quantities import format_size
from crail.wire.replication import Batch
from crail.wire.tokens import Token

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
# After a fault that another attempt is likely to meet too, such as a full disk.
_REST_SECONDS = 2.0
_INSTALL_POLL_SECONDS = 0.005
# More than a batch holds, so that the spool shrinks however busy the leader is.
_UNSPOOLED_BYTES = 4 << 20
_ENTRY_OVERHEAD = 32
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)


class Follower:
    """Follows the leader of one epoch, through any number of connections."""

    def __init__(
        self,
        failover: Failover,
        replica: Replica,
        token: Token,
        remember: Callable[[], Awaitable[None]],
        on_news: Callable[[], None],
    ) -> None:
        """`remember` stores the member's memory. `on_news` has the arbiter read at once."""
        assert failover.record is not None
        self.record: Record = failover.record
        self.error = ""
        # Set while the leader answers, and the error lies with this member.
        self.is_at_fault = False
        self._failover = failover
        self._replica = replica
        self._token = token
        self._remember = remember
        self._on_news = on_news
        self._serial = self.record.serial

    async def run(self) -> None:
        """Returns only if a snapshot was broken off, after which the journal must be replayed."""
        record, replica = self.record, self._replica
        address = parse_address(record.member(record.leader).address)
        await self._remember()
        while replica.is_whole:
            try:
                link = await LeaderLink.connect(address, self._token, record.cluster)
                with contextlib.closing(link):
                    await self._follow(link)
            except (OSError, UnknownRecord) as error:
                self.error = describe(error)
                if isinstance(error, UnknownRecord):
                    self.error = f"it sent {error}; upgrade this NameNode"
                self.is_at_fault = not isinstance(error, OSError) or error.errno in _DISK_ERRORS
                is_refused = isinstance(error, ConnectionError)
                self._failover.lost_leader(record.epoch, is_refused)
                is_passing = is_refused or isinstance(error, TimeoutError)
                await asyncio.sleep(_RETRY_SECONDS if is_passing else _REST_SECONDS)

    async def _follow(self, link: LeaderLink) -> None:
        replica = self._replica
        reply = link.ask(calls.follow, self._failover.me, self.record.epoch, replica.position)
        snapshot_bytes = result_of(calls.follow, await reply)
        self._hear()
        replica.open(self.record.cluster)
        if snapshot_bytes is None:
            await self._make_room(0)
        elif not await asyncio.to_thread(replica.journal.has_room_for_snapshot, snapshot_bytes):
            raise self._disk_full(f"the leader's snapshot of {format_size(snapshot_bytes)}")
        self.error, self.is_at_fault = "", False
        if snapshot_bytes is not None:
            await self._load_snapshot(link)
            await self._make_room(0)
        writer, compactor = replica.writer, replica.compactor
        await writer.until_committed()
        reply = link.ask(calls.fetch, writer.written, writer.committed)
        while True:
            batch = self._take(await reply)
            entries: list[Entry] = []
            if batch.entries:
                size = _size(batch.entries)
                if not compactor.has_room(size + compactor.standby_reserve(), use_reserve=True):
                    await self._make_room(size)
                entries = replica.write(batch.entries)
            if batch.must_sync or writer.sync_always or batch.is_invited:
                replica.apply(entries)
                if batch.is_invited:
                    self._failover.invited(self.record.epoch)
                    self._on_news()
                await writer.until_committed()
                reply = link.ask(calls.fetch, writer.written, writer.committed)
                continue
            try:
                # A client waits for this answer, so it goes first.
                reply = link.ask(calls.fetch, writer.written, writer.committed)
            finally:
                replica.apply(entries)

    async def _load_snapshot(self, link: LeaderLink) -> None:
        """Meanwhile the later entries wait on this disk, so that the leader need not keep them."""
        replica = self._replica
        log.info("loading a snapshot from %s", self.record.member(self.record.leader).name)
        self._failover.log = None
        await replica.begin_snapshot()
        with contextlib.closing(_Spool(replica.journal.directory)) as spool:
            reply = link.ask(calls.fetch, 0, 0)
            while (part := spool.add(self._take(await reply))) != END:
                # The leader packs the next part while this one is applied.
                reply = link.ask(calls.fetch, 0, 0)
                await replica.add_to_snapshot(part or END)
            finishing = asyncio.ensure_future(replica.finish_snapshot())
            try:
                while not (await asyncio.wait([finishing], timeout=_INSTALL_POLL_SECONDS))[0]:
                    spool.add(self._take(await link.ask(calls.fetch, 0, 0)))
            finally:
                await finishing
                self._failover.loaded(replica.log, now())
            await self._remember()
            while payloads := spool.take(_UNSPOOLED_BYTES):
                await self._make_room(_size(payloads))
                replica.apply(replica.write(payloads))
                if spool.has_more:
                    spool.add(self._take(await link.ask(calls.fetch, 0, 0)))

    def _take(self, reply: Bytes) -> Batch:
        batch = result_of(calls.fetch, reply)
        self._hear()
        if batch.serial != self._serial:
            self._serial = batch.serial
            self._on_news()
        return batch

    def _hear(self) -> None:
        if not self._failover.heard(self.record.epoch, now()):
            raise ConnectionAbortedError(errno.ECONNABORTED, "its epoch is over")

    async def _make_room(self, size: int) -> None:
        compactor = self._replica.compactor
        if not await compactor.make_room(size + compactor.standby_reserve(), use_reserve=True):
            raise self._disk_full("more changes")

    def _disk_full(self, what: str) -> OSError:
        """This also has its own journal compacted, if that would make room."""
        self._replica.compactor.disk_full("/")
        cause = f"its journal's disk has no room for {what}"
        return OSError(errno.ENOSPC, f"{cause}; give it more room, or an empty directory")


class _Spool:
    """A queue of entries, in a file that has no name."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._taken = self._end = 0

    @property
    def has_more(self) -> bool:
        return self._taken < self._end

    def add(self, batch: Batch) -> bytes | None:
        """Keeps a batch's entries, and returns its part of the snapshot."""
        self._file.seek(0, os.SEEK_END)
        for payload in batch.entries:
            self._end += self._file.write(LENGTH.pack(len(payload)) + payload)
        return batch.snapshot

    def take(self, most: int) -> list[bytes]:
        payloads, start = [], self._file.seek(self._taken)
        while self.has_more and self._taken - start < most:
            (size,) = LENGTH.unpack(self._file.read(LENGTH.size))
            payloads.append(self._file.read(size))
            self._taken += LENGTH.size + size
        return payloads

    def close(self) -> None:
        self._file.close()


def _size(payloads: Sequence[bytes]) -> int:
    return sum(map(len, payloads)) + _ENTRY_OVERHEAD * len(payloads)
