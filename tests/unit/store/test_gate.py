"""The commit gate, around the real services and a real journal. The tests decide when it syncs."""

import asyncio
import contextlib
import errno
import inspect
import itertools

import pytest

from crail.namenode import gate
from crail.namenode.cluster import ClusterService, LoneNameNode
from crail.namenode.gate import CommitGate
from crail.namenode.log.compaction import _REMOVAL_BYTES, Compactor
from crail.namenode.log.journal import Journal
from crail.namenode.log.replay import replay
from crail.namenode.log.writer import JournalWriter
from crail.namenode.service import FileService, LeaseService, SplitService
from crail.namenode.state.core import StoreSettings
from crail.rpc.dispatcher import Caller, Dispatcher, Held
from crail.rpc.security import ServerSecurity
from crail.wire import cluster as cluster_calls
from crail.wire import namenode as calls
from crail.wire import splits as split_calls
from crail.wire.calls import Kind, call, calls_in
from crail.wire.cluster import Registration
from crail.wire.framing import decode_reply, encode
from crail.wire.records import Contact, Holdings
from tests.data import raises_errno

CALLER = Caller("tcp", "192.0.2.1:5000")
DATANODE = Registration("m", "", "host", "", 0, 1 << 20, 1, Contact("", "", ""))


class NameNode:
    def __init__(self, journal, sync_always):
        self.journal, self._numbers = journal, itertools.count(1)
        state = replay(journal, StoreSettings())
        self.writer = JournalWriter.take_lead(state, journal, 0, sync_always)
        self.compactor = compactor = Compactor(state, journal, self.writer)
        asyncio.run(compactor.make_room(2 << 20))
        cluster = ClusterService(
            state,
            self.writer,
            self.writer,
            compactor,
            journal.cluster,
            LoneNameNode(),
            ServerSecurity("t"),
        )
        self._dispatcher = Dispatcher(
            calls_in(calls, split_calls, cluster_calls),
            *(FileService(state), SplitService(state), LeaseService(state), cluster),
            middleware=CommitGate(state, self.writer, compactor),
        )

    def send(self, call, *arguments, number=None):
        """The reply, which may be held back."""
        call_id = (7, number or next(self._numbers)) if call.once else ()
        return self._dispatcher.answer(encode((call.name, arguments, *call_id)), CALLER)

    def release(self, *held):
        """Shows that the replies wait for a sync and for nothing else."""

        async def arrival(reply):
            if not isinstance(reply, Held):
                return await reply
            released = asyncio.Event()
            reply.wait(released.set)
            await released.wait()
            return reply.release()

        async def run():
            tasks = [asyncio.create_task(arrival(reply)) for reply in held]
            for _ in range(10):
                await asyncio.sleep(0)
            assert not any(task.done() for task in tasks)
            syncing = asyncio.create_task(self.writer.keep_syncing())
            found = await asyncio.gather(*tasks)
            syncing.cancel()
            return found

        return asyncio.run(run())


@pytest.fixture
def start(tmp_path):
    with contextlib.closing(Journal(tmp_path)) as journal:
        yield lambda sync_always: NameNode(journal, sync_always)


def test_under_sync_always_nothing_shows_a_change_before_it_is_committed(start):
    namenode = start(sync_always=True)
    held = [
        namenode.send(calls.put, "/f", b"new", None, None),
        namenode.send(calls.get, "/f"),
        namenode.send(calls.usage, "/"),
        namenode.send(calls.mkdir, "/f", None),
    ]
    # Leases do not wait for the disk.
    assert decode_reply(namenode.send(calls.renew, 1, Holdings(), True)) == (20, ())
    put, get, usage, mkdir = namenode.release(*held)
    assert (decode_reply(put) > 0, decode_reply(get), decode_reply(usage)[0]) == (True, b"new", 3)
    with raises_errno(errno.EEXIST):
        decode_reply(mkdir)
    assert decode_reply(namenode.send(calls.get, "/f")) == b"new"


