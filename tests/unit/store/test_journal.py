"""The journal's files, torn, damaged and interrupted."""

import asyncio
import contextlib
import errno
import itertools
import os
import shutil
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crail.namenode.log import journal as journal_module
from crail.namenode.log.compaction import Compactor
from crail.namenode.log.entries import pack_entry
from crail.namenode.log.files import FIRST_ENTRY, Damaged
from crail.namenode.log.journal import Journal
from crail.namenode.log.replay import replay as replay_state
from crail.namenode.log.writer import JournalWriter
from crail.namenode.state import files, lookups
from crail.namenode.state.changes import LeaseOpened
from crail.namenode.state.core import StoreSettings
from crail.wire.framing import encode

ENTRIES = [b"first", b"second" * 10, b"third"]


def write(directory, entries, sync_after=(), killed=True):
    """Writes a segment, and returns it with the offset at which each entry ends."""
    with contextlib.closing(Journal(directory)) as journal:
        list(journal.read())
        journal.begin_segment()
        ends = []
        for number, entry in enumerate(entries):
            journal.append(entry)
            ends.append(journal._segment.end)
            if number in sync_after:
                journal.sync()
        path = journal._segment.path
    if killed:
        os.truncate(path, ends[-1])
    return path, ends


def replay(directory, cluster=None):
    with contextlib.closing(Journal(directory, cluster)) as journal:
        return [entry.payload for entry in journal.read()]


def lead(journal):
    state = replay_state(journal, StoreSettings())
    return state, JournalWriter.take_lead(state, journal, 0)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def test_a_tail_torn_at_any_byte_is_dropped(tmp_path):
    path, ends = write(tmp_path, ENTRIES)
    whole = path.read_bytes()
    for length, padding in itertools.product(range(FIRST_ENTRY, len(whole)), (0, 500)):
        path.write_bytes(whole[:length] + bytes(padding))
        assert replay(tmp_path) == ENTRIES[: sum(end <= length for end in ends)]
    write(tmp_path, [b"fourth"])
    assert replay(tmp_path) == [*ENTRIES[:2], b"fourth"]


def test_damage_at_any_byte_before_the_last_entry_is_refused(tmp_path):
    path, ends = write(tmp_path, ENTRIES)
    for offset in range(ends[-2]):
        flip(path, offset)
        with pytest.raises(Damaged):
            replay(tmp_path)
        flip(path, offset)
    assert replay(tmp_path) == ENTRIES


def test_after_power_loss_only_what_was_unsynced_may_have_holes(tmp_path, monkeypatch):
    path, ends = write(tmp_path, [*ENTRIES, b"fourth"], sync_after=[0])
    monkeypatch.setattr(journal_module, "boot_id", lambda: "the next boot")
    flip(path, ends[0] - 1)
    with pytest.raises(Damaged, match="changes follow"):
        replay(tmp_path)
    flip(path, ends[0] - 1)
    flip(path, ends[1] - 1)
    assert replay(tmp_path) == ENTRIES[:1]


@pytest.mark.parametrize(("killed", "rebooted"), list(itertools.product([False, True], repeat=2)))
def test_leases_lapse_only_when_their_grants_may_have_been_undone(
    tmp_path, monkeypatch, killed, rebooted
):
    write(tmp_path, [pack_entry(1, 1, [LeaseOpened(5)])], killed=killed)
    if rebooted:
        monkeypatch.setattr(journal_module, "boot_id", lambda: "the next boot")
    with contextlib.closing(Journal(tmp_path)) as journal:
        assert list(lead(journal)[0].pool.leases) == ([] if killed and rebooted else [5])


def test_a_stored_copy_of_the_journal_is_not_taken_for_entries(tmp_path):
    other, _ = write(tmp_path / "other", ENTRIES)
    path, ends = write(tmp_path / "journal", [b"kept", other.read_bytes() + b"end"])
    os.truncate(path, ends[1] - 1)
    assert replay(tmp_path / "journal") == [b"kept"]


def test_an_earlier_segment_may_be_neither_torn_nor_missing(tmp_path):
    first, ends = write(tmp_path, ENTRIES)
    write(tmp_path, [b"later"])
    flip(first, ends[-1] - 1)
    with pytest.raises(Damaged, match="delete the later journal"):
        replay(tmp_path)
    first.unlink()
    with pytest.raises(Damaged, match="missing"):
        replay(tmp_path)


def test_epochs_and_indexes_go_on_across_restarts_and_snapshots(tmp_path):
    positions = []
    for turn in range(4):
        with contextlib.closing(Journal(tmp_path)) as journal:
            state, writer = lead(journal)
            assert writer.committed == state.clock.index
            files.put(state, f"/{turn}", b"", None, None, 0)
            writer.write()
            if turn == 1:
                asyncio.run(Compactor(state, journal, writer).compact())
            positions.append((state.clock.epoch, state.clock.index))
    assert positions == [(1, 2), (2, 4), (3, 6), (4, 8)]


