"""The journal stores fields by position, so a record may only gain fields, with defaults."""

import pytest

from crail.namenode.log.entries import KINDS
from crail.namenode.state.backed import Origin
from crail.namenode.state.splitinputs import Input, shuffled
from crail.wire.blocks import Block, Copy
from crail.wire.cluster import Registration
from crail.wire.records import Contact, Policy
from crail.wire.splits import SplitPlan

# Every field of format 2, by the record's tag or, for one that lies within another, by its type.
STORED = {
    1: "ceiling",
    3: "inode id mtime policy size head blocks lease",
    4: "inode parent name at",
    5: "inode at",
    6: "inode policy at",
    7: "inode block",
    8: "lease",
    9: "lease blocks",
    10: "lease keys",
    11: "lease",
    12: "number registration",
    13: "number draining",
    14: "number",
    15: "sender number error result",
    16: "id name plan inputs is_complete",
    17: "id lingers",
    18: "id queue number holder",
    19: "id queue number done",
    20: "id queue cursor ahead returned held failures postponed set_aside",
    21: "inode parent name mtime policy id size head blocks lease since",
    22: "inode parent name mtime policy since changed",
    23: "inode id mtime size blocks lease value draft",
    24: "id",
    25: "inode blocks",
    26: "inode attrs at",
    27: "lease path key",
    28: "offset last_change",
    29: "inode block lease",
    30: "id inputs is_last",
    31: "id queue number cause keeps_place",
    Input: "path inode size header_size starts",
    32: "draft owner base version blocks lease",
    33: "inode draft start",
    34: "draft",
    35: "inode start is_damaged",
    60: "id backing key since size version is_removed heir moved_to upload attempt conflict"
    " carried carried_earlier",
    61: "backing key",
    62: "id inode at old new",
    63: "id",
    40: "id inode path url write_back refresh preload owner is_listed is_preloaded is_detaching",
    41: "id",
    42: "inode origin",
    43: "inode blocks lease",
    Origin: "backing key version id size absent",
    50: "client",
    51: "client",
    52: "inode policy size head successor is_whole blocks",
    53: "inode",
    54: "inodes",
    55: "inodes",
    56: "inode evictable",
    57: "backing key is_pinned is_alone",
    70: "id new_id epoch seed",
    Block: "start size checksum copies inline",
    Contact: "address socket rdma",
    Copy: "member generation runs",
    Policy: "tier replication ttl",
    Registration: "id name location rack tier capacity incarnation contact",
    SplitPlan: "paths_digest size mode delimiter lease attempts seed knows_formats",
}


@pytest.mark.parametrize("key", KINDS | STORED)
def test_a_stored_record_keeps_its_fields(key):
    record, stored = KINDS.get(key, key), tuple(STORED[key].split())
    assert record._fields[: len(stored)] == stored
    assert set(record._fields[len(stored) :]) <= record._field_defaults.keys()


def test_a_seed_keeps_its_order():
    """A shuffled set's stored progress counts in this order."""
    assert [shuffled(number, 10, seed=7) for number in range(10)] == [7, 9, 4, 5, 1, 3, 2, 8, 6, 0]