def test_a_file_is_read_at_once_while_only_other_paths_wait_for_the_disk(start):
    namenode = start(sync_always=True)
    namenode.release(*(namenode.send(calls.put, p, b"old", None, None) for p in ("/f", "/d/g")))
    held = [namenode.send(calls.put, "/new/file", b"", None, None)]
    held.append(namenode.send(calls.remove, "/d", True))
    assert decode_reply(namenode.send(calls.get, "/f")) == b"old"
    held += [namenode.send(calls.get, path) for path in ("/new/file", "/d/g", "/new")]
    namenode.release(*held)
    # A rename can bring a file to any path beneath it, which later writes must not hide.
    held = [namenode.send(calls.rename, "/new", "/moved", False)]
    held.append(namenode.send(calls.get, "/moved/file"))
    held.append(namenode.send(calls.put, "/other", b"", None, None))
    assert decode_reply(namenode.release(*held, namenode.send(calls.get, "/moved/file"))[-1]) == b""


def test_the_gate_knows_where_calls_have_their_path():
    for name, place in (gate._WRITES_ONE_PATH | dict.fromkeys(gate._READS_ONE_FILE, 0)).items():
        assert list(inspect.signature(getattr(calls, name)._stub).parameters)[place] == "path"


def test_under_sync_interval_only_a_change_of_membership_waits(start):
    namenode = start(sync_always=False)
    assert decode_reply(namenode.send(calls.put, "/f", b"new", None, None))
    assert namenode.writer.written > namenode.writer.committed
    assert decode_reply(namenode.send(calls.get, "/f")) == b"new"
    (session,) = namenode.release(namenode.send(cluster_calls.join, DATANODE, False, False))
    assert decode_reply(session)
    assert namenode.writer.written == namenode.writer.committed


def test_a_full_disk_refuses_updates_but_not_repeats_or_removals(start, monkeypatch):
    namenode = start(sync_always=False)
    put = namenode.send(calls.put, "/f", b"", None, None, number=1)
    namenode.journal.spare = 0
    monkeypatch.setattr(namenode.journal, "allocate", lambda room, spare: False)
    assert namenode.send(calls.put, "/f", b"", None, None, number=1) == put
    with raises_errno(errno.ENOSPC, "journal is full.*/first"):
        decode_reply(
            asyncio.run(
                namenode.send(calls.put_many, (("/first", b""), ("/g", b"")), None, number=2)
            )
        )
    assert decode_reply(namenode.send(calls.remove, "/f", False, number=3)) is None


def test_the_room_that_is_checked_holds_the_entry(start, monkeypatch):
    namenode, asked = start(sync_always=False), []
    monkeypatch.setattr(namenode.compactor, "has_room", lambda size, _: asked.append(size) or True)
    files = tuple((f"/{number}" + "/d" * 50, bytes(1000)) for number in range(25))
    before = namenode.journal.size
    assert decode_reply(namenode.send(calls.put_many, files, None)) == len(files)
    assert 50_000 < namenode.journal.size - before < asked[0]


def test_the_reserve_for_a_removal_holds_its_entry_in_an_old_cluster(start):
    namenode = start(sync_always=False)
    state = namenode.compactor._state
    state.clock.epoch, state.clock.index, state._last_id = 1 << 15, 1 << 40, 1 << 52
    decode_reply(namenode.send(calls.put, "/f", b"", None, None))
    before = namenode.journal.size
    request = encode((calls.remove.name, ("/f", False), 1 << 62, 1 << 31))
    assert decode_reply(namenode._dispatcher.answer(request, CALLER)) is None
    assert 0 < namenode.journal.size - before <= _REMOVAL_BYTES


def test_a_handler_may_ask_who_calls():
    @call
    def who() -> str: ...

    class Service:
        def who(self, *, caller):
            return str(caller)

    reply = Dispatcher([who], Service()).answer(encode(("who", ())), CALLER)
    assert (decode_reply(reply), who.kind) == ("192.0.2.1:5000 (tcp)", Kind.READ)
