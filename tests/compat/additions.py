"""What format 2 of the journal added: a history that leaves every kind of record, and its check.

Where a client would tidy up after itself, the NameNode's calls are made directly.
"""

import contextlib
import errno
import signal
import stat

from crail.client.internal import session_of
from crail.mount.metadata import Metadata
from crail.wire import namenode as calls
from crail.wire import splits as split_calls
from crail.wire.blocks import PlacedBlock, pack_placed, unpack_block
from crail.wire.records import AllocationRequest, ReleasedBlocks
from tests.data import KIB, raises_errno
from tests.waiting import until

# With the holes between them, these are more blocks than one record lists.
MARKS = range(0, 130 * 256 * KIB, 256 * KIB)
LINK = Metadata(stat.S_IFLNK | 0o777, 1, 2, 3, 1000, 100, {"colour": b"red"})
HOLDER = 7


def store(cluster, fs, top):
    _retire_a_datanode(cluster)
    _store_files(fs, top)
    _damage_a_file(cluster, fs, top)
    _store_splits(fs, top)
    _abandon_a_write(fs, top)
    _back_directories(cluster, fs, top)


def check(cluster, fs, top):
    assert fs.get(f"{top}/patched") == b"a" * 70_000 + b"b" + b"a" * 29_999
    assert fs.get(f"{top}/log") == b"".join(b"%d" % n * 5000 for n in range(9))
    assert len(fs.locations(f"{top}/patched")[0].locations) == 1
    with fs.open(f"{top}/sparse") as file:
        assert [file.pread(2, at) for at in MARKS] == [b"x\0"] * (len(MARKS) - 1) + [b"x"]
    assert Metadata.of(_call(fs, calls.look_up, f"{top}/link")) == LINK
    with raises_errno(errno.EIO):
        fs.get(f"{top}/damaged")
    assert (fs.get(f"{top}/cache/entry"), fs.listdir(f"{top}/expiring")) == (b"cached", [])

    assert _call(fs, split_calls.find_epoch, top).epoch == 1
    assert sorted(split.read() for split in fs.splits(top)) == [b"01", b"23", b"45"]
    with raises_errno(errno.ENOENT):
        fs.splits_status(f"{top}-removed")

    backed = f"{top}/backed"
    assert fs.listdir(backed) == ["absent", "dirty", "moved", "pinned"]
    found = fs.get_many(f"{backed}/{name}" for name in ("pinned", "dirty", "moved/file"))
    assert found == [b"p" * 20_000, b"dirty", b"persisted"]
    assert fs.stat(f"{backed}/absent").size == 20_000
    assert fs.usage(backed).dirty == len(b"dirty" + b"persisted")
    status = cluster.status()
    assert [each.path for each in status.backings if each.path.startswith(top)] == [backed]
    assert f"{top}/cache" in status.evictable


def hold_across_a_restart(cluster, fs):
    """Its holder stays silent, so what is removed afterwards is kept."""
    fs.put_many({"/held/tree/file": bytes(20_000), "/held/file": bytes(20_000)})
    _call(fs, calls.hold_file, "/held/file", HOLDER, 1)
    cluster.namenode.restart()
    fs.remove("/held/file")
    fs.remove("/held", recursive=True)


def release_and_hold_again(fs, path):
    ticket = _call(fs, calls.begin_listing_holds, HOLDER)
    _call(fs, calls.list_holds, HOLDER, ticket, (), True)
    _call(fs, calls.end_holds, HOLDER)
    _call(fs, calls.hold_file, path, HOLDER + 1, 1)


def _call(fs, call, *arguments):
    return session_of(fs).ask("/", call, *arguments)


def _retire_a_datanode(cluster):
    datanode = cluster.add_datanode()
    assert cluster.cli("drain", datanode.id).returncode == 0
    cluster.datanodes.pop().kill()
    until(lambda: len(cluster.status().datanodes) == len(cluster.datanodes))


def _store_files(fs, top):
    fs.put(f"{top}/patched", b"a" * 100_000)
    with fs.open(f"{top}/patched", "r+b") as file:
        file.seek(70_000)
        file.write(b"b")
    for number in range(9):
        with fs.open(f"{top}/log", "ab") as file:
            file.write(b"%d" % number * 5000)
    fs.configure(f"{top}/patched", replication=1)
    until(lambda: len(fs.locations(f"{top}/patched")[0].locations) == 1)
    with fs.open(f"{top}/sparse", "wb", replication=1) as file:
        for at in MARKS:
            file.seek(at)
            file.write(b"x")
    fs.put(f"{top}/link", b"patched", attrs=dict(LINK.changes_from(None)))
    fs.mkdir(f"{top}/cache", evictable=True)
    fs.put(f"{top}/cache/entry", b"cached")


def _damage_a_file(cluster, fs, top):
    data, missing = f"{top} is damaged".encode().ljust(20_000), cluster.status().missing
    fs.put(f"{top}/damaged", data, replication=1)
    for datanode in cluster.datanodes:
        with (datanode.directory / "arena").open("r+b") as arena:
            if (at := arena.read().find(data[:100])) >= 0:
                arena.seek(at)
                arena.write(b"?")
    with raises_errno(errno.EIO):
        fs.get(f"{top}/damaged")
    until(lambda: cluster.status().missing > missing)


def _store_splits(fs, top):
    fs.put(f"{top}/input", b"012345")
    for name in top, f"{top}-removed":
        fs.create_splits(name, [f"{top}/input"], size=2, mode="queue")
    fs.remove_splits(f"{top}-removed")
    next(fs.splits(top)).done()
    _call(fs, split_calls.restart_splits, _call(fs, split_calls.find_epoch, top).id, 1, 5)
    with contextlib.suppress(EOFError), next(fs.splits(top)):
        raise EOFError


def _abandon_a_write(fs, top):
    fs.mkdir(f"{top}/expiring", ttl=3e9)
    path, (lease, _) = f"{top}/expiring/file", _call(fs, calls.open_lease, 0)
    keys = []
    for _ in range(2):
        granted = _call(
            fs, calls.allocate, lease, path, None, AllocationRequest(1, 0, False, None, ())
        )
        keys.append(unpack_block(granted.page.blocks[0]).key)
    _call(fs, calls.stage, lease, path, 0, pack_placed([PlacedBlock(0, 1, keys[0], 0)]), 0)
    _call(fs, calls.give_back, lease, ReleasedBlocks(tuple(keys)))


def _back_directories(cluster, fs, top):
    bucket, backed = cluster.directory / f"bucket{len(cluster.backings)}", f"{top}/backed"
    bucket.mkdir()
    for name in "absent", "pinned":
        (bucket / name).write_bytes(name[:1].encode() * 20_000)
    server = cluster.add_backing(backed, bucket, write_back=True)
    fs.load(f"{backed}/pinned", pin=True)
    fs.put(f"{backed}/tree/file", b"persisted")
    fs.persist(backed)
    server.kill(signal.SIGTERM)
    fs.put(f"{backed}/dirty", b"dirty")
    fs.rename(f"{backed}/tree", f"{backed}/moved")

    server = cluster.add_backing(f"{top}/detached", bucket)
    server.kill(signal.SIGTERM)
    until(lambda: not server.status.servers)
    with cluster.admin() as admin:
        admin.detach(f"{top}/detached")
