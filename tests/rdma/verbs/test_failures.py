"""Who may touch an arena, and what callers see when a DataNode stops or dies."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.endpoints.base import Access, LeaseRefused
from crail.endpoints.rdma.endpoint import RdmaGroup, answer_refusal
from crail.endpoints.rdma.lane import RdmaLane
from crail.rpc.rdma_channel import FOR_CALLS, RdmaChannel
from crail.wire import namenode as calls
from crail.wire.addresses import parse_address
from crail.wire.records import Holdings
from crail.wire.stamps import BlockData
from tests.data import MIB, noise
from tests.rdma.tools import Child, allocate, first_copy
from tests.waiting import until


def write(lane, copy, data):
    lane.begin_write(copy, BlockData(memoryview(data)))
    lane.finish_write()


def knock(peer, authenticate):
    return RdmaChannel(parse_address(peer.contact.rdma), 30, FOR_CALLS, authenticate)


def test_without_the_token_there_is_no_connection(cluster, fs):
    fs.put("/file", noise(MIB))
    _, peer = first_copy(fs, "/file")
    with pytest.raises(ConnectionRefusedError, match="prove the token"):
        knock(peer, lambda reason: b"")
    with pytest.raises(PermissionError, match="wrong token"):
        RdmaGroup(Access("wrong", "", 30)).connect(peer)

    def ask_to_write_with_a_readers_proof(reason):
        credentials = answer_refusal(cluster.token, 0, 0, reason)
        return credentials[:8] + b"\1" + credentials[9:]

    with pytest.raises(PermissionError, match="wrong token"):
        knock(peer, ask_to_write_with_a_readers_proof)


def test_credentials_are_good_once(cluster, fs):
    fs.put("/file", noise(MIB))
    _, peer = first_copy(fs, "/file")
    sent = []

    def authenticate(reason):
        sent.append(answer_refusal(cluster.token, 0, 0, reason))
        return sent[-1]

    knock(peer, authenticate).close()
    with pytest.raises(ConnectionRefusedError, match="prove the token"):
        knock(peer, lambda reason: sent[0] if reason else b"")


@pytest.mark.parametrize("key", ["its own", "a writer's"])
def test_a_reader_cannot_write_whichever_key_it_has(fs, key):
    """Every queue pair's access flags are on, as on the drivers that ignore them."""
    fs.put("/file", data := noise(MIB))
    copy, peer = first_copy(fs, "/file")
    endpoint = RdmaGroup(fs._session.group._access).connect(peer)
    reader, writer = endpoint.lane(), endpoint.lane(allocate(fs, MIB)[0])
    if key == "a writer's":
        reader._grant = writer._grant
    writer.close()
    with pytest.raises(ConnectionResetError, match="refused"):
        write(reader, copy, bytes(MIB))
    assert fs.get("/file") == data


def test_writing_takes_a_live_lease(fs):
    lease, copy, peer = allocate(fs, MIB)
    endpoint = RdmaGroup(fs._session.group._access).connect(peer)
    with pytest.raises(PermissionError, match="made for reading"):
        endpoint.lane().bind(lease)
    with pytest.raises(LeaseRefused):
        endpoint.lane(lease=12345)
    lane = endpoint.lane(lease)
    write(lane, copy, bytes(MIB))
    with pytest.raises(LeaseRefused):
        lane.bind(12345)
    # It is still cut with the lease that it had, which nobody renews.
    until(lane.hung_up)


def test_a_writer_moves_to_another_lease_without_connecting_anew(fs, watch):
    call = fs._session.namenode.call
    kept, _ = call(calls.open_lease, 0)
    first, _, peer = allocate(fs, MIB, kept)
    second, copy, _ = allocate(fs, MIB)
    endpoint = fs._session.group.endpoint(peer)
    endpoint.lane(first).release()
    connects = watch(RdmaLane, "__init__", lambda *_: None)
    write(lane := endpoint.lane(second), copy, bytes(MIB))
    assert not connects
    # It is cut when the second lapses, though the first lives on.
    until(lambda: call(calls.renew, 0, Holdings(writes=(kept,)), True) and lane.hung_up())


def test_a_stopped_writer_is_cut_before_its_pages_are_reused(cluster, fs):
    until(lambda: not cluster.used())
    reading, writing = os.pipe()

    def stop_in_mid_write():
        lease, copy, peer = allocate(fs, MIB)
        lane = fs._session.group.endpoint(peer).lane(lease)
        write(lane, copy, bytes(MIB))
        os.write(writing, b"%d" % copy.runs[0][0])
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(ConnectionError):
            write(lane, copy, bytes(MIB))

    writer = Child(stop_in_mid_write)
    try:
        writer.wait_until_stopped()
        until(lambda: not cluster.used())
        fs.put("/file", data := noise(MIB))
        assert first_copy(fs, "/file")[0].runs[0][0] == int(os.read(reading, 20))
    finally:
        was_refused = writer.succeeds()
        os.close(reading)
        os.close(writing)
    assert was_refused
    assert fs.get("/file") == data


def test_a_connect_has_a_deadline(cluster, fs, configure):
    fs.put("/file", noise(MIB))
    _, peer = first_copy(fs, "/file")
    configure("rdma", connect_timeout=0.5)
    cluster.datanodes[0].pause()
    with pytest.raises(TimeoutError, match=r"no RDMA connection within 0\.5 s"):
        RdmaGroup(Access(cluster.token, "", 60)).connect(peer)


@pytest.mark.parametrize("mode", ["passive", "active"])
def test_an_error_completion_reaches_its_caller_and_the_next_call_works(connect, mode):
    fs = connect(mode=mode)
    fs.put("/file", data := noise(MIB))
    copy, peer = first_copy(fs, "/file")
    lane = fs._session.group.endpoint(peer).lane()
    lane._grant = lane._grant._replace(key=lane._grant.key ^ 0x55)
    lane.begin_read(copy, 0, MIB, into := memoryview(bytearray(MIB)), None)
    with pytest.raises(ConnectionResetError, match="refused access"):
        lane.finish_read(into)
    lane.release()
    assert fs.get("/file") == data


def test_a_dead_datanode_reaches_every_caller_and_its_successor_serves_them(cluster, connect):
    clients, (datanode,) = [], cluster.datanodes
    for mode in "passive", "active":
        clients.append(connect(mode=mode))
        clients[-1].put("/file", data := noise(MIB))
    copy, peer = first_copy(clients[0], "/file")
    endpoints = [fs._session.group.endpoint(peer) for fs in clients]
    lanes = [endpoint.lane() for endpoint in endpoints for _ in range(3)]

    def read_until_it_fails(lane):
        into = memoryview(bytearray(100))
        with contextlib.suppress(ConnectionError):
            while True:
                lane.begin_read(copy, 0, len(into), into, None)
                assert (lane.finish_read(into), into) == (True, data[:100])
                served.add(lane)
        return time.monotonic()

    served = set()
    with ThreadPoolExecutor(len(lanes)) as threads:
        failures = threads.map(read_until_it_fails, lanes)
        try:
            until(lambda: len(served) == len(lanes))
        finally:
            datanode.kill()
        killed = time.monotonic()
        assert max(failures) - killed < 15

    datanode.start()
    for fs, old in zip(clients, endpoints, strict=True):
        assert fs.get("/file") == data
        assert fs._session.group.endpoint(first_copy(fs, "/file")[1]) is not old
