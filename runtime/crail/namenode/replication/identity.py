"""The file `member`, which makes a journal one member's, and holds what that must remember.

It has two slots of a fixed size, which are written in turn. So it needs no room on a full disk, and
a power cut spares one of them. It also holds its own inode's number, by which a copy is told from
the original: a copy lacks whatever came after it was made.
"""

import errno
import json
import os
import secrets
from pathlib import Path

import xxhash

from crail.namenode.log.journal import Journal
from crail.namenode.replication.protocol import Memory
from crail.net.host import sync_directory, write_at
from crail.wire.leadership import Record

NAME = "member"
_SLOT = 32 << 10
_CHECKSUM = 16


def new_id() -> str:
    return secrets.token_hex(8)


class MemberFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / NAME
        # None if there is no such file, or none of it can be read.
        self.memory: Memory | None = None
        self._count = 0
        self._is_copy = self._synced_always = False
        self._read()

    def recall(self, journal: Journal) -> Memory:
        """What a member starts with. Call it before the replay, which tidies the evidence away."""
        memory, found = self.memory, journal.recovery
        if memory is None:
            return Memory(new_id())
        if self._is_copy or found.was_refused:
            return memory._replace(id=new_id())
        if found.lost_power and not self._synced_always:
            return memory.after_losing_unsynced(new_id())
        return memory

    def check_may_run_alone(self) -> None:
        memory = self.memory
        if memory is not None and memory.record is not None and not memory.was_alone:
            cause = "this journal is one of several NameNodes', and another may have later changes"
            remedy = f"start it with --arbiter or, to give those up, delete the file `{NAME}`"
            raise OSError(errno.EBUSY, f"{cause}; {remedy}", str(self._path.parent))

    def store(self, memory: Memory, sync_always: bool) -> None:
        """Returns when it is on the disk."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            status = os.fstat(descriptor)
            if status.st_size < 2 * _SLOT:
                os.posix_fallocate(descriptor, 0, 2 * _SLOT)
                sync_directory(self._path.parent)
            record = memory.record and memory.record.to_json()
            fields = memory._asdict() | {"record": record, "sync_always": sync_always}
            text = json.dumps(fields | {"count": self._count + 1, "inode": status.st_ino}).encode()
            slot = (xxhash.xxh3_64_hexdigest(text).encode() + text).ljust(_SLOT)
            write_at(descriptor, slot, (self._count + 1) % 2 * _SLOT)
            os.fdatasync(descriptor)
        finally:
            os.close(descriptor)
        self.memory, self._count = memory, self._count + 1

    def _read(self) -> None:
        try:
            stored, inode = self._path.read_bytes(), self._path.stat().st_ino
        except FileNotFoundError:
            return
        for slot in stored[:_SLOT], stored[_SLOT:]:
            checksum, text = slot[:_CHECKSUM], slot[_CHECKSUM:].rstrip()
            if checksum != xxhash.xxh3_64_hexdigest(text).encode():
                continue
            if (fields := json.loads(text))["count"] > self._count:
                record = fields["record"] and Record.from_json(fields["record"])
                rivals = tuple(fields["rivals"])
                self.memory = Memory(fields["id"], record, rivals, fields["has_journal"])
                self._count, self._synced_always = fields["count"], fields["sync_always"]
                self._is_copy = fields["inode"] != inode
