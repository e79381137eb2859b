"""The preallocated file that holds a member's blocks, and outlives its process.

It is a file so that a restarted DataNode finds its blocks again, and so that clients on the same
host can map it. It holds no index: only the NameNode knows which pages belong to which block.

Format 1 has the same layout, but stamped only a copy's first page. It is migrated in place: the
audit that follows a reboot finds each block good by its checksum, and gives its pages their stamps.
Until then, a read of a part of such a block fetches all of it.
"""

import errno
import functools
import os
import secrets
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from crail.datanode.storage import DiskStorage, MemoryStorage, Source, Storage, chunks_of
from crail.net.host import boot_id, lock_directory, sync_directory
from crail.net.mapping import MADV_POPULATE_WRITE, Mapping, prefer_huge_pages
from crail.wire.arena import PAGE, arena_size, data_offset, pages_for, stamps_span
from crail.wire.blocks import Block, Copy, Span
from crail.wire.errors import ProtocolError, describe
from crail.wire.framing import Bytes
from crail.wire.quantities import format_size
from crail.wire.stamps import ZERO_PAGE, page_hashes, stamps_of

FORMAT = 2

_MAGIC = b"CRAILARN"
# magic, format, capacity, incarnation, member id, cluster id, boot id; then a checksum of those
_HEADER = struct.Struct("<8sIQQ32s32s36s")


class Header(NamedTuple):
    capacity: int
    incarnation: int
    member: str
    cluster: str
    # The boot in which every block here was last known to be as it was written.
    boot: str

    def pack(self) -> bytes:
        texts = self.member.encode(), self.cluster.encode(), self.boot.encode()
        fields = _HEADER.pack(_MAGIC, FORMAT, self.capacity, self.incarnation, *texts)
        return fields + xxhash.xxh3_64_digest(fields)


class Arena:
    """crail.wire.arena gives its layout. Its reads and writes raise OSError if the disk fails."""

    def __init__(self, directory: Path, capacity: int) -> None:
        self._lock = lock_directory(directory)
        self.path = directory / "arena"
        self.capacity = capacity = capacity // PAGE * PAGE
        # Whether a write is confirmed only once it is synced. The NameNode's `--sync` decides.
        self.syncs_writes = True
        if not self.path.exists():
            _create(self.path, capacity)
        self.read_only_descriptor = os.open(self.path, os.O_RDONLY)
        self.header = _read_header(self.path, self.read_only_descriptor, capacity)
        self._data_offset = data_offset(capacity)
        self._descriptor = os.open(self.path, os.O_RDWR)
        _fill_holes(self.path, self._descriptor)
        self.storage: Storage
        if is_in_memory(self.path):
            self.storage = MemoryStorage(self._descriptor)
            _touch(self.path, self.storage.mapping)
        else:
            self.storage = DiskStorage(self._descriptor)
        self._rewrite(incarnation=self.header.incarnation + 1)
        self.storage.sync()

    @functools.cached_property
    def memory(self) -> memoryview:
        """The whole file, for an RDMA device to reach."""
        if isinstance(self.storage, MemoryStorage):
            return self.storage.mapping.view
        return Mapping(self._descriptor, writable=True).view

    @property
    def needs_audit(self) -> bool:
        return self.header.boot != boot_id()

    def mark_audited(self) -> None:
        self._rewrite(boot=boot_id())

    def belong_to(self, cluster: str) -> None:
        """Raises if the arena is another cluster's."""
        if not self.header.cluster:
            self._rewrite(cluster=cluster)
            self.storage.sync()
        elif self.header.cluster != cluster:
            raise OSError(
                errno.ESTALE,
                f"this arena holds blocks of cluster {self.header.cluster}, but the NameNode is of "
                f"cluster {cluster}; check CRAIL_URL and the NameNode's --dir, or delete the arena "
                "to give its blocks up",
                str(self.path),
            )

    def locate(self, spans: Sequence[Span], with_stamps: bool = False) -> list[Span]:
        """Where in the file these bytes of the data pages lie, and after them their stamps."""
        places, stamps = [], []
        for offset, size in spans:
            if offset + size > self.capacity:
                raise ProtocolError(f"bytes up to {offset + size} lie outside the arena")
            places.append((self._data_offset + offset, size))
            if with_stamps:
                if (offset | size) % PAGE:
                    raise ProtocolError("only whole pages have stamps")
                stamps.append(stamps_span(offset, size))
        return places + stamps

    def stamps_if_good(self, block: Block, copy: Copy) -> bytes | None:
        """The stamps that a copy should have, or None if its bytes are not the block's."""
        digest, hashes, left = xxhash.xxh3_64(), [], block.size
        for offset, size in chunks_of(self.locate(_pages_of(copy, block.size))):
            pages = memoryview(self.storage.read(offset, size))
            digest.update(pages[:left])
            hashes.append(page_hashes(pages))
            left -= size
        is_good = digest.intdigest() == block.checksum
        return stamps_of(b"".join(hashes), copy.generation) if is_good else None

    def mend_stamps(self, block: Block, copy: Copy, stamps: bytes) -> None:
        spans = [stamps_span(*span) for span in _pages_of(copy, block.size)]
        if b"".join([self.storage.read(*span) for span in spans]) != stamps:
            self._scatter(spans, stamps)

    def write(self, spans: Sequence[Span], generation: int, source: Source) -> int:
        """Stores and stamps a whole copy, and returns the checksum of what `source` gave."""
        *whole, (last, size) = spans
        padding = -size % PAGE
        pages = [*whole, (last, size + padding)]
        places = self.locate(pages, with_stamps=True)
        stamps, end = places[len(pages) :], sum(places[len(whole)])
        digest, hashes = xxhash.xxh3_64(), []
        for offset, size in chunks_of(self.locate(spans)):
            digest.update(part := self.storage.fill(offset, size, source))
            hashes.append(page_hashes(part))
        self.storage.write(end - padding, ZERO_PAGE[:padding])
        self._scatter(stamps, stamps_of(b"".join(hashes), generation))
        return digest.intdigest()

    def _scatter(self, spans: Sequence[Span], data: Bytes) -> None:
        rest = memoryview(data)
        for offset, size in spans:
            self.storage.write(offset, rest[:size])
            rest = rest[size:]

    def _rewrite(self, **fields: int | str) -> None:
        self.header = self.header._replace(**fields)  # type: ignore[arg-type]
        self.storage.write(0, self.header.pack())


