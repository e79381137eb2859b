"""What was stored in any version of the formats opens, whole."""

import contextlib
import shutil
import signal
import struct
import subprocess

import pytest

from crail import h5
from crail.datanode.arena import Arena
from crail.namenode.log.entries import KINDS
from crail.namenode.log.files import FORMAT, LogReader
from crail.namenode.log.journal import Journal
from crail.namenode.log.replay import replay
from crail.namenode.replication.identity import MemberFile
from crail.namenode.state.core import StoreSettings
from crail.wire.leadership import Record
from tests.cluster import Member
from tests.compat import additions
from tests.compat.sample import GRID, PARTICLE, SAMPLES, kinds_in, pattern
from tests.unit.store.invariants import check_invariants
from tests.waiting import until

NEWEST = "format-2"


def unpack(name, directory):
    subprocess.run(["tar", "-xf", SAMPLES / f"{name}.tar.xz", "-C", directory], check=True)


def journal_formats(directory):
    formats = set()
    with contextlib.suppress(FileNotFoundError):  # A compaction is under way.
        for path in directory.glob("*-????????"):
            with contextlib.closing(LogReader(path)) as reader:
                formats.add(reader.preamble.format)
        return formats


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_stored_cluster_opens(make_cluster, tmp_path, name):
    unpack(name, tmp_path)
    cluster = make_cluster(0, "2Mi", dir=tmp_path / "namenode")
    for datanode in [cluster.add_datanode(False, dir=tmp_path / f"data{n}") for n in range(2)]:
        datanode.wait()
    # What is checked below has thus been through the migration, and been stored anew.
    until(lambda: journal_formats(tmp_path / "namenode") == {FORMAT})
    cluster.namenode.restart()
    cluster.wait_until_live()
    cluster.add_objectserver()
    fs = cluster.connect()
    for top in "/in-snapshot", "/in-journal":
        assert fs.listdir(top) == ["appended", "empty", "run.h5", "small", "twice"]
        found = fs.get_many(f"{top}/{name}" for name in ("small", "empty", "twice/é", "appended"))
        assert found == [b"value", b"", pattern(70_000), b"head" + pattern(20_000)]
        assert [len(block.locations) for block in fs.locations(f"{top}/twice/é")] == [2, 2]
        fs.create_splits(top, [f"{top}/small"], size=2, mode="queue")
        assert fs.splits_status(top) == (3, 1, 0, 0)
        assert [split.read() for split in fs.splits(top)] == [b"lu", b"e"]
        with h5.File(f"{top}/run.h5", "a", client=fs) as f:
            assert (f["particle"].dtype, f["group/particles"][0].item()) == (PARTICLE, (1.5, 7))
            assert (f["packed"][()] == GRID).all()
            assert f["soft"][3, 3:7].tolist() == [-1, -1, *GRID[3, 5:7]]
            assert f["words"].asstr()[()].tolist() == ["one", "två"]
            assert (f.attrs["title"], f[f.attrs["grid"]].shape) == ("sample", GRID.shape)
            f["added"] = 1
        with h5.File(f"{top}/run.h5", version="first", client=fs) as f:
            assert (f["grid"][()] == GRID).all()
    if name != "format-1":
        assert cluster.status().missing == 2
        for top in "/added-in-snapshot", "/added-in-journal":
            additions.check(cluster, fs, top)


def test_the_newest_sample_holds_every_kind_of_record_and_accounts_for_every_page(tmp_path):
    unpack(NEWEST, tmp_path)
    assert kinds_in(tmp_path / "namenode") == set(KINDS.values())
    with contextlib.closing(Journal(tmp_path / "namenode")) as journal:
        state = replay(journal, StoreSettings())
    state.take_lead(0)
    check_invariants(state)


def test_an_arbiters_record_and_a_members_file_are_read(tmp_path):
    unpack("format-2", tmp_path)
    record = Record.from_json((tmp_path / "arbiter").read_text())
    memory = MemberFile(tmp_path / "namenode").memory
    assert (memory.record, record.in_sync, record.epoch) == (record, (memory.id,), 3)


def test_the_first_releases_journal_gains_a_standby_that_can_take_its_place(make_cluster, tmp_path):
    unpack("format-1", tmp_path)
    cluster = make_cluster(0, "2Mi", dir=tmp_path / "namenode", arbiter=tmp_path / "arbiter")
    Member(cluster, "namenode", "standby", {"arbiter": tmp_path / "arbiter"}).start()
    cluster.namenode.kill(signal.SIGTERM)
    cluster.add_datanode(dir=tmp_path / "data0")
    fs = cluster.connect()
    for top in "/in-snapshot", "/in-journal":
        assert fs.get_many([f"{top}/small", f"{top}/twice/é"]) == [b"value", pattern(70_000)]


@pytest.mark.parametrize("medium", ["memory", "disk"])
def test_an_arena_of_format_1_gets_its_stamps_in_place(make_cluster, tmp_path, medium):
    unpack("format-1", tmp_path)
    cluster = make_cluster(0, "2Mi", dir=tmp_path / "namenode")
    home = cluster.directory if medium == "memory" else tmp_path
    if medium == "memory":
        shutil.copytree(tmp_path / "data0", home / "data0")
    before = (home / "data0" / "arena").stat()
    datanode = cluster.add_datanode(dir=home / "data0")
    until(lambda: "every block has been checked" in datanode.log.read_text())
    after = (home / "data0" / "arena").stat()
    assert (after.st_ino, after.st_size) == (before.st_ino, before.st_size)
    fs = cluster.connect()
    with fs.open("/in-journal/twice/é") as file:
        assert [file.pread(9, at) for at in (5, 69_991)] == [
            pattern(70_000)[at : at + 9] for at in (5, 69_991)
        ]
    assert sum(fs.counters().values()) == 18, "a whole block was needed to check a part"


@pytest.mark.parametrize(
    ("offset", "damage", "cause"),
    [
        (8, struct.pack("<I", 3), "format 3.*newer release"),
        (30, b"?", "header is damaged"),
        (0, b"PK", "not an arena"),
    ],
)
def test_an_arena_that_is_newer_or_damaged_is_refused(tmp_path, offset, damage, cause):
    unpack("format-1", tmp_path)
    with (tmp_path / "data0" / "arena").open("r+b") as arena:
        arena.seek(offset)
        arena.write(damage)
    with pytest.raises(OSError, match=cause):
        Arena(tmp_path / "data0", 2 << 20)
