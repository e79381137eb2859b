"""One version of a dirty file, read in order for its upload.

Its absent ranges come straight from the bucket and take no room in the store. So a file that is
larger than the store can be renamed or changed.
"""

import errno

import xxhash

from crail.backing.session import Session
from crail.client.internal import hold_version, read_range, run
from crail.wire import namenode as calls
from crail.wire.backing import UploadJob
from crail.wire.blocks import Block, unpack_block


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
        self.rewind()

    @property
    def digest(self) -> str:
        """Of what has been read."""
        return self._digest.hexdigest()

    def rewind(self) -> None:
        self._offset, self._digest = 0, xxhash.xxh3_128()
        # The next blocks, with the nearest last.
        self._blocks: list[Block] = []

    def read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            self._session.note_progress(self._job.id)
            try:
                length, is_absent = self._next_range(len(rest))
                self._read(rest[:length], is_absent)
            except OSError as error:
                # A hold keeps no absent range, and none at all past the end of its lease.
                is_gone = error.errno == errno.ESTALE and error.filename == self._version.path
                raise _overtaken() if is_gone else error from None
            self._offset, rest = self._offset + length, rest[length:]
        self._digest.update(data)
        return data

    def close(self) -> None:
        self._version.release()

    def _next_range(self, most: int) -> tuple[int, bool]:
        """How far it is from here to the next change between absent and not, and which this is."""
        start, version = self._offset, self._version
        if self._job.source is None:
            return most, False
        if start < len(version.head):
            return min(most, len(version.head) - start), False
        is_absent, end = self._block_at(start).is_absent, start
        while end < start + most and (block := self._block_at(end)).is_absent == is_absent:
            end = block.start + block.size
        return min(most, end - start), is_absent

    def _block_at(self, offset: int) -> Block:
        blocks, version = self._blocks, self._version
        while blocks and blocks[-1].start + blocks[-1].size <= offset:
            blocks.pop()
        if not blocks:
            page = self._session.call(calls.blocks, version.path, version.inode, offset)
            blocks += map(unpack_block, reversed(page.blocks))
        return blocks[-1]

    def _read(self, into: memoryview, is_absent: bool) -> None:
        job, done = self._job, 0
        if not is_absent:
            try:
                run(read_range(self._version, self._offset, into))
                return
            except OSError as error:
                # The blocks that a clean file had may be lost before they have got more copies.
                if error.errno not in (errno.EIO, errno.ETIMEDOUT) or self._offset >= job.shared:
                    raise
            done = min(len(into), job.shared - self._offset)
            run(read_range(self._version, self._offset + done, into[done:]))
            into = into[:done]
        assert job.source is not None
        self._session.bucket.read_into(*job.source, self._offset, into)


def _overtaken() -> OSError:
    return OSError(errno.ECANCELED, "the file has changed meanwhile")
