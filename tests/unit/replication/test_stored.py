"""What a member keeps: the arbiter's file, its own, and a standby's state."""

import concurrent.futures
import json

import pytest

from crail.namenode.replication.arbiter import FileArbiter, load_arbiter
from crail.namenode.replication.identity import NAME, MemberFile
from crail.namenode.replication.protocol import Memory
from crail.namenode.state import changes, files
from crail.namenode.state.core import State, StoreSettings
from crail.wire.leadership import NameNode, Record

RECORD = Record("c", 7, 3, "1", ("1",), (NameNode("1", "é", "a:1"), NameNode("2", "b", "b:1")))


def test_of_many_swaps_of_one_version_exactly_one_lands(tmp_path):
    def count_up(_):
        arbiter, wins = FileArbiter(tmp_path / "arbiter"), 0
        while int((found := arbiter.read())[0] or 0) < 50:
            wins += arbiter.swap(found[1], str(int(found[0] or 0) + 1)) is not None
        return wins

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(count_up, range(4))) == 50
    assert sorted(path.name for path in tmp_path.iterdir()) == ["arbiter", "arbiter.lock"]


def test_an_arbiter_that_cannot_work_is_refused_at_the_start(tmp_path):
    for path in tmp_path, tmp_path / "missing" / "arbiter":
        with pytest.raises(OSError, match="names a file that every NameNode can reach"):
            load_arbiter(str(path), None)
    with pytest.raises(ValueError, match="cannot load the arbiter crail:Nothing"):
        load_arbiter("x", "crail:Nothing")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "newer release"),
        ({"leader": "2"}, "not a record"),
        ({"in_sync": ["1", "3"]}, "not a record"),
        ({"epoch": "3"}, "not a record"),
        ({"members": [5]}, "not a record"),
    ],
)
def test_a_record_that_is_newer_or_wrong_is_refused(change, cause):
    assert Record.from_json(RECORD.to_json()) == RECORD
    with pytest.raises(ValueError, match=cause):
        Record.from_json(json.dumps(json.loads(RECORD.to_json()) | change))


def test_a_torn_write_leaves_a_member_what_it_remembered_before(tmp_path):
    file, path = MemberFile(tmp_path), tmp_path / NAME
    memories = [Memory("1", RECORD._replace(serial=serial), ("2",), True) for serial in range(3)]
    for memory in memories:
        file.store(memory, sync_always=True)
        assert MemberFile(tmp_path).memory == memory
    path.write_bytes(path.read_bytes().replace(b'"count": 3', b'"count": 9'))
    assert MemberFile(tmp_path).memory == memories[1]


def test_a_directory_may_expire_after_a_standby_has_begun_to_sweep_it():
    leader, standby = State(StoreSettings()), State(StoreSettings())
    files.put(leader, "/gone/inner/file", b"x", None, None, 0)
    inner = leader.names.find("/gone/inner").inode
    files.remove(leader, "/gone", True, 0)
    for change in leader.unwritten:
        standby.apply(change)
    standby.names.sweep(1)
    for state in leader, standby:
        state.apply(changes.Removed(inner))
        state.names.sweep()
        state.names.settle()
    assert (standby.footprint, list(standby.names.nodes)) == (
        leader.footprint,
        [*leader.names.nodes],
    )
