"""The journal's files, torn, damaged and interrupted."""

import asyncio
import contextlib
import errno
import itertools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crail.namenode.log import files as log_files
from crail.namenode.log import journal as journal_module
from crail.namenode.log.compaction import Compactor
from crail.namenode.log.entries import pack_entry
from crail.namenode.log.files import FIRST_ENTRY, Damaged, LogReader
from crail.namenode.log.journal import Journal
from crail.namenode.log.replay import replay as replay_state
from crail.namenode.log.writer import JournalWriter
from crail.namenode.state import files, lookups
from crail.namenode.state.changes import LeaseOpened
from crail.namenode.state.core import StoreSettings
from crail.wire.framing import encode

ENTRIES = [b"first", b"second" * 10, b"third"]


def write(directory, entries, synced=0, killed=True):
    """Writes entries and syncs the first few. Returns the segment, and where each entry ends."""
    with contextlib.closing(Journal(directory)) as journal:
        list(journal.read())
        journal.open()
        ends = []
        for number, entry in enumerate(entries):
            journal.append(entry)
            journal.write()
            ends.append(journal._segment.end)
            if number < synced:
                journal.sync()
        path, watermark = journal._segment.path, (directory / "synced").read_bytes()
    if killed:
        (directory / "synced").write_bytes(watermark)
    return path, ends


def write_two_segments(directory, first, second):
    """As a compaction leaves them if it dies before its snapshot is done."""
    path, ends = write(directory, first, killed=False)
    with contextlib.closing(Journal(directory)) as journal:
        list(journal.read())
        journal.open()
        journal.begin_compaction(room=0, live=0).discard()
        for entry in second:
            journal.append(entry)
        return path, ends, journal._segment.path


def follow_remedy(directory, start=None):
    """Has the start refused, twice as a supervisor would, and then does just what it says."""
    for _ in range(2):
        with pytest.raises(Damaged) as caught:
            (start or replay)(directory)
    path, remedy = Path(caught.value.filename), caught.value.strerror
    subprocess.run([*re.search(r"\((truncate -s \d+)\)", remedy)[1].split(), path], check=True)
    if "delete the later journal-* files" in remedy:
        for later in directory.glob("journal-*"):
            if later > path:
                later.unlink()
    return remedy


def replay(directory, cluster=None):
    with contextlib.closing(Journal(directory, cluster)) as journal:
        return [entry.payload for entry in journal.read()]


def lead(journal):
    state = replay_state(journal, StoreSettings())
    return state, JournalWriter.take_lead(state, journal, 0)


async def compact(state, journal, writer, compactor=None):
    syncing = asyncio.create_task(writer.keep_syncing())
    try:
        await (compactor or Compactor(state, journal, writer)).compact()
    finally:
        syncing.cancel()


