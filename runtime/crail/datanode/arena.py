"""The preallocated file that holds a member's blocks, and outlives its process.

It is a file so that a restarted DataNode finds its blocks again, and so that clients on the same
host can map it. It holds no index: only the NameNode knows which pages belong to which block.
"""

import errno
import mmap
import os
import secrets
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from crail.net.host import boot_id, lock_directory
from crail.net.mapping import MADV_POPULATE_WRITE, Mapping, prefer_huge_pages
from crail.wire.arena import PAGE, STAMP, arena_size, data_offset, stamp_offset
from crail.wire.blocks import Copy, Run, Span
from crail.wire.errors import ProtocolError, describe
from crail.wire.quantities import format_size

FORMAT = 1

_MAGIC = b"CRAILARN"
# magic, format, capacity, incarnation, member id, cluster id, boot id; then a checksum of those
_HEADER = struct.Struct("<8sIQQ32s32s36s")
_ZEROS = memoryview(bytes(1 << 20))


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
    """`memory` is the whole file; crail.wire.arena gives its layout."""

    def __init__(self, directory: Path, capacity: int) -> None:
        self._lock = lock_directory(directory)
        self.path = directory / "arena"
        self.capacity = capacity = capacity // PAGE * PAGE
        if not self.path.exists():
            _create(self.path, capacity)
        self.read_only_descriptor = os.open(self.path, os.O_RDONLY)
        self.header = _read_header(self.path, self.read_only_descriptor, capacity)
        with self.path.open("r+b") as file:
            self._mapping = Mapping(file.fileno(), writable=True)
        self.memory = self._mapping.view
        self.data = self.memory[data_offset(capacity) :][:capacity]
        if is_in_memory(self.path):
            self._touch()
        self._rewrite(incarnation=self.header.incarnation + 1)

    @property
    def rebooted(self) -> bool:
        return self.header.boot != boot_id()

    def mark_verified(self) -> None:
        self._rewrite(boot=boot_id())

    def belong_to(self, cluster: str) -> None:
        """Raises if the arena is another cluster's."""
        if not self.header.cluster:
            self._rewrite(cluster=cluster)
        elif self.header.cluster != cluster:
            raise OSError(
                errno.ESTALE,
                f"this arena holds blocks of cluster {self.header.cluster}, but the NameNode is of "
                f"cluster {cluster}; check CRAIL_URL, or delete the arena to give its blocks up",
                str(self.path),
            )

    def stamp(self, page: int) -> memoryview:
        if page * PAGE >= self.capacity:
            raise ProtocolError(f"page {page} lies outside the arena")
        offset = stamp_offset(page)
        return self.memory[offset : offset + STAMP.size]

    def views(self, spans: Iterable[Span]) -> list[memoryview]:
        views = []
        for offset, size in spans:
            if offset + size > self.capacity:
                raise ProtocolError(f"bytes up to {offset + size} lie outside the arena")
            views.append(self.data[offset : offset + size])
        return views

    def holds(self, copy: Copy, size: int, checksum: int) -> bool:
        digest = xxhash.xxh3_64()
        for view in self.views(copy.spans(0, size)):
            digest.update(view)
        return digest.intdigest() == checksum and self._is_stamped(copy)

    def write(self, copy: Copy, data: memoryview) -> None:
        for view in self.views(copy.spans(0, len(data))):
            view[:], data = data[: len(view)], data[len(view) :]
        self.stamp(copy.stamp_page)[:] = STAMP.pack(copy.generation)

    def unstamp(self, copy: Copy) -> None:
        if self._is_stamped(copy):
            self.wipe((copy.stamp_page, 1))

    def wipe(self, run: Run) -> None:
        """Clears the stamps of these pages, so that no reader takes them for its block again."""
        start, end = stamp_offset(run[0]), stamp_offset(min(sum(run), self.capacity // PAGE))
        for offset in range(start, end, len(_ZEROS)):
            size = min(len(_ZEROS), end - offset)
            self.memory[offset : offset + size] = _ZEROS[:size]

    def _is_stamped(self, copy: Copy) -> bool:
        return self.stamp(copy.stamp_page) == STAMP.pack(copy.generation)

    def _rewrite(self, **fields: int | str) -> None:
        self.header = self.header._replace(**fields)  # type: ignore[arg-type]
        packed = self.header.pack()
        self.memory[: len(packed)] = packed
        self._mapping.flush(PAGE)

    def _touch(self) -> None:
        """Faults every page in. Otherwise the first client to use one would wait and pay for it."""
        try:
            self._mapping.advise(MADV_POPULATE_WRITE)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise _no_room(self.path, len(self.memory), error) from None
            for offset in range(0, len(self.memory), PAGE):  # Linux before 5.14
                self.memory[offset] = self.memory[offset]


def _create(path: Path, capacity: int) -> None:
    size = arena_size(capacity, max(PAGE, os.statvfs(path.parent).f_bsize))
    header = Header(capacity, 0, secrets.token_hex(6), "", boot_id()).pack()
    unfinished = path.with_suffix(".tmp")
    descriptor = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        if is_in_memory(unfinished):
            prefer_huge_pages(descriptor, size)
        os.posix_fallocate(descriptor, 0, size)
        # hugetlbfs takes writes only through a mapping.
        with mmap.mmap(descriptor, size) as mapping:
            mapping[: len(header)] = header
        os.fsync(descriptor)
    except OSError as error:
        unfinished.unlink()
        raise _no_room(path, size, error) from None
    finally:
        os.close(descriptor)
    unfinished.rename(path)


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
    return Header(
        capacity, incarnation, *(text.rstrip(b"\0").decode(errors="replace") for text in texts)
    )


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
