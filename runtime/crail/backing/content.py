"""One version of a dirty file, read in order for its upload.

Its absent ranges come straight from the bucket and take no room in the store. So a file that is
larger than the store can be renamed or changed. The blocks that it had while it was clean may have
been lost before they got a second copy. Those come from the bucket too, if their checksums agree.
"""

import contextlib
import enum
import errno

import xxhash

from crail.backing.bucket import Changed
from crail.backing.session import Session
from crail.client.internal import hold_version, read_range, run
from crail.wire import namenode as calls
from crail.wire.backing import UploadJob
from crail.wire.blocks import Block, checksum, unpack_block


class _Where(enum.Enum):
    STORE = enum.auto()
    BUCKET = enum.auto()
    LOST = enum.auto()


class Content:
    def __init__(self, session: Session, job: UploadJob) -> None:
        self._session = session
        self._job = job
        try:
            self._version = hold_version(session.client, f"{session.path}/{job.key}")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise _overtaken() from None
        if self._version.inode != job.inode:
            self._version.release()
            raise _overtaken()
        self.id, self.size = self._version.id, self._version.size
        self._has_met_damage = False
        self.rewind()

    @property
    def digest(self) -> str:
        """Of what has been read."""
        return self._digest.hexdigest()

    def rewind(self) -> None:
        self._offset, self._digest = 0, xxhash.xxh3_128()
        # The next blocks, with the nearest last, and the members that can be reached.
        self._blocks: list[Block] = []
        self._online: set[int] = set()

    def read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            self._session.note_progress(self._job.id)
            try:
                length = self._read_some(rest)
            except OSError as error:
                if error.errno == errno.EIO and self._job.source and not self._has_met_damage:
                    self._has_met_damage, self._blocks = True, []
                    continue
                # A hold keeps no absent range, and none at all past the end of its lease.
                is_gone = error.errno == errno.ESTALE and error.filename == self._version.path
                raise _overtaken() if is_gone else error from None
            self._offset, rest = self._offset + length, rest[length:]
        self._digest.update(data)
        return data

    def close(self) -> None:
        self._version.release()

    def _read_some(self, into: memoryview) -> int:
        """Reads for as far as the bytes are in one place. Returns how far that is."""
        start, version, source = self._offset, self._version, self._job.source
        if source is None or start < len(version.head):
            into = into if source is None else into[: len(version.head) - start]
            run(read_range(version, start, into))
            return len(into)
        first = self._block_at(start)
        where, end = self._where(first), first.start + first.size
        while where is not _Where.LOST and end < start + len(into):
            if self._where(block := self._block_at(end)) is not where:
                break
            end = block.start + block.size
        into = into[: end - start]
        if where is _Where.BUCKET:
            self._session.bucket.read_into(*source, start, into)
        elif where is _Where.LOST and (data := self._from_object(source, first)):
            into[:] = memoryview(data)[start - first.start :][: len(into)]
        else:
            run(read_range(version, start, into))
        return len(into)

    def _where(self, block: Block) -> _Where:
        if block.is_absent:
            return _Where.BUCKET
        is_near = any(copy.member in self._online for copy in block.copies)
        is_lost = block.is_stored and (self._has_met_damage or not is_near)
        return _Where.LOST if is_lost else _Where.STORE

    def _from_object(self, source: tuple[str, str], block: Block) -> bytearray | None:
        with contextlib.suppress(Changed):
            data = self._session.bucket.read(*source, block.start, block.size)
            return data if checksum(data) == block.checksum else None
        return None

    def _block_at(self, offset: int) -> Block:
        blocks, version = self._blocks, self._version
        while blocks and blocks[-1].start + blocks[-1].size <= offset:
            blocks.pop()
        if not blocks:
            page = self._session.call(calls.blocks, version.path, version.inode, offset)
            blocks += map(unpack_block, reversed(page.blocks))
            self._online = {peer.number for peer in page.peers if peer.online}
        return blocks[-1]


def _overtaken() -> OSError:
    return OSError(errno.ECANCELED, "the file has changed meanwhile")