@pytest.fixture
def memory_path():
    """For the tests that sync hundreds of times."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def reboot(monkeypatch):
    monkeypatch.setattr(journal_module, "boot_id", lambda: "the next boot")


def test_a_tail_torn_at_any_byte_is_dropped_with_a_warning_and_kept_aside(memory_path, caplog):
    path, ends = write(memory_path, ENTRIES)
    whole = path.read_bytes()
    for length, padding in itertools.product(range(FIRST_ENTRY, len(whole)), (0, 500)):
        path.write_bytes(whole[:length] + bytes(padding))
        caplog.clear()
        assert replay(memory_path) == ENTRIES[: sum(end <= length for end in ends)]
        if torn := whole[max(e for e in (FIRST_ENTRY, *ends) if e <= length) : length]:
            kept = max(memory_path.glob("dropped-*"))
            assert (kept.read_bytes(), kept.name in caplog.text) == (torn.rstrip(b"\0"), True)
    assert len(list(memory_path.glob("dropped-*"))) == 10
    write(memory_path, [b"fourth"])
    assert replay(memory_path) == [*ENTRIES[:2], b"fourth"]


HARMS = {
    "cut short": lambda data, at: data[:at],
    "zeros": lambda data, at: data[:at].ljust(len(data), b"\0"),
    "noise": lambda data, at: data[:at].ljust(len(data), b"\xaa"),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("ending", ["stop", "kill", "power cut"])
def test_a_synced_end_that_is_lost_is_refused_and_the_remedy_works(
    memory_path, monkeypatch, ending, harm
):
    original = memory_path / "original"
    path, ends = write(original, ENTRIES, synced=3, killed=ending != "stop")
    if ending == "power cut":
        reboot(monkeypatch)
    for at in 0, 20, FIRST_ENTRY, ends[0], ends[0] + 30, ends[1], ends[2] - 1:
        directory = shutil.copytree(original, memory_path / str(at))
        (directory / path.name).write_bytes(HARMS[harm](path.read_bytes(), at))
        follow_remedy(directory)
        write(directory, [b"more"], synced=1)
        assert replay(directory) == [*ENTRIES[: sum(end <= at for end in ends)], b"more"]
        assert sorted(os.listdir(directory)) == [path.name, "synced"]


def test_a_bad_sector_is_refused_and_the_remedy_works(tmp_path, monkeypatch):
    _, ends = write(tmp_path, ENTRIES, synced=3)
    read = LogReader.read

    def read_or_fail(reader, start, end):
        if end > ends[1]:
            raise OSError(errno.EIO, "Input/output error")
        return read(reader, start, end)

    monkeypatch.setattr(LogReader, "read", read_or_fail)
    assert "the disk fails after" in follow_remedy(tmp_path)
    assert replay(tmp_path) == ENTRIES[:2]


def test_one_cut_excuses_no_later_damage(tmp_path):
    path, ends = write(tmp_path, ENTRIES, synced=3)
    flip(path, ends[1] + 1)
    follow_remedy(tmp_path)
    write(tmp_path, [b"more"], synced=1)
    os.truncate(path, ends[1])
    with pytest.raises(Damaged, match="was synced up to"):
        replay(tmp_path)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_missing_last_segment_is_refused_and_the_remedy_works(tmp_path, compacted):
    with contextlib.closing(Journal(tmp_path)) as journal:
        state, writer = lead(journal)
        files.put(state, "/early", b"", None, None, 0)
        if compacted:
            asyncio.run(compact(state, journal, writer))
        files.put(state, "/late", b"", None, None, 0)
        writer.write()
    max(tmp_path.glob("journal-*")).unlink()
    assert "missing" in follow_remedy(tmp_path)
    for _ in range(2):
        with contextlib.closing(Journal(tmp_path, journal.cluster)) as journal:
            assert lookups.names(lead(journal)[0], "/", "") == ["early"] * compacted


@pytest.mark.parametrize("watermark", [None, b"", b"noise" * 30])
def test_without_a_watermark_the_doubt_is_logged(tmp_path, caplog, watermark):
    path, ends = write(tmp_path, ENTRIES, killed=False)
    assert (replay(tmp_path), caplog.text) == (ENTRIES, "")
    (tmp_path / "synced").unlink()
    if watermark is not None:
        (tmp_path / "synced").write_bytes(watermark)
    os.truncate(path, ends[1])
    assert replay(tmp_path) == ENTRIES[:2]
    assert f"ends at byte {ends[1]}" in caplog.text


def test_damage_at_any_byte_before_the_last_entry_is_refused(memory_path):
    path, ends = write(memory_path, ENTRIES)
    for offset in range(ends[-2]):
        flip(path, offset)
        with pytest.raises(Damaged):
            replay(memory_path)
        flip(path, offset)
    assert replay(memory_path) == ENTRIES


def test_after_power_loss_only_what_was_unsynced_may_have_holes(tmp_path, monkeypatch):
    path, ends = write(tmp_path, [b"synced" * 200, b"unsynced" * 200, b"last"], synced=1)
    (tmp_path / "synced").unlink()  # The later entries alone show what was synced.
    reboot(monkeypatch)
    whole = path.read_bytes()
    path.write_bytes(whole[:512] + bytes(512) + whole[1024:])
    with pytest.raises(Damaged, match="changes follow"):
        replay(tmp_path)
    for start, end in (ends[0], 1536), (1536, 2048), (ends[1] - 9, ends[2]):
        path.write_bytes(whole[:start] + bytes(end - start) + whole[end:])
        assert replay(tmp_path) == [b"synced" * 200]


def test_after_power_loss_a_flipped_bit_is_not_taken_for_a_torn_end(memory_path, monkeypatch):
    """The last entry may have been synced, though the watermark had yet to say so."""
    path, ends = write(memory_path, ENTRIES, synced=2)
    reboot(monkeypatch)
    size_field = range(ends[1] + 2, ends[1] + 6)  # A greater size does look like a lost end.
    for offset in set(range(ends[1], ends[2])) - set(size_field):
        flip(path, offset)
        with pytest.raises(Damaged, match="not as a power cut would leave it"):
            replay(memory_path)
        flip(path, offset)
    flip(path, ends[2] - 1)
    follow_remedy(memory_path)
    assert replay(memory_path) == ENTRIES[:2]


def test_a_stored_copy_of_the_journal_is_not_taken_for_entries(tmp_path):
    other, _ = write(tmp_path / "other", ENTRIES)
    path, ends = write(tmp_path / "journal", [b"kept", other.read_bytes() + b"end"])
    os.truncate(path, ends[1] - 1)
    assert replay(tmp_path / "journal") == [b"kept"]


@pytest.mark.parametrize("is_missing", [False, True])
def test_an_earlier_segment_may_be_neither_torn_nor_missing(tmp_path, is_missing):
    first, ends, _ = write_two_segments(tmp_path, ENTRIES, [b"later"])
    if is_missing:
        first.unlink()
        with pytest.raises(Damaged, match="missing"):
            replay(tmp_path)
    else:
        flip(first, ends[-1] - 1)
        assert "delete the later journal" in follow_remedy(tmp_path)
        assert replay(tmp_path) == ENTRIES[:2]


def test_a_segment_that_only_an_empty_one_follows_may_not_be_short(tmp_path):
    first, ends, _ = write_two_segments(tmp_path, ENTRIES, [])
    os.truncate(first, ends[1])
    follow_remedy(tmp_path)
    assert replay(tmp_path) == ENTRIES[:2]


def test_epochs_and_indexes_go_on_across_restarts_and_snapshots(tmp_path):
    positions = []
    for turn in range(4):
        with contextlib.closing(Journal(tmp_path)) as journal:
            state, writer = lead(journal)
            assert writer.committed == state.clock.index
            files.put(state, f"/{turn}", b"", None, None, 0)
            writer.write()
            if turn == 1:
                asyncio.run(compact(state, journal, writer))
            positions.append((state.clock.epoch, state.clock.index))
    assert positions == [(1, 2), (2, 4), (3, 6), (4, 8)]


def test_replay_alone_leads_nobody_and_writes_nothing(tmp_path):
    write(tmp_path, [pack_entry(3, 1, [LeaseOpened(5)])])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with contextlib.closing(Journal(tmp_path)) as journal:
        state = replay_state(journal, StoreSettings())
    assert (state.clock.epoch, state.clock.index, state.unwritten) == (3, 1, [])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("position", [(2, 3), (2, 1), (1, 2)], ids=["gap", "repeat", "old epoch"])
def test_an_entry_that_does_not_follow_the_one_before_is_refused(tmp_path, position):
    def leases(directory):
        with contextlib.closing(Journal(directory)) as journal:
            return list(lead(journal)[0].pool.leases)

    first, second = pack_entry(2, 1, [LeaseOpened(5)]), pack_entry(*position, [LeaseOpened(6)])
    write_two_segments(tmp_path, [first], [second])
    remedy = follow_remedy(tmp_path, leases)
    assert re.search(rf"follows change 1 of epoch 2.*cut the file to {FIRST_ENTRY} ", remedy)
    assert leases(tmp_path) == [5]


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
    with contextlib.closing(Journal(tmp_path)) as journal:
        lead(journal)
        before = sorted(os.listdir(tmp_path))
        with pytest.raises(OSError, match="no room for a snapshot"):
            journal.begin_compaction(room=0, live=shutil.disk_usage(tmp_path).total)
        assert sorted(os.listdir(tmp_path)) == before


def test_a_full_disk_is_not_final_until_a_compaction_has_freed_its_files(tmp_path, monkeypatch):
    with contextlib.closing(Journal(tmp_path)) as journal:
        state, writer = lead(journal)
        compactor, meanwhile = Compactor(state, journal, writer), []
        monkeypatch.setattr(
            log_files, "drop_before", lambda *_: meanwhile.append(compactor.disk_full("/"))
        )
        asyncio.run(compact(state, journal, writer, compactor))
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
                if not writer.paused:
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
        patch.setattr(writer, "until_committed", lambda: in_turn(journal.sync))
        asyncio.run(compact_twice(state, writer, Compactor(state, journal, writer)))
        assert sorted(os.listdir(live)) == [
            "journal-00000003",
            "snapshot-00000003",
            "spare",
            "synced",
        ]

    assert len({tuple(sorted(os.listdir(directory))) for directory, _ in crashes}) >= 10
    for directory, names in crashes:
        with contextlib.closing(Journal(directory)) as journal:
            assert lookups.names(lead(journal)[0], "/", "") == names