def test_replay_alone_leads_nobody_and_writes_nothing(tmp_path):
    path, _ = write(tmp_path, [pack_entry(3, 1, [LeaseOpened(5)])])
    before = path.read_bytes()
    with contextlib.closing(Journal(tmp_path)) as journal:
        state = replay_state(journal, StoreSettings())
    assert (state.clock.epoch, state.clock.index, state.unwritten) == (3, 1, [])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("position", [(2, 3), (2, 1), (1, 2)], ids=["gap", "repeat", "old epoch"])
def test_an_entry_that_does_not_follow_the_one_before_is_refused(tmp_path, position):
    write(tmp_path, [pack_entry(2, 1, [LeaseOpened(5)])])
    later, _ = write(tmp_path, [pack_entry(*position, [LeaseOpened(6)])])
    refused = pytest.raises(
        Damaged, match=rf"follows change 1 of epoch 2.*cut the file to {FIRST_ENTRY} "
    )
    with contextlib.closing(Journal(tmp_path)) as journal, refused as caught:
        lead(journal)
    assert caught.value.filename == str(later)
    os.truncate(later, FIRST_ENTRY)
    with contextlib.closing(Journal(tmp_path)) as journal:
        assert list(lead(journal)[0].pool.leases) == [5]


@pytest.mark.parametrize("record", [(99, (5,)), (8, (5, "more"))], ids=["kind", "field"])
def test_a_record_that_a_newer_release_added_to_is_refused(tmp_path, record):
    write(tmp_path, [encode((1, 1, [record]))])
    refused = pytest.raises(Damaged, match=f"tag {record[0]}.*newer release")
    with contextlib.closing(Journal(tmp_path)) as journal, refused:
        lead(journal)


def test_another_clusters_journal_and_a_newer_format_are_refused(tmp_path):
    path, _ = write(tmp_path, ENTRIES)
    with pytest.raises(Damaged, match="not 0123"):
        replay(tmp_path, "0123")
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack("<I", 3), 8)
    with pytest.raises(Damaged, match=r"format 3.*newer release"):
        replay(tmp_path)


@given(st.integers(0, 300), st.binary(max_size=40), st.integers(0, 40))
def test_any_edit_gives_a_true_prefix_or_a_refusal(tmp_path_factory, offset, inserted, removed):
    directory = tmp_path_factory.mktemp("journal")
    path, _ = write(directory, ENTRIES)
    data = path.read_bytes()
    path.write_bytes(data[:offset] + inserted + data[offset + removed :])
    with contextlib.suppress(Damaged):
        found = replay(directory)
        assert found == ENTRIES[: len(found)]


def test_a_compaction_is_not_begun_on_a_disk_that_cannot_hold_the_snapshot(tmp_path):
    for _ in range(10):
        write(tmp_path, ENTRIES)
    with contextlib.closing(Journal(tmp_path)) as journal:
        list(journal.read())
        journal.begin_segment()
        assert journal.wants_compaction(live=1000)
        assert not journal.wants_compaction(live=shutil.disk_usage(tmp_path).total)


def test_a_full_disk_is_not_final_until_a_compaction_has_freed_its_files(tmp_path, monkeypatch):
    with contextlib.closing(Journal(tmp_path)) as journal:
        state, writer = lead(journal)
        compactor, meanwhile = Compactor(state, journal, writer), []
        monkeypatch.setattr(
            journal, "drop_before", lambda _: meanwhile.append(compactor.disk_full("/"))
        )
        asyncio.run(compactor.compact())
        errors = [*meanwhile, compactor.disk_full("/")]
    assert [error.errno for error in errors] == [errno.EAGAIN, errno.ENOSPC]


def test_compaction_survives_a_crash_at_every_step(tmp_path, monkeypatch):
    """Before each system call that changes a file, the directory is copied as a crash leaves it."""
    live, crashes, acknowledged = tmp_path / "live", [], []

    def copying(call):
        def copy_then_call(*arguments, **options):
            crashes.append((shutil.copytree(live, tmp_path / str(len(crashes))), [*acknowledged]))
            return call(*arguments, **options)

        return copy_then_call

    async def compact_twice(state, writer, compactor):
        for _ in range(2):
            compaction = asyncio.ensure_future(compactor.compact())
            while not compaction.done():
                files.put(state, f"/{len(acknowledged):05}", bytes(16_000), None, None, 0)
                writer.write()
                acknowledged.append(f"{len(acknowledged):05}")
                await asyncio.sleep(0)
            compaction.result()

    async def in_turn(call, *arguments):
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return call(*arguments)

    with contextlib.closing(Journal(live)) as journal, monkeypatch.context() as patch:
        state, writer = lead(journal)
        for name in "pwrite", "rename", "unlink", "ftruncate", "posix_fallocate":
            patch.setattr(os, name, copying(getattr(os, name)))
        patch.setattr(asyncio, "to_thread", in_turn)
        asyncio.run(compact_twice(state, writer, Compactor(state, journal, writer)))
        assert sorted(os.listdir(live)) == ["journal-00000003", "snapshot-00000003"]

    assert len({tuple(sorted(os.listdir(directory))) for directory, _ in crashes}) >= 10
    for directory, names in crashes:
        with contextlib.closing(Journal(directory)) as journal:
            assert lookups.names(lead(journal)[0], "/", "") == names