def _pages_of(copy: Copy, size: int) -> list[Span]:
    return copy.spans(0, pages_for(size) * PAGE)


def _fill_holes(path: Path, descriptor: int) -> None:
    """An arena that was copied may be sparse, and would run out of room in the midst of a write."""
    status = os.fstat(descriptor)
    if status.st_blocks * 512 < status.st_size:
        try:
            os.posix_fallocate(descriptor, 0, status.st_size)
        except OSError as error:
            cause = f"the arena has holes, which cannot be filled: {describe(error)}"
            raise OSError(error.errno, f"{cause}; give --dir more room", str(path)) from None


def _touch(path: Path, mapping: Mapping) -> None:
    """Faults every page in. Otherwise the first client to use one would wait and pay for it."""
    memory = mapping.view
    try:
        mapping.advise(MADV_POPULATE_WRITE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise _no_room(path, len(memory), error) from None
        for offset in range(0, len(memory), PAGE):  # Linux before 5.14
            memory[offset] = memory[offset]


def _create(path: Path, capacity: int) -> None:
    size = arena_size(capacity, max(PAGE, os.statvfs(path.parent).f_bsize))
    header = Header(capacity, 0, secrets.token_hex(6), "", boot_id()).pack()
    unfinished = path.with_suffix(".tmp")
    descriptor = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        if in_memory := is_in_memory(unfinished):
            prefer_huge_pages(descriptor, size)
        os.posix_fallocate(descriptor, 0, size)
        (MemoryStorage if in_memory else DiskStorage)(descriptor).write(0, header)
        os.fsync(descriptor)
    except OSError as error:
        unfinished.unlink()
        raise _no_room(path, size, error) from None
    finally:
        os.close(descriptor)
    unfinished.rename(path)
    sync_directory(path.parent)


def _read_header(path: Path, descriptor: int, capacity: int) -> Header:
    def refusal(cause: str, remedy: str = "delete it to give its blocks up") -> OSError:
        return OSError(errno.EINVAL, f"{cause}; {remedy}", str(path))

    data = os.pread(descriptor, PAGE, 0)
    if len(data) < PAGE or not data.startswith(_MAGIC):
        raise refusal("this is not an arena")
    _, version, found, incarnation, *texts = _HEADER.unpack_from(data)
    if version > FORMAT:
        cause = f"the arena has format {version}, and this DataNode knows formats up to {FORMAT}"
        raise refusal(cause, "run the newer release that wrote it")
    if not data[_HEADER.size :].startswith(xxhash.xxh3_64_digest(data[: _HEADER.size])):
        raise refusal("the arena's header is damaged")
    if found != capacity:
        cause = f"the arena was made with --capacity {found}, not {capacity}"
        raise refusal(cause, "pass that, or drain this member and then delete its arena")
    if os.fstat(descriptor).st_size < arena_size(capacity):
        raise refusal("the arena has been cut short")
    member, cluster, boot = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
    return Header(capacity, incarnation, member, cluster, boot if version == FORMAT else "")


def _no_room(path: Path, size: int, error: OSError) -> OSError:
    cause = f"cannot make an arena of {format_size(size)}: {describe(error)}"
    return OSError(error.errno, f"{cause}; lower --capacity or give --dir more room", str(path))


def is_in_memory(path: Path) -> bool:
    """Whether the file lies on a file system that has no disk."""
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2] == number:
            return file_system.split()[0] in ("tmpfs", "hugetlbfs", "ramfs")
    return False
